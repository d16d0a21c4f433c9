/* An OpenMP program, whose workers are born in its first parallel region.
 *
 * Each line of input is the number of milliseconds of CPU time that every thread of the team spends in
 * `work_in_team`, and is answered with "done". With -DLINKED the program starts its own agent. */
#include <stdio.h>
#include <time.h>

#ifdef LINKED
#include <perftap.h>
#endif

static long cpu_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

__attribute__((noinline, noclone)) void work_in_team(long ms) {
    for (long end = cpu_ms() + ms; cpu_ms() < end;)
        for (volatile int i = 0; i < 100000; i++) {}
}

int main(void) {
#ifdef LINKED
    if (perftap_init(NULL)) return 1;
#endif
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    for (long ms; scanf("%ld", &ms) == 1;) {
#pragma omp parallel
        work_in_team(ms);
        puts("done");
    }
}
