/* A profiler, to be linked into a program or preloaded. Its wrappers end in tail calls. */
#include <mpi.h>
#include <stdio.h>

static int starts, reductions, waits;

int MPI_Init(int *argc, char ***argv) {
    starts++;
    return PMPI_Init(argc, argv);
}

int MPI_Iallreduce(const void *send, void *recv, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm,
                   MPI_Request *request) {
    reductions++;
    return PMPI_Iallreduce(send, recv, count, type, op, comm, request);
}

int MPI_Wait(MPI_Request *request, MPI_Status *status) {
    waits++;
    return PMPI_Wait(request, status);
}

int MPI_Finalize(void) {
    fprintf(stderr, "profiler: %d %d %d\n", starts, reductions, waits);
    return PMPI_Finalize();
}
