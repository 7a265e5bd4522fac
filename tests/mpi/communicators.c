/* Communicators however they are made, many of them, and several threads at once. */
#include <pthread.h>

#include "check.h"

static const MPI_Comm WORLD = MPI_COMM_WORLD;

/* Checks who is in it and in what order, with a non-blocking first call, and frees it. */
static void use(const char *how, MPI_Comm comm) {
    snprintf(context, sizeof context, "%s", how);
    if (comm == MPI_COMM_NULL) return;
    int size, found[MAX_RANKS], members[MAX_RANKS];
    MPI_Request request;
    MPI_Comm_size(comm, &size);
    HANDLED(MPI_Iallgather(&world_rank, 1, MPI_INT, found, 1, MPI_INT, comm, &request));
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    PMPI_Iallgather(&world_rank, 1, MPI_INT, members, 1, MPI_INT, comm, &request);
    await_reference(&request);
    CHECK(!memcmp(found, members, size * sizeof(int)));
    HANDLED(MPI_Barrier(comm));
    if (comm != MPI_COMM_SELF) MPI_Comm_free(&comm);
}

static void every_constructor_gives_a_group(void) {
    MPI_Comm made, parent;
    MPI_Request request;
    int next = (world_rank + 1) % world_size, previous = (world_rank + world_size - 1) % world_size, one = 1;
#define MADE_BY(name, ...) MPI_##name(__VA_ARGS__, &made), use(#name, made)
    use("self", MPI_COMM_SELF);
    MADE_BY(Comm_dup, MPI_COMM_SELF);
    MADE_BY(Comm_dup, WORLD);
    MADE_BY(Comm_dup_with_info, WORLD, MPI_INFO_NULL);
    MADE_BY(Comm_split, WORLD, world_rank % 2, -world_rank);
    MADE_BY(Comm_split, WORLD, world_rank == 1 ? MPI_UNDEFINED : 0, 0);
    MADE_BY(Comm_split_type, WORLD, MPI_COMM_TYPE_SHARED, -world_rank, MPI_INFO_NULL);
    MADE_BY(Graph_create, WORLD, 2, (int[]){1, 2}, (int[]){1, 0}, 1);
    MADE_BY(Dist_graph_create, WORLD, 1, &world_rank, &one, &next, &one, MPI_INFO_NULL, 1);
    MADE_BY(Dist_graph_create_adjacent, WORLD, 1, &previous, &one, 1, &next, &one, MPI_INFO_NULL, 1);

    MPI_Group all, ends;
    MPI_Comm_group(WORLD, &all);
    MPI_Group_incl(all, 2, (int[]){world_size - 1, 0}, &ends);
    MADE_BY(Comm_create, WORLD, ends);
    for (int again = 0; again < 2 && (world_rank == 0 || world_rank == world_size - 1); again++)
        MADE_BY(Comm_create_group, WORLD, ends, 5);
    MPI_Group_free(&ends);
    MPI_Group_free(&all);

    MPI_Cart_create(WORLD, 2, (int[]){world_size, 1}, (int[]){1, 0}, 1, &parent);
    MADE_BY(Cart_sub, parent, (int[]){1, 0});
    int around[4];
    PASSED(MPI_Neighbor_allgather(&one, 1, MPI_INT, around, 1, MPI_INT, parent));
    CHECK(around[0] == 1 && around[1] == 1);
    MPI_Comm_idup(parent, &made, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    use("Cart_create", parent);
    use("Comm_idup", made);

    MPI_Comm half, inter;
    MPI_Comm_split(WORLD, world_rank % 2, 0, &half);
    MPI_Intercomm_create(half, 0, WORLD, 1 - world_rank % 2, 3, &inter);
    int others = 0;
    PASSED(MPI_Allreduce(&one, &others, 1, MPI_INT, MPI_SUM, inter));
    CHECK(others == (world_size + world_rank % 2) / 2);
    MPI_Comm_dup(inter, &parent);
    PASSED(MPI_Barrier(parent));
    MADE_BY(Intercomm_merge, inter, 1 - world_rank % 2);
    MPI_Comm_free(&parent), MPI_Comm_free(&inter), MPI_Comm_free(&half);

    PMPI_Comm_dup(WORLD, &made);
    use("PMPI_Comm_dup", made);
}

static void twins_are_told_apart_whatever_the_order_of_their_first_use(void) {
    enum { TWINS = 20 };
    snprintf(context, sizeof context, "twins");
    MPI_Comm twins[TWINS];
    MPI_Request requests[TWINS];
    int sums[TWINS];
    for (int t = 0; t < TWINS; t++) MPI_Comm_idup(WORLD, &twins[t], &requests[t]), await_reference(&requests[t]);
    for (int turn = 0; turn < TWINS; turn++) {
        int t = world_rank % 2 ? turn : TWINS - 1 - turn;
        sums[t] = t;
        HANDLED(MPI_Iallreduce(MPI_IN_PLACE, &sums[t], 1, MPI_INT, MPI_SUM, twins[t], &requests[t]));
    }
    for (int t = 0; t < TWINS; t++) MPI_Comm_free(&twins[t]);
    MPI_Waitall(TWINS, requests, (MPI_Status[TWINS]){0});
    for (int t = 0; t < TWINS; t++) CHECK(sums[t] == t * world_size);
}

static void count_members(MPI_Comm comm) {
    int size, sum = 1;
    MPI_Comm_size(comm, &size);
    CHECK(MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm) == MPI_SUCCESS && sum == size);
}

