/* Collectives that only move data, on every sort of datatype. */
#include "check.h"

static const MPI_Comm WORLD = MPI_COMM_WORLD;

/* `count` elements of a layout's type always hold count * 2 ints. */
struct layout {
    const char *name;
    MPI_Datatype type;
    int per_pair;
};

enum { LAYOUTS = 6, WIDEST = 5 * sizeof(int) };
static struct layout layouts[LAYOUTS];

static MPI_Datatype committed(MPI_Datatype type) {
    MPI_Type_commit(&type);
    return type;
}

static void make_layouts(void) {
    MPI_Datatype run, strided, swapped, padded;
    MPI_Type_contiguous(2, MPI_INT, &run);
    MPI_Type_vector(2, 1, 3, MPI_INT, &strided);
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &swapped);
    MPI_Type_create_resized(run, -(int)sizeof(int), WIDEST, &padded);
    layouts[0] = (struct layout){"int", MPI_INT, 2};
    layouts[1] = (struct layout){"2int", MPI_2INT, 1};
    layouts[2] = (struct layout){"contiguous", committed(run), 1};
    layouts[3] = (struct layout){"strided", committed(strided), 1};
    layouts[4] = (struct layout){"gapless but swapped", committed(swapped), 1};
    layouts[5] = (struct layout){"padded", committed(padded), 1};
}

/* Counts that differ from rank to rank and are sometimes zero, with blocks in falling order, with
 * gaps, and on both sides of the buffer's address. */
static void lay_out(int pairs, struct layout layout, int salt, int *counts, int *starts) {
    for (int r = 0; r < world_size; r++) {
        counts[r] = pairs * ((r + salt) % 3) / 2 * layout.per_pair;
        starts[r] = (world_size / 2 - r) * (pairs + 1) * layout.per_pair;
    }
}

static void compare_all(struct layout send, struct layout recv, int pairs, int root) {
    snprintf(context, sizeof context, "%d pairs from %s to %s, root %d", pairs, send.name, recv.name, root);
    const MPI_Datatype st = send.type, rt = recv.type, none = MPI_DATATYPE_NULL;
    const int sc = pairs * send.per_pair, rc = pairs * recv.per_pair, me = world_rank;
    const size_t middle = (size_t)(pairs + 1) * WIDEST * (world_size / 2 + 1), bytes = 2 * middle;
    const bool is_root = me == root;
    int scs[MAX_RANKS], sds[MAX_RANKS], rcs[MAX_RANKS], rds[MAX_RANKS];
#define FRESH(...)                   \
    do {                             \
        scramble(bytes);             \
        COMPARE(bytes, __VA_ARGS__); \
    } while (0)

    FRESH(Bcast, Ibcast, out, is_root ? sc : rc, is_root ? st : rt, root, WORLD);
    FRESH(Gather, Igather, given, sc, st, is_root ? out : NULL, is_root ? rc : -1, is_root ? rt : none, root, WORLD);
    FRESH(Gather, Igather, is_root ? MPI_IN_PLACE : given, sc, is_root ? none : st, out, rc, rt, root, WORLD);
    FRESH(Scatter, Iscatter, is_root ? given : NULL, is_root ? sc : -1, is_root ? st : none, out, rc, rt, root, WORLD);
    FRESH(Scatter, Iscatter, given, sc, st, is_root ? MPI_IN_PLACE : out, rc, is_root ? none : rt, root, WORLD);
    FRESH(Allgather, Iallgather, given, sc, st, out, rc, rt, WORLD);
    FRESH(Allgather, Iallgather, MPI_IN_PLACE, 0, none, out, rc, rt, WORLD);
    FRESH(Alltoall, Ialltoall, given, sc, st, out, rc, rt, WORLD);
    FRESH(Alltoall, Ialltoall, MPI_IN_PLACE, 0, none, out, rc, rt, WORLD);

    lay_out(pairs, send, root, scs, sds);
    lay_out(pairs, recv, root, rcs, rds);
    FRESH(Gatherv, Igatherv, given, scs[me], st, is_root ? out + middle : NULL, is_root ? rcs : NULL,
          is_root ? rds : NULL, is_root ? rt : none, root, WORLD);
    FRESH(Gatherv, Igatherv, is_root ? MPI_IN_PLACE : given, scs[me], st, out + middle, rcs, rds, rt, root, WORLD);
    FRESH(Scatterv, Iscatterv, is_root ? given + middle : NULL, is_root ? scs : NULL, is_root ? sds : NULL,
          is_root ? st : none, out, rcs[me], rt, root, WORLD);
    FRESH(Scatterv, Iscatterv, given + middle, scs, sds, st, is_root ? MPI_IN_PLACE : out, rcs[me], rt, root, WORLD);

    FRESH(Allgatherv, Iallgatherv, given, scs[me], st, out + middle, rcs, rds, rt, WORLD);
    FRESH(Allgatherv, Iallgatherv, MPI_IN_PLACE, 0, none, out + middle, rcs, rds, rt, WORLD);

    lay_out(pairs, send, me, scs, sds);
    lay_out(pairs, recv, me, rcs, rds);
    FRESH(Alltoallv, Ialltoallv, given + middle, scs, sds, st, out + middle, rcs, rds, rt, WORLD);
    /* Open MPI 4's own goes wrong in place with large blocks, so the reference works from a copy. */
    scramble(bytes);
    memcpy(given, expected, bytes);
    COMPARE(bytes, Alltoallv, Ialltoallv, out == actual ? MPI_IN_PLACE : given + middle, out == actual ? NULL : rcs,
            out == actual ? NULL : rds, out == actual ? none : rt, out + middle, rcs, rds, rt, WORLD);

    MPI_Datatype sts[MAX_RANKS], rts[MAX_RANKS];
    for (int r = 0; r < world_size; r++) {
        struct layout to = r % 2 ? send : recv, from = r % 2 ? recv : send;
        int shared = pairs * ((r + me) % 3) / 2;
        sts[r] = to.type, scs[r] = shared * to.per_pair;
        rts[r] = from.type, rcs[r] = shared * from.per_pair;
        sds[r] = rds[r] = (world_size / 2 - r) * (pairs + 1) * (int)WIDEST;
    }
    FRESH(Alltoallw, Ialltoallw, given + middle, scs, sds, sts, out + middle, rcs, rds, rts, WORLD);
    scramble(bytes);
    memcpy(given, expected, bytes);
    COMPARE(bytes, Alltoallw, Ialltoallw, out == actual ? MPI_IN_PLACE : given + middle, out == actual ? NULL : rcs,
            out == actual ? NULL : rds, out == actual ? NULL : rts, out + middle, rcs, rds, rts, WORLD);
}

