/* Divides its time between two functions, each in its own region. Each line of input, "SOLVE_MS STORE_MS",
 * gives their CPU times, and is answered with "done". The thread and the outer region are named after
 * argv[1]. */
#define _GNU_SOURCE
#include <perftap.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <time.h>

#define NOINLINE __attribute__((noinline, noclone))

NOINLINE void solve(long rounds) {
    while (rounds--) __asm__ volatile("");
}

NOINLINE void store(long rounds) {
    while (rounds--) __asm__ volatile("nop");
}

static long cpu_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

NOINLINE void phase(const char *region, void (*work)(long), long ms) {
    perftap_region_begin(region);
    for (long end = cpu_ms() + ms; cpu_ms() < end;) work(1000000);
    perftap_region_end();
}

int main(int count, char **arguments) {
    if (count != 2) return 2;
    prctl(PR_SET_NAME, arguments[1]);
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    for (long solve_ms, store_ms; scanf("%ld %ld", &solve_ms, &store_ms) == 2;) {
        perftap_region_begin(arguments[1]);
        phase("solving", solve, solve_ms);
        phase("storing", store, store_ms);
        perftap_region_end();
        puts("done");
    }
}
