/* For each line of its input, does a fixed amount of work on every CPU, and then answers. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

/* The table fits a core's own cache, so that what a profiler pushes out of it counts too. */
#define CELLS (32 * 1024)
/* How well it fits depends on the pages that it got, so one table would favour one process for good. */
#define TABLES 64
#define STEPS 12000000

static pthread_barrier_t together;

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

static void *tread(void *tables) {
    for (unsigned turn = 0;; turn++) {
        pthread_barrier_wait(&together);
        walk((unsigned long *)tables + turn % TABLES * CELLS, 16);
        pthread_barrier_wait(&together);
    }
    return NULL;
}

/* Two threads that began on one CPU would add more noise than any profiler does. */
static void start_on(int cpu) {
    pthread_t thread;
    pthread_attr_t bound;
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(cpu, &only);
    pthread_attr_init(&bound);
    pthread_attr_setaffinity_np(&bound, sizeof only, &only);
    void *tables = mmap(NULL, sizeof(unsigned long[TABLES][CELLS]), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (tables == MAP_FAILED || pthread_create(&thread, &bound, tread, tables)) abort();
    pthread_attr_destroy(&bound);
}

int main(void) {
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    pthread_barrier_init(&together, NULL, CPU_COUNT(&allowed) + 1);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed)) start_on(cpu);
    char line[16];
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (fgets(line, sizeof line, stdin)) {
        pthread_barrier_wait(&together);
        pthread_barrier_wait(&together);
        puts("done");
    }
}
