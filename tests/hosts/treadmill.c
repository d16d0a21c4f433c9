/* The job of the `slowdown` benchmark. For each line of input, it does a fixed amount of work on every CPU,
 * waits for its slowest thread, and answers "done". */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

/* A table fits in a core's own cache, so the benchmark also measures what a profiler evicts from that
 * cache. */
#define CELLS (32 * 1024)
/* How well a table fits depends on its physical pages. With only one table, a process that got good pages
 * would be faster throughout the benchmark. */
#define TABLES 64
#define STEPS 12000000

static pthread_barrier_t barrier;

/* Updates random cells of the table, below `depth` more stack frames for the profiler to unwind. */
static __attribute__((noinline)) unsigned long update_table(unsigned long *table, int depth) {
    volatile char frame[256];
    unsigned long state = frame[0] = 1;
    if (depth) return update_table(table, depth - 1) + frame[0];
    for (long step = 0; step < STEPS; step++) {
        state = state * 6364136223846793005UL + 1;
        table[(state >> 40) % CELLS] += state;
    }
    return table[0];
}

static void *run_worker(void *tables) {
    for (unsigned turn = 0;; turn++) {
        pthread_barrier_wait(&barrier);
        update_table((unsigned long *)tables + turn % TABLES * CELLS, 16);
        pthread_barrier_wait(&barrier);
    }
    return NULL;
}

/* Starts a thread that is bound to one CPU. Two threads that began on the same CPU would add more noise than
 * any profiler does. */
static void start_on(int cpu) {
    pthread_t thread;
    pthread_attr_t attributes;
    cpu_set_t one_cpu;
    CPU_ZERO(&one_cpu);
    CPU_SET(cpu, &one_cpu);
    pthread_attr_init(&attributes);
    pthread_attr_setaffinity_np(&attributes, sizeof one_cpu, &one_cpu);
    void *tables = mmap(NULL, sizeof(unsigned long[TABLES][CELLS]), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (tables == MAP_FAILED || pthread_create(&thread, &attributes, run_worker, tables)) abort();
    pthread_attr_destroy(&attributes);
}

int main(void) {
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    pthread_barrier_init(&barrier, NULL, CPU_COUNT(&allowed) + 1);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed)) start_on(cpu);
    char line[16];
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (fgets(line, sizeof line, stdin)) {
        pthread_barrier_wait(&barrier);
        pthread_barrier_wait(&barrier);
        puts("done");
    }
}