static int at_deletion(MPI_Comm comm, int key, void *value, void *state) {
    (void)key, (void)value, (void)state;
    passed++;
    count_members(comm);
    return MPI_SUCCESS;
}

/* A callback uses the communicator while it is being freed, and MPI gives its handle to the next one. */
static void a_reused_handle_gets_a_new_group(void) {
    snprintf(context, sizeof context, "reused handle");
    MPI_Comm parent, child, alone;
    int key;
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, at_deletion, &key, NULL);
    MPI_Comm_dup(WORLD, &parent);
    MPI_Comm_set_attr(parent, key, NULL);
    MPI_Comm_dup(parent, &child);
    handled++;
    count_members(child);
    MPI_Comm_free(&child);
    MPI_Comm_dup(MPI_COMM_SELF, &alone);
    handled++;
    count_members(alone);
    MPI_Comm_free(&alone), MPI_Comm_free(&parent), MPI_Comm_free_keyval(&key);
}

static int mappings(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    int lines = 0;
    for (int letter; (letter = getc(maps)) != EOF;) lines += letter == '\n';
    fclose(maps);
    return lines;
}

static void a_freed_communicator_takes_its_group_with_it(void) {
    snprintf(context, sizeof context, "churn");
    int before = mappings();
    for (int round = 0; round < 300; round++) {
        MPI_Comm comm;
        MPI_Request request;
        MPI_Comm_idup(round % 2 ? WORLD : MPI_COMM_SELF, &comm, &request);
        await_reference(&request);
        int value = world_rank + round;
        HANDLED(MPI_Bcast(&value, 1, MPI_INT, 0, comm));
        CHECK(value == (round % 2 ? 0 : world_rank) + round);
        MPI_Comm_free(&comm);
    }
    CHECK(mappings() < before + 100);
}

static void *reduce_repeatedly(void *comm) {
    for (int round = 0; round < 100; round++) {
        int size, sum = round;
        MPI_Request request;
        MPI_Comm_size(*(MPI_Comm *)comm, &size);
        HANDLED(MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, *(MPI_Comm *)comm));
        HANDLED(MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, *(MPI_Comm *)comm, &request));
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(sum == round * size * size);
    }
    return NULL;
}

static void threads_use_their_own_communicators_at_once(void) {
    MPI_Comm comms[3];
    pthread_t threads[3];
    for (int t = 0; t < 3; t++) MPI_Comm_split(WORLD, t == 2 && world_rank == 1, 0, &comms[t]);
    for (int t = 0; t < 3; t++) CHECK(!pthread_create(&threads[t], NULL, reduce_repeatedly, &comms[t]));
    for (int t = 0; t < 3; t++) pthread_join(threads[t], NULL), MPI_Comm_free(&comms[t]);
}

void test_communicators(void) {
    every_constructor_gives_a_group();
    twins_are_told_apart_whatever_the_order_of_their_first_use();
    a_reused_handle_gets_a_new_group();
    a_freed_communicator_takes_its_group_with_it();
    threads_use_their_own_communicators_at_once();
}
