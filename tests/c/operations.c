/* Every operation, blocking and not, apart and in place, in ordinary and in shared memory. */
#include "check.h"

enum { MAX_RANKS = 8, N = 5, ROOM = 2 * N * MAX_RANKS, UNTOUCHED = -1 };

static muster_group *group;
static int rank, size, posted;
static int32_t *in, *out;

#define RUN(name, ...)                                 \
    do {                                               \
        muster_request *request = NULL;                \
        if (posted)                                    \
            OK(muster_i##name(__VA_ARGS__, &request)); \
        else                                           \
            OK(muster_##name(__VA_ARGS__));            \
        CHECK(!request == !posted);                    \
        OK(muster_wait(&request, NULL));               \
        CHECK(!request);                               \
    } while (0)

#define EACH(i, end) for (int i = 0; i < (int)(end); i++)

static int32_t value(int owner, int i) { return 1000 * owner + i; }
static int32_t sum(int ranks, int i) { return 1000 * ranks * (ranks - 1) / 2 + ranks * i; }

static void fresh(void) { EACH(i, ROOM) in[i] = value(rank, i), out[i] = UNTOUCHED; }

static void reductions(int in_place) {
    int32_t *to = in_place ? in : out;
    int root = size - 1;
    fresh();
    RUN(allreduce, group, in, to, N, MUSTER_I32, MUSTER_SUM);
    EACH(i, N) CHECK(to[i] == sum(size, i));
    fresh();
    RUN(reduce, group, in, rank == root ? to : NULL, N, MUSTER_I32, MUSTER_MIN, root);
    if (rank == root) EACH(i, N) CHECK(to[i] == value(0, i));
    fresh();
    RUN(scan, group, in, to, N, MUSTER_I32, MUSTER_SUM);
    EACH(i, N) CHECK(to[i] == sum(rank + 1, i));
    fresh();
    RUN(exscan, group, in, to, N, MUSTER_I32, MUSTER_SUM);
    EACH(i, N) CHECK(to[i] == (rank ? sum(rank, i) : in_place ? value(0, i) : UNTOUCHED));
    fresh();
    RUN(reduce_scatter, group, in, to, N, MUSTER_I32, MUSTER_SUM);
    EACH(i, N) CHECK(to[i] == sum(size, rank * N + i));

    uint64_t counts[MAX_RANKS];
    EACH(r, size) counts[r] = r;
    fresh();
    RUN(reduce_scatterv, group, in, to, counts, MUSTER_I32, MUSTER_SUM);
    EACH(i, rank) CHECK(to[i] == sum(size, rank * (rank - 1) / 2 + i));
}

/* Every form keeps a run of equal small whole numbers exactly. */
static void compressed(muster_compression form) {
    float ones[ROOM], sums[3][N] = {{0}};
    EACH(i, ROOM) ones[i] = 1;
    RUN(allreduce_compressed, group, ones, sums[0], N, MUSTER_F32, MUSTER_SUM, form);
    RUN(reduce_scatter_compressed, group, ones, sums[1], N, MUSTER_F32, MUSTER_AVG, form);
    RUN(reduce_compressed, group, ones, sums[2], N, MUSTER_F32, MUSTER_SUM, 0, form);
    EACH(i, N) CHECK(sums[0][i] == size && sums[1][i] == 1 && sums[2][i] == (rank ? 0 : size));
    CHECK(muster_allreduce_compressed(group, in, out, N, MUSTER_I32, MUSTER_SUM, form) ==
          (form ? MUSTER_ERR_INVALID_ARGUMENT : MUSTER_OK));
    CHECK(muster_allreduce_compressed(group, ones, ones, N, MUSTER_F32, MUSTER_SUM, 3) == MUSTER_ERR_INVALID_ARGUMENT);
}

/* The rank's input: in place, copied to where its block of the output starts. */
static int32_t *own(int in_place, uint64_t start, uint64_t count) {
    fresh();
    return in_place ? memcpy(out + start, in, count * sizeof *in) : in;
}

static void movements(int in_place) {
    int root = size / 2, is_root = rank == root;
    uint64_t counts[MAX_RANKS], starts[MAX_RANKS], pairs[MAX_RANKS];
    EACH(r, size) counts[r] = r % N, starts[r] = (size - 1 - r) * N, pairs[r] = (r + rank) % N;
    /* Away from the root, lists must not be read. */
    const uint64_t *root_counts = is_root ? counts : (uint64_t *)8, *root_starts = is_root ? starts : NULL;

    fresh();
    RUN(broadcast, group, in, N, MUSTER_I32, root);
    EACH(i, N) CHECK(in[i] == value(root, i));
    RUN(gather, group, own(in_place, rank * N, N), is_root ? out : NULL, N, MUSTER_I32, root);
    if (is_root) EACH(i, size * N) CHECK(out[i] == value(i / N, i % N));
    RUN(allgather, group, own(in_place, rank * N, N), out, N, MUSTER_I32);
    EACH(i, size * N) CHECK(out[i] == value(i / N, i % N));
    RUN(gatherv, group, own(in_place, starts[rank], counts[rank]), counts[rank], out, root_counts, root_starts,
        MUSTER_I32, root);
    if (is_root) EACH(r, size) EACH(i, N) CHECK(out[starts[r] + i] == (i < r % N ? value(r, i) : UNTOUCHED));
    RUN(allgatherv, group, own(in_place, starts[rank], counts[rank]), counts[rank], out, counts, starts, MUSTER_I32);
    EACH(r, size) EACH(i, N) CHECK(out[starts[r] + i] == (i < r % N ? value(r, i) : UNTOUCHED));

    int32_t *to = in_place ? in + rank * N : out;
    fresh();
    RUN(scatter, group, is_root ? in : NULL, to, N, MUSTER_I32, root);
    EACH(i, N) CHECK(to[i] == value(root, rank * N + i));
    to = in_place ? in + starts[rank] : out;
    fresh();
    RUN(scatterv, group, in, root_counts, root_starts, to, counts[rank], MUSTER_I32, root);
    EACH(i, counts[rank]) CHECK(to[i] == value(root, starts[rank] + i));

    to = in_place ? in : out;
    fresh();
    RUN(alltoall, group, in, to, N, MUSTER_I32);
    EACH(i, size * N) CHECK(to[i] == value(i / N, rank * N + i % N));
    fresh();
    RUN(alltoallv, group, in, pairs, starts, to, pairs, in_place ? starts : NULL, MUSTER_I32);
    int next = 0;
    EACH(r, size) EACH(i, pairs[r]) CHECK(to[in_place ? (int)starts[r] + i : next++] == value(r, starts[rank] + i));
}

static void located(void) {
    struct {
        double value;
        int64_t index;
    } best = {rank > 0, 100 + rank};
    RUN(allreduce, group, &best, &best, 1, MUSTER_F64, MUSTER_MAXLOC);
    CHECK(best.value == (size > 1) && best.index == 100 + (size > 1));
}

static void messages(void) {
    int next = (rank + 1) % size, previous = (rank + size - 1) % size, finished = 0;
    muster_request *request;
    muster_received received;
    fresh();
    if (posted) {
        OK(muster_irecv(group, out, ROOM, MUSTER_I32, MUSTER_ANY, MUSTER_ANY, &request));
        OK(muster_send(group, in, N, MUSTER_I32, next, 7));
        while (!finished) OK(muster_test(&request, &finished, &received));
    } else {
        OK(muster_isend(group, in, N, MUSTER_I32, next, 7, &request));
        OK(muster_recv(group, out, ROOM, MUSTER_I32, previous, 7, &received));
        OK(muster_wait(&request, NULL));
    }
    CHECK(!request && received.source == previous && received.tag == 7 && received.count == N);
    EACH(i, N + 1) CHECK(out[i] == (i < N ? value(previous, i) : UNTOUCHED));
}

static void exercise(muster_group *chosen) {
    static int32_t ordinary[2 * ROOM];
    void *shared;
    group = chosen, rank = muster_rank(group), size = muster_size(group);
    OK(muster_alloc(group, sizeof ordinary, &shared));
    CHECK((uintptr_t)shared % 128 == 0);
    EACH(i, 2 * ROOM) CHECK(((int32_t *)shared)[i] == 0);
    EACH(way, 8) {
        posted = way & 1, in = way & 2 ? shared : ordinary, out = in + ROOM;
        reductions(way & 4);
        movements(way & 4);
        located();
        compressed(way / 2 % 3);
        messages();
        RUN(barrier, group);
    }
    OK(muster_free(shared));
}

static void exercise_and_free(muster_group *made) {
    exercise(made);
    OK(muster_group_free(made));
}

/* The argument is the number of nodes. */
int main(int argc, char **argv) {
    muster_group *world, *made;
    OK(muster_init(&world));
    int me = muster_rank(world), all = muster_size(world), list[MAX_RANKS], found[MAX_RANKS], nodes = 0;
    CHECK(argc == 2 && all <= MAX_RANKS);
    OK(muster_group_nodes(world, found));
    EACH(r, all) nodes += r == 0 || found[r] != found[r - 1];
    CHECK(nodes == atoi(argv[1]));
    char address[300];
    OK(muster_daemon_address(NULL, address, sizeof address));
    CHECK(nodes == 1 || strchr(address, ':'));
    exercise(world);

    OK(muster_duplicate(world, &made));
    exercise_and_free(made);

    EACH(r, all) list[r] = all - 1 - r;
    OK(muster_subgroup(world, list, all, &made));
    OK(muster_group_world_ranks(made, found));
    CHECK(muster_rank(made) == all - 1 - me && !memcmp(list, found, all * sizeof(int)));
    exercise_and_free(made);

    OK(muster_subgroup_with_key(world, &me, 1, 42, &made));
    exercise_and_free(made);

    OK(muster_split(world, me == 0 ? -1 : 3, -me, &made));
    CHECK(me == 0 ? !made : muster_size(made) == all - 1 && muster_rank(made) == all - 1 - me);
    if (made) exercise_and_free(made);

    OK(muster_finalize(world));
    return 0;
}
