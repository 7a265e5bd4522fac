/* stencil LATE_RANK STOP_FILE: a ring of ranks that swap halos, until the file exists. One is 4 ms late at each step. */
#include <mpi.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int rank, size;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int left = (rank + size - 1) % size, right = (rank + 1) % size;
    for (int step = 1, is_over = 0; !is_over; step++) {
        usleep(rank == atoi(argv[1]) ? 6000 : 2000);
        double edge = rank, halo;
        MPI_Sendrecv(&edge, 1, MPI_DOUBLE, left, 0, &halo, 1, MPI_DOUBLE, right, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Sendrecv(&edge, 1, MPI_DOUBLE, right, 1, &halo, 1, MPI_DOUBLE, left, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (step % 20) continue;
        is_over = access(argv[2], F_OK) == 0;
        MPI_Allreduce(MPI_IN_PLACE, &is_over, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
