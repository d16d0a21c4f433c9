/* For each line of its input, does a fixed amount of work on every CPU and prints how many ms that took. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* The table fits a core's own cache, so that what a profiler pushes out of it counts too. */
#define CELLS (32 * 1024)
#define STEPS 50000000

static __attribute__((noinline)) unsigned long walk(unsigned long *table, int depth) {
    volatile char frame[256];
    unsigned long state = frame[0] = 1;
    if (depth) return walk(table, depth - 1) + frame[0];
    for (long step = 0; step < STEPS; step++) {
        state = state * 6364136223846793005UL + 1;
        table[(state >> 40) % CELLS] += state;
    }
    return table[0];
}

static void *tread(void *table) { return (void *)walk(table, 16); }

/* Two threads that began on one CPU would add more noise than any profiler does. */
static pthread_t start_on(int cpu, void *table) {
    pthread_t thread;
    pthread_attr_t bound;
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(cpu, &only);
    pthread_attr_init(&bound);
    pthread_attr_setaffinity_np(&bound, sizeof only, &only);
    if (pthread_create(&thread, &bound, tread, table)) abort();
    pthread_attr_destroy(&bound);
    return thread;
}

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

int main(void) {
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    long cpus = CPU_COUNT(&allowed);
    unsigned long *tables = calloc(cpus * CELLS, sizeof *tables);
    pthread_t threads[cpus];
    char line[16];
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (fgets(line, sizeof line, stdin)) {
        double began = now_ms();
        for (long cpu = 0, started = 0; started < cpus; cpu++)
            if (CPU_ISSET(cpu, &allowed)) threads[started] = start_on(cpu, tables + started * CELLS), started++;
        for (long cpu = 0; cpu < cpus; cpu++) pthread_join(threads[cpu], NULL);
        printf("%f\n", now_ms() - began);
    }
}
