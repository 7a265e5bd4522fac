/* Three ranks under Open MPI's user-level failure mitigation: a revocation, and then a death. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
/* After mpi.h, which it needs. */
#include <mpi-ext.h>

static void expect(int code, int wanted, const char *what) {
    MPI_Error_class(code, &code);
    if (code == wanted) return;
    fprintf(stderr, "FAILED: %s gave class %d, not %d\n", what, code, wanted);
    exit(1);
}

/* Enough for the communicator to get its direct links. */
static void use_steadily(MPI_Comm comm) {
    for (int call = 0; call < 100; call++) expect(MPI_Barrier(comm), MPI_SUCCESS, "an early barrier"), usleep(100);
}

int main(int argc, char **argv) {
    int rank, dead, ranks = 1;
    MPI_Comm comm, rest;
    MPI_Request request;
    MPI_Group failed;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);

    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    use_steadily(comm);
    if (rank == 2) expect(MPI_Ibarrier(comm, &request), MPI_SUCCESS, "posting a barrier");
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) usleep(20000), MPIX_Comm_revoke(comm);
    if (rank == 1) expect(MPI_Barrier(comm), MPIX_ERR_REVOKED, "a waiting barrier");
    if (rank == 2) expect(MPI_Wait(&request, MPI_STATUS_IGNORE), MPIX_ERR_REVOKED, "a posted barrier");
    MPI_Barrier(MPI_COMM_WORLD);
    expect(MPI_Bcast(&dead, 1, MPI_INT, 0, comm), MPIX_ERR_REVOKED, "a later broadcast");
    MPI_Comm_free(&comm);

    use_steadily(MPI_COMM_WORLD);
    if (rank == 2) usleep(20000), raise(SIGKILL);
    expect(MPI_Barrier(MPI_COMM_WORLD), MPIX_ERR_PROC_FAILED, "a barrier with a dead rank");
    MPIX_Comm_get_failed(MPI_COMM_WORLD, &failed);
    MPI_Group_size(failed, &dead);
    MPIX_Comm_shrink(MPI_COMM_WORLD, &rest);
    expect(MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, rest), MPI_SUCCESS, "the survivors' sum");
    fprintf(stderr, "survivor: %d dead, %d left\n", dead, ranks);
    MPI_Finalize();
}
