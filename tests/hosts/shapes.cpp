// Spends its time in a function with a mangled name.
namespace geometry {
template <typename T> __attribute__((noinline)) void grind(T rounds) {
    for (T i = 0; i < rounds; i++) __asm__ volatile("");
}
}

// The number of rounds depends on the arguments, so that the compiler cannot specialize the function.
int main(int count, char **) { geometry::grind<long>(300000000L * count); }
