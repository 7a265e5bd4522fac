/* Programs that go past Muster's limits. */
#include "check.h"

static const MPI_Comm WORLD = MPI_COMM_WORLD;

/* Rank 0 posts all its calls before the others post any, and then blocks in MPI until they have their results. */
void test_pending(void) {
    enum { MANY = 9000 };
    snprintf(context, sizeof context, "many pending");
    static MPI_Request requests[MANY];
    static int sums[MANY];
    MPI_Comm other;
    MPI_Request message;
    MPI_Comm_dup(WORLD, &other);
    if (world_rank > 0) MPI_Irecv(NULL, 0, MPI_INT, 0, 0, WORLD, &message), await_reference(&message);
    for (int i = 0; i < MANY; i++) {
        sums[i] = i;
        HANDLED(MPI_Iallreduce(MPI_IN_PLACE, &sums[i], 1, MPI_INT, MPI_SUM, WORLD, &requests[i]));
    }
    for (int r = 1; r < world_size && world_rank == 0; r++) MPI_Send(NULL, 0, MPI_INT, r, 0, WORLD);
    /* Another communicator is not held up. */
    HANDLED(MPI_Ibarrier(other, &message));
    MPI_Wait(&message, MPI_STATUS_IGNORE);
    if (world_rank == 0) PMPI_Irecv(NULL, 0, MPI_INT, 1, 0, WORLD, &message), await_reference(&message);
    if (world_rank == 1) MPI_Wait(&requests[MANY - 2], MPI_STATUS_IGNORE), MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
    /* A blocking call keeps its place behind them. */
    int ranks = 1;
    HANDLED(MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, WORLD));
    CHECK(ranks == world_size);
    for (int i = MANY - 1; i >= 0; i--) MPI_Wait(&requests[i], MPI_STATUS_IGNORE), CHECK(sums[i] == i * world_size);
    MPI_Comm_free(&other);
}

/* For a job in which a daemon has room for the world and 3 more groups. */
void test_groups(void) {
    enum { ROOM_FOR = 3, COMMS = 8 };
    snprintf(context, sizeof context, "many communicators");
    MPI_Comm comms[COMMS], alone;
    MPI_Request request;
    int value;
    for (int c = 0; c < COMMS; c++) {
        if (c % 2)
            MPI_Comm_idup(WORLD, &comms[c], &request), await_reference(&request);
        else
            MPI_Comm_dup(WORLD, &comms[c]);
        /* The root of a broadcast waits for nobody, and so must know of the refusal beforehand. */
        value = world_rank + c;
        *(c < ROOM_FOR ? &handled : &passed) += 1;
        MPI_Ibcast(&value, 1, MPI_INT, 1, comms[c], &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(value == 1 + c);

        MPI_Comm_dup(MPI_COMM_SELF, &alone);
        HANDLED(MPI_Allreduce(&c, &value, 1, MPI_INT, MPI_SUM, alone));
        CHECK(value == c);
    }
    INIT(Bcast)(&value, 1, MPI_INT, 0, WORLD, MPI_INFO_NULL, &request);
    value = world_rank;
    PASSED(MPI_Start(&request));
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(value == 0);
    MPI_Request_free(&request);
    for (int c = 0; c < COMMS; c++) MPI_Comm_free(&comms[c]);
}