static void predefined_types_with_gaps_keep_them(void) {
    const MPI_Datatype types[] = {MPI_DOUBLE_INT, MPI_SHORT_INT, MPI_LONG_DOUBLE_INT, MPI_WCHAR};
    for (int t = 0; t < LENGTH(types); t++) {
        snprintf(context, sizeof context, "predefined type %d", t);
        scramble(2000);
        COMPARE(2000, Allgather, Iallgather, given, 5, types[t], out, 5, types[t], WORLD);
    }
}

static void absolute_addresses_work_and_their_type_may_be_freed_early(void) {
    snprintf(context, sizeof context, "MPI_BOTTOM");
    static double on_its_own;
    int on_the_stack[2];
    MPI_Aint addresses[2];
    MPI_Get_address(&on_its_own, &addresses[0]);
    MPI_Get_address(on_the_stack, &addresses[1]);
    MPI_Datatype type, other;
    MPI_Type_create_struct(2, (int[]){1, 2}, addresses, (MPI_Datatype[]){MPI_DOUBLE, MPI_INT}, &type);
    MPI_Type_commit(&type);
    on_its_own = world_rank + 0.5, on_the_stack[0] = world_rank, on_the_stack[1] = -world_rank;

    MPI_Request request;
    HANDLED(MPI_Ibcast(MPI_BOTTOM, 1, type, 1, WORLD, &request));
    MPI_Type_free(&type);
    MPI_Type_contiguous(99, MPI_CHAR, &other); /* Likely to take the freed handle. */
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Type_free(&other);
    CHECK(on_its_own == 1.5 && on_the_stack[0] == 1 && on_the_stack[1] == -1);
}

static void a_scatter_in_place_never_writes_its_input(void) {
    static const int READ_ONLY[MAX_RANKS] = {10, 11, 12, 13, 14, 15, 16, 17};
    int mine = 10;
    HANDLED(MPI_Scatter(READ_ONLY, 1, MPI_INT, world_rank ? (void *)&mine : MPI_IN_PLACE, 1, MPI_INT, 0, WORLD));
    CHECK(mine == 10 + world_rank);
}

