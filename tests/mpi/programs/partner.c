/* Makes the same five collective calls as bindings.F90, so that the two can share a job. */
#include <mpi.h>

static void subtract(void *left, void *right, int *count, MPI_Datatype *type) {
    (void)type;
    for (int i = 0; i < *count; i++) ((int *)right)[i] = ((int *)left)[i] - ((int *)right)[i];
}

int main(int argc, char **argv) {
    int ranks, rank, one = 1, sum = 1, posted_sum, counts[] = {1, 1}, starts[] = {0, 1}, all[2], difference;
    MPI_Comm comm;
    MPI_Request request;
    MPI_Op op;
    MPI_Init(&argc, &argv);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_size(comm, &ranks);
    MPI_Comm_rank(comm, &rank);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INTEGER, MPI_SUM, comm);
    MPI_Iallreduce(&one, &posted_sum, 1, MPI_INTEGER, MPI_SUM, comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Iallgatherv(&rank, 1, MPI_INTEGER, all, counts, starts, MPI_INTEGER, comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Op_create(subtract, 0, &op);
    MPI_Allreduce(&rank, &difference, 1, MPI_INTEGER, op, comm);
    MPI_Barrier(comm);
    MPI_Comm_free(&comm);
    MPI_Finalize();
    return !(ranks == 2 && sum == 2 && posted_sum == 2 && all[0] == 0 && all[1] == 1 && difference == -1);
}
