/* Our requests among MPI's, and MPI's progress while a rank is in Muster. */
#include <time.h>

#include "check.h"

static const MPI_Comm WORLD = MPI_COMM_WORLD;

enum { WAIT, TEST, WAITALL, TESTALL, WAITANY, TESTANY, WAITSOME, TESTSOME, GET_STATUS, GET_STATUS_ALL, WAYS };
enum { MIXED = 5, RECEIVE = 1, ACTIVE = 4 };

/* Completes some requests, and returns how many. Only a receive's status has anything to check. */
static int complete_some(int way, MPI_Request requests[MIXED], int *tag) {
    MPI_Status statuses[MIXED];
    int flag = 1, count = 0, indices[MIXED], first = 0;
    while (requests[first] == MPI_REQUEST_NULL) first++;
    indices[0] = first;
    switch (way) {
    case WAIT: MPI_Wait(&requests[first], statuses), count = 1; break;
    case TEST: MPI_Test(&requests[first], &count, statuses); break;
    case WAITANY: MPI_Waitany(MIXED, requests, indices, statuses), count = 1; break;
    case TESTANY: MPI_Testany(MIXED, requests, indices, &count, statuses); break;
    case WAITSOME: MPI_Waitsome(MIXED, requests, &count, indices, statuses); break;
    case TESTSOME: MPI_Testsome(MIXED, requests, &count, indices, statuses); break;
    case GET_STATUS:
        MPI_Request_get_status(requests[first], &count, statuses);
        CHECK(requests[first] != MPI_REQUEST_NULL);
        if (count) PMPI_Wait(&requests[first], MPI_STATUS_IGNORE);
        break;
    default:
        if (way == WAITALL) MPI_Waitall(MIXED, requests, statuses);
#if MPI_VERSION >= 5
        else if (way == GET_STATUS_ALL) {
            MPI_Request_get_status_all(MIXED, requests, &flag, statuses);
            if (flag) PMPI_Waitall(MIXED, requests, statuses);
        }
#endif
        else
            MPI_Testall(MIXED, requests, &flag, statuses);
        if (flag) *tag = statuses[RECEIVE].MPI_TAG;
        return flag ? ACTIVE : 0;
    }
    for (int i = 0; i < count; i++) {
        CHECK(requests[indices[i]] == MPI_REQUEST_NULL);
        if (indices[i] == RECEIVE) *tag = statuses[i].MPI_TAG;
    }
    return count;
}

static void every_way_to_complete_takes_a_mix(void) {
    int next = (world_rank + 1) % world_size, previous = (world_rank + world_size - 1) % world_size;
    for (int way = 0; way < WAYS; way++) {
        snprintf(context, sizeof context, "way %d", way);
        MPI_Request requests[MIXED] = {[2] = MPI_REQUEST_NULL};
        int sum = way, message = -1, news = world_rank + way, tag = -1;
        if (world_rank == way % world_size) usleep(3000);
        HANDLED(MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD, &requests[0]));
        MPI_Irecv(&message, 1, MPI_INT, previous, MPI_ANY_TAG, WORLD, &requests[RECEIVE]);
        HANDLED(MPI_Ibcast(&news, 1, MPI_INT, 1, WORLD, &requests[3]));
        MPI_Isend(&world_rank, 1, MPI_INT, next, 40 + way, WORLD, &requests[4]);
        requests[0] = MPI_Request_f2c(MPI_Request_c2f(requests[0]));
        for (int done = 0; done < ACTIVE; sched_yield()) done += complete_some(way, requests, &tag);
        for (int i = 0; i < MIXED; i++) CHECK(requests[i] == MPI_REQUEST_NULL);
        CHECK(sum == way * world_size && news == 1 + way && message == previous && tag == 40 + way);
    }
}

