/* An OpenMP program, whose workers are born in its first parallel region.
 *
 * Each line of input says how many million rounds every thread of the team does in `work_in_team`, and
 * is answered with "done". With -DLINKED the program starts its own agent. */
#include <stdio.h>

#ifdef LINKED
#include <perftap.h>
#endif

/* The work is not given as a time, because a guest's clock also runs while its CPU is not being emulated. */
__attribute__((noinline, noclone)) void work_in_team(long millions) {
    for (volatile long round = 0; round < millions * 1000000; round++) {}
}

int main(void) {
#ifdef LINKED
    if (perftap_init(NULL)) return 1;
#endif
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    for (long millions; scanf("%ld", &millions) == 1;) {
        /* The threads work one at a time, because a guest with many busy CPUs would starve the agent. */
#pragma omp parallel
#pragma omp critical
        work_in_team(millions);
        puts("done");
    }
}
