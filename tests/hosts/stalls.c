/* An MPI program in which the rank argv[1] holds up the others. argv[2] says how:
 *
 *   hang      it waits for ever for a mutex
 *   nap       it sleeps in each step
 *   serial    it has three times the others' work outside OpenMP's regions
 *
 * That rank prints "ready" once all are working. They continue until a file named "done" appears. */
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noclone))

NOINLINE void relax(long rounds) {
    while (rounds--) __asm__ volatile("");
}

NOINLINE void assemble(long rounds) {
    while (rounds--) __asm__ volatile("nop");
}

NOINLINE void write_checkpoint(void) {
    static pthread_mutex_t file = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&file);
    pthread_mutex_lock(&file); /* hangs here */
    pthread_mutex_unlock(&file);
}

NOINLINE void read_input(void) {
    usleep(200000);
    __asm__ volatile("");
}

NOINLINE int exchange(void) {
    int sees_done = !access("done", F_OK), is_done;
    MPI_Allreduce(&sees_done, &is_done, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD); /* others wait here */
    return is_done;
}

int main(int count, char **arguments) {
    int rank;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int is_slow = rank == atoi(arguments[1]);
    for (long step = 0; !exchange(); step++) {
        if (step == 0 && is_slow) {
            puts("ready");
            fflush(stdout);
        }
        if (!strcmp(arguments[2], "serial")) {
            assemble(is_slow ? 90000000 : 30000000);
#pragma omp parallel num_threads(2)
            relax(3000000);
        } else {
            relax(3000000);
            if (is_slow && !strcmp(arguments[2], "hang")) write_checkpoint();
            if (is_slow) read_input();
        }
    }
    MPI_Finalize();
}
