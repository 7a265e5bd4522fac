/* What is particular to persistent collectives. The other parts compare each kind's result. */
#include "check.h"

static const MPI_Comm WORLD = MPI_COMM_WORLD;

static void ranks_may_start_them_in_different_orders(void) {
    enum { REQUESTS = 4 };
    snprintf(context, sizeof context, "orders");
    MPI_Request requests[REQUESTS], kept[REQUESTS];
    int values[REQUESTS];
    for (int i = 0; i < REQUESTS; i++)
        INIT(Allreduce)(MPI_IN_PLACE, &values[i], 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &requests[i]);
    memcpy(kept, requests, sizeof kept);
    for (int round = 0; round < 3; round++) {
        for (int turn = 0; turn < REQUESTS; turn++) {
            int i = (turn + world_rank) % REQUESTS;
            values[i] = 10 * round + i;
            HANDLED(MPI_Start(&requests[i]));
        }
        MPI_Waitall(REQUESTS, requests, (MPI_Status[REQUESTS]){0});
        for (int i = 0; i < REQUESTS; i++) CHECK(values[i] == (10 * round + i) * world_size && requests[i] == kept[i]);
    }
    for (int i = 0; i < REQUESTS; i++) MPI_Request_free(&requests[i]), CHECK(requests[i] == MPI_REQUEST_NULL);
}

static void they_mix_with_messages_and_are_inactive_between_runs(void) {
    snprintf(context, sizeof context, "mixed");
    int next = (world_rank + 1) % world_size, previous = (world_rank + world_size - 1) % world_size;
    int message, index, flag, seen = 0;
    MPI_Request requests[3];
    MPI_Recv_init(&message, 1, MPI_INT, previous, 0, WORLD, &requests[0]);
    INIT(Barrier)(WORLD, MPI_INFO_NULL, &requests[1]);
    MPI_Send_init(&world_rank, 1, MPI_INT, next, 0, WORLD, &requests[2]);
    MPI_Test(&requests[1], &flag, MPI_STATUS_IGNORE);
    CHECK(flag);
    HANDLED(MPI_Startall(3, requests));
    while (MPI_Waitany(3, requests, &index, MPI_STATUS_IGNORE), index != MPI_UNDEFINED) seen += 1 << index;
    CHECK(seen == 7 && message == previous);
    for (int i = 0; i < 3; i++) MPI_Request_free(&requests[i]);
}

static void they_outlive_their_arguments(void) {
    snprintf(context, sizeof context, "freed arguments");
    MPI_Comm comm;
    MPI_Datatype spaced, other;
    MPI_Request request;
    int counts[MAX_RANKS], starts[MAX_RANKS], all[2 * MAX_RANKS] = {0};
    for (int r = 0; r < world_size; r++) counts[r] = 1, starts[r] = r;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
    MPI_Type_commit(&spaced);
    INIT(Allgatherv)(&world_rank, 1, MPI_INT, all, counts, starts, spaced, comm, MPI_INFO_NULL, &request);
    memset(counts, 0, sizeof counts);
    MPI_Type_free(&spaced), MPI_Comm_free(&comm), MPI_Type_contiguous(99, MPI_CHAR, &other);
    HANDLED(MPI_Start(&request));
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int r = 0; r < world_size; r++) CHECK(all[2 * r] == r && all[2 * r + 1] == 0);
    MPI_Request_free(&request), MPI_Type_free(&other);
}

void test_persistent(void) {
    ranks_may_start_them_in_different_orders();
    they_mix_with_messages_and_are_inactive_between_runs();
    they_outlive_their_arguments();
}
