/* A program in C and in C++ that spends 0.2 s of CPU time in an OpenMP loop, in an inlined function. */
#include <time.h>

static inline __attribute__((always_inline)) void spin(void) {
    for (int i = 0; i < 100000; i++) __asm__ volatile(""); /* The hot line. */
}

__attribute__((noinline)) void relax(long rounds) {
#pragma omp parallel for
    for (long round = 0; round < rounds; round++) spin();
}

int main(void) {
    while (clock() < CLOCKS_PER_SEC / 5) relax(16);
    return 0;
}