static void waitany_returns_a_message_while_ours_is_pending(void) {
    snprintf(context, sizeof context, "waitany");
    MPI_Request requests[2];
    int index, word = 7;
    if (world_rank == 1) {
        MPI_Send(&word, 1, MPI_INT, 0, 0, WORLD);
        MPI_Recv(&word, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    }
    HANDLED(MPI_Ibarrier(WORLD, &requests[0]));
    if (world_rank == 0) {
        MPI_Irecv(&word, 1, MPI_INT, 1, 0, WORLD, &requests[1]);
        MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
        CHECK(index == 1 && requests[0] != MPI_REQUEST_NULL);
        MPI_Send(&word, 1, MPI_INT, 1, 0, WORLD);
    }
    MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
}

/* Rank 1 reaches the barrier only once rank 0's MPI, which is inside it, has answered. */
static void mpi_moves_while_a_rank_waits_or_polls(void) {
    enum { INTS = 1 << 16 };
    MPI_Datatype strided;
    MPI_Type_vector(INTS, 1, 2, MPI_INT, &strided);
    MPI_Type_commit(&strided);
    for (int way = 0; way < 3; way++) {
        snprintf(context, sizeof context, "progress %d", way);
        MPI_Request message = MPI_REQUEST_NULL, barrier;
        if (world_rank == 0) MPI_Irecv(actual, 1, strided, 1, 0, WORLD, &message);
        if (world_rank == 1) usleep(5000), MPI_Ssend(given, 1, strided, 0, 0, WORLD);
        if (way == 0)
            HANDLED(MPI_Barrier(WORLD));
        else
            HANDLED(MPI_Ibarrier(WORLD, &barrier));
        if (way == 1) MPI_Wait(&barrier, MPI_STATUS_IGNORE);
        for (int done = way != 2; !done; sched_yield()) MPI_Test(&barrier, &done, MPI_STATUS_IGNORE);
        MPI_Wait(&message, MPI_STATUS_IGNORE);
    }
    MPI_Type_free(&strided);
}

/* Rank 0 makes no call but the allreduce, and MPI must still answer rank 1's message. */
static void mpi_moves_in_a_loop_of_short_collectives(void) {
    snprintf(context, sizeof context, "progress in a loop");
    MPI_Request message = MPI_REQUEST_NULL;
    int word = 0;
    if (world_rank == 0) MPI_Irecv(&word, 1, MPI_INT, 1, 0, WORLD, &message);
    HANDLED(MPI_Barrier(WORLD));
    if (world_rank == 1) MPI_Issend(&word, 1, MPI_INT, 0, 0, WORLD, &message);
    for (int sent = 0; !sent;) {
        if (world_rank == 1) MPI_Test(&message, &sent, MPI_STATUS_IGNORE);
        HANDLED(MPI_Allreduce(MPI_IN_PLACE, &sent, 1, MPI_INT, MPI_LOR, WORLD));
    }
    MPI_Wait(&message, MPI_STATUS_IGNORE);
}

static void a_freed_request_is_still_delivered(void) {
    snprintf(context, sizeof context, "freed request");
    static int sum = 1;
    MPI_Request request;
    HANDLED(MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD, &request));
    MPI_Request_free(&request);
    CHECK(request == MPI_REQUEST_NULL);
    for (int flag; sum != world_size; sched_yield()) MPI_Test(&request, &flag, MPI_STATUS_IGNORE);
}

static double processor_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Rank 0 has a receive pending, so MPI must be served, but nothing comes for a long time. */
static void an_idle_wait_sleeps(void) {
    for (int way = 0; way < 2; way++) {
        snprintf(context, sizeof context, "idle wait %d", way);
        MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        int index;
        if (world_rank == 0) MPI_Irecv(NULL, 0, MPI_INT, 1, 0, WORLD, &requests[0]);
        HANDLED(MPI_Barrier(WORLD));
        if (world_rank == 1) usleep(200000);
        double before = processor_seconds();
        if (way == 0)
            HANDLED(MPI_Barrier(WORLD));
        else
            HANDLED(MPI_Ibarrier(WORLD, &requests[1])), MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
        CHECK(processor_seconds() - before < 0.1);
        if (world_rank == 1) MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
        MPI_Waitall(2, requests, (MPI_Status[2]){0});
    }
}

void test_requests(void) {
    every_way_to_complete_takes_a_mix();
    waitany_returns_a_message_while_ours_is_pending();
    mpi_moves_while_a_rank_waits_or_polls();
    mpi_moves_in_a_loop_of_short_collectives();
    a_freed_request_is_still_delivered();
    an_idle_wait_sleeps();
}
