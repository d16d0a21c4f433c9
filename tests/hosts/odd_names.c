/* Names its thread and a region after its argument, and spends its time in the function `renamed`. */
#define _GNU_SOURCE
#include <perftap.h>
#include <sys/prctl.h>
#include <time.h>

__attribute__((noinline, noclone)) void renamed(void) {
    while (clock() < CLOCKS_PER_SEC / 10)
        for (long i = 0; i < 1000000; i++) __asm__ volatile("");
}

int main(int count, char **arguments) {
    if (count != 2 || prctl(PR_SET_NAME, arguments[1])) return 1;
    perftap_region_begin(arguments[1]);
    renamed();
    perftap_region_end();
    return 0;
}
