/* An MPI program in which the rank argv[1] has more work than the others. It prints "ready" once all ranks
 * are working, and continues until a file named "done" appears. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noclone))

NOINLINE void relax(long rounds) {
    while (rounds--) __asm__ volatile("");
}

NOINLINE void pack_halo(long rounds) {
    while (rounds--) __asm__ volatile("nop");
}

int main(int count, char **arguments) {
    int rank, is_done = 0;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (long step = 0; !is_done; step++) {
        relax(10000000);
        pack_halo(rank == atoi(arguments[1]) ? 30000000 : 100000);
        int sees_done = !access("done", F_OK);
        MPI_Allreduce(&sees_done, &is_done, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        if (step == 0 && rank == 0) {
            puts("ready");
            fflush(stdout);
        }
    }
    MPI_Finalize();
}
