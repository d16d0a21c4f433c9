// Locks a mutex twice, through functions that the compiler inlines.
#include <iostream>
#include <mutex>

std::mutex accounts;

int main() {
    std::lock_guard<std::mutex> first(accounts);
    std::cout << "ready" << std::endl;
    std::lock_guard<std::mutex> second(accounts); // waits here
}