static void large_count_forms_read_wide_lists(void) {
#if MPI_VERSION >= 4
    snprintf(context, sizeof context, "large counts");
    MPI_Count counts[MAX_RANKS];
    MPI_Aint starts[MAX_RANKS];
    MPI_Datatype run;
    MPI_Type_contiguous_c(3, MPI_INT, &run);
    MPI_Type_commit(&run);
    for (int r = 0; r < world_size; r++) counts[r] = (r + world_rank) % 3, starts[r] = 4 * r;
    scramble(1000);
    COMPARE(1000, Alltoallv_c, Ialltoallv_c, given, counts, starts, run, out, counts, starts, run, WORLD);
    COMPARE(1000, Bcast_c, Ibcast_c, out, 7, run, 1, WORLD);
    for (int r = 0; r < world_size; r++) counts[r] = r + 1;
    COMPARE(1000, Reduce_scatter_c, Ireduce_scatter_c, given, out, counts, MPI_INT, MPI_BXOR, WORLD);
    MPI_Type_free(&run);
#endif
}

static void blocks_may_overlap(void) {
    snprintf(context, sizeof context, "overlapping blocks");
    int ones[MAX_RANKS], twos[MAX_RANKS], rising[MAX_RANKS], even[MAX_RANKS], all[2 * MAX_RANKS] = {0};
    for (int r = 0; r < world_size; r++) ones[r] = 1, twos[r] = 2, rising[r] = r, even[r] = 2 * r;
    int *mine = (int[]){world_rank, world_rank + 1};
    RUN_IN_MUSTER(Allgatherv, Iallgatherv, mine, 2, MPI_INT, all, twos, rising, MPI_INT, WORLD);
    for (int r = 0; r <= world_size; r++) CHECK(all[r] == r);

    /* The input and the output take turns in one array. */
    for (int r = 0; r < world_size; r++) all[2 * r] = 10 * world_rank + r;
    RUN_IN_MUSTER(Alltoallv, Ialltoallv, all, ones, even, MPI_INT, all + 1, ones, even, MPI_INT, WORLD);
    for (int r = 0; r < world_size; r++) CHECK(all[2 * r + 1] == 10 * r + world_rank);

    /* The input lies across two blocks of the output. */
    all[1] = world_rank, all[2] = -world_rank;
    RUN_IN_MUSTER(Allgather, Iallgather, all + 1, 2, MPI_INT, all, 2, MPI_INT, WORLD);
    for (int r = 0; r < world_size; r++) CHECK(all[2 * r] == r && all[2 * r + 1] == -r);
}

static void a_block_may_be_shorter_than_its_room(void) {
    snprintf(context, sizeof context, "short blocks");
    int all[3 * MAX_RANKS] = {0}, mine = world_rank + 1;
    RUN_IN_MUSTER(Gather, Igather, &mine, 1, MPI_INT, all, 3, MPI_INT, 0, WORLD);
    for (int i = 0; i < 3 * world_size && world_rank == 0; i++) CHECK(all[i] == (i % 3 ? 0 : i / 3 + 1));
}

static void one_rank_alone_copies(void) {
    snprintf(context, sizeof context, "one rank");
    const MPI_Datatype strided = layouts[3].type;
    scramble(200);
    COMPARE(200, Gatherv, Igatherv, given, 4, MPI_INT, out, (int[]){2}, (int[]){3}, strided, 0, MPI_COMM_SELF);
    COMPARE(200, Scatterv, Iscatterv, given, (int[]){4}, (int[]){5}, MPI_INT, out, 4, MPI_INT, 0, MPI_COMM_SELF);
    COMPARE(200, Alltoall, Ialltoall, given + 8, 3, strided, out, 6, MPI_INT, MPI_COMM_SELF);
    COMPARE(200, Scan, Iscan, given + 16, out, 3, MPI_2INT, MPI_MINLOC, MPI_COMM_SELF);
    COMPARE(200, Bcast, Ibcast, out, 3, strided, 0, MPI_COMM_SELF);
}

void test_movement(void) {
    make_layouts();
    for (form = BLOCKING; form <= POSTED; form++) {
        /* Ranks differ in their types too, so that some pack and others do not. */
        for (int l = 0; l < LAYOUTS; l++)
            compare_all(layouts[(l + world_rank) % LAYOUTS], layouts[l], 6, l % world_size);
        compare_all(layouts[0], layouts[3], 0, 0);
        compare_all(layouts[3], layouts[form == BLOCKING ? 0 : 5], 40000, 1);
        predefined_types_with_gaps_keep_them();
        large_count_forms_read_wide_lists();
        blocks_may_overlap();
        a_block_may_be_shorter_than_its_room();
    }
    form = BLOCKING;
    one_rank_alone_copies();
    form = PERSISTENT;
    compare_all(layouts[world_rank % LAYOUTS], layouts[3], 6, 1);
    large_count_forms_read_wide_lists();
    absolute_addresses_work_and_their_type_may_be_freed_early();
    a_scatter_in_place_never_writes_its_input();
    for (int l = 2; l < LAYOUTS; l++) MPI_Type_free(&layouts[l].type);
}
