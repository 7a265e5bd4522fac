/* An ordinary MPI program, which knows nothing of Muster. It integrates 4 / (1 + x^2) over [0, 1].
 *
 *   mpicc pi.c -o pi
 *   MUSTER_MPI_REPORT=1 muster mpi -- mpirun -n 4 ./pi
 */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, size, steps = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    if (rank == 0) steps = 1000000;
    MPI_Bcast(&steps, 1, MPI_INT, 0, MPI_COMM_WORLD);

    double pi = 0;
    for (int step = rank; step < steps; step += size) {
        double x = (step + 0.5) / steps;
        pi += 4 / (1 + x * x) / steps;
    }
    MPI_Allreduce(MPI_IN_PLACE, &pi, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);

    if (rank == 0) printf("pi is %.6f\n", pi);
    MPI_Finalize();
    return 0;
}
