/* Says when all ranks have started, and then waits for a signal. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Barrier(MPI_COMM_WORLD);
    fputs("started\n", stderr);
    sleep(100);
    return MPI_Finalize();
}
