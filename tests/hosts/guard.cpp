// Throws an exception through open regions, once for each line of input. It answers as regions.c does.
#include <iostream>
#include <perftap.h>
#include <string>

int main() {
    std::cout << "ready" << std::endl;
    for (std::string line; std::getline(std::cin, line); std::cout << "done" << std::endl) {
        perftap::Region outer("outer");
        try {
            perftap::Region doomed("doomed");
            perftap_region_begin("forgotten");
            throw line;
        } catch (const std::string &) {
        }
        perftap::Region after("after");
    }
}
