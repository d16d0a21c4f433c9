/* Spends 0.2 s of CPU time in count_pears, whose code a linker can fold with that of count_apples. */
#include <time.h>

__attribute__((noipa)) void count_apples(long count) {
    for (long i = 0; i < count; i++) __asm__ volatile("");
}

__attribute__((noipa)) void count_pears(long count) {
    for (long i = 0; i < count; i++) __asm__ volatile("");
}

int main(void) {
    count_apples(1);
    while (clock() < CLOCKS_PER_SEC / 5) count_pears(1000000);
    return 0;
}
