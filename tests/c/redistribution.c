/* Redistribution, on four ranks. What each rank should hold is worked out here, not asked of the library. */
#include "check.h"

static int rank;

/* These take over their axes. */
static muster_distribution *vector(muster_axis *axis) {
    muster_distribution *distribution;
    OK(muster_distribution_vector(axis, &distribution));
    muster_axis_free(axis);
    return distribution;
}

static muster_distribution *matrix(muster_axis *rows, muster_axis *columns) {
    muster_distribution *distribution;
    OK(muster_distribution_matrix(rows, columns, &distribution));
    muster_axis_free(rows);
    muster_axis_free(columns);
    return distribution;
}

static muster_axis *cyclic(uint64_t length, int parts, uint64_t block) {
    muster_axis *axis;
    OK(muster_axis_cyclic(length, parts, block, &axis));
    return axis;
}

static muster_axis *subscripted(muster_axis *axis, int64_t stride, int64_t offset, uint64_t count) {
    OK(muster_axis_set_subscript(axis, stride, offset, count));
    return axis;
}

/* The index of a part's nth element, where part 0 has the first block. */
static int global(int n, int part, int parts, int block) { return (n / block * parts + part) * block + n % block; }

static void a_plan_runs_many_times_between_disjoint_ranks(muster_group *world) {
    muster_axis *irregular;
    OK(muster_axis_irregular((uint64_t[]){30, 71}, 2, &irregular));
    muster_distribution *from = vector(irregular), *to = vector(cyclic(101, 2, 7));
    OK(muster_distribution_set_ranks(to, (int[]){3, 2}, 2));
    muster_plan *plan;
    OK(muster_plan_redistribute(world, from, to, MUSTER_I16, &plan));
    uint64_t count;
    OK(muster_local_count(to, rank, &count));
    CHECK(count == ((uint64_t[]){0, 0, 49, 52})[rank]);
    muster_distribution_free(from);
    muster_distribution_free(to);
    for (int round = 0; round < 3; round++) {
        int16_t x[71];
        for (int i = 0; i < 71; i++) x[i] = 30 * rank + i + round;
        if (rank == 0) REFUSED(muster_plan_run(plan, NULL, NULL), "input");
        else muster_count_refusal(world);
        OK(muster_plan_run(plan, rank < 2 ? x : NULL, rank < 2 ? NULL : x));
        for (int i = 0; i < (int)count; i++) CHECK(x[i] == global(i, 3 - rank, 2, 7) + round);
    }
    muster_plan_free(plan);
}

/* A[2i + 1] = B[39 - 3i], where rank 1 has the first block of A. */
static void subscripts_pick_elements(muster_group *world) {
    muster_axis *blocks, *shifted = subscripted(cyclic(40, 4, 5), 2, 1, 13);
    OK(muster_axis_block(40, 4, &blocks));
    OK(muster_axis_set_first(shifted, 1));
    muster_distribution *from = vector(subscripted(blocks, -3, 39, 13)), *to = vector(shifted);
    int a[10], b[10];
    for (int i = 0; i < 10; i++) a[i] = -1, b[i] = 10 * rank + i;
    OK(muster_redistribute(world, b, from, a, to, MUSTER_I32));
    for (int i = 0; i < 10; i++) {
        int index = global(i, (rank + 3) % 4, 4, 5);
        CHECK(a[i] == (index % 2 && index < 26 ? 39 - 3 * (index / 2) : -1));
    }
    muster_distribution_free(from);
    muster_distribution_free(to);
}

static void a_scalapack_matrix_moves_to_another_grid_and_storage(muster_group *world, muster_order storage) {
    enum { ROWS = 11, COLUMNS = 7, LLD = 9, LEADING = 13 };
    int descriptor[9] = {1, 0, ROWS, COLUMNS, 2, 3, 0, 0, LLD};
    muster_distribution *from, *to = matrix(cyclic(ROWS, 2, 4), cyclic(COLUMNS, 2, 1));
    OK(muster_distribution_scalapack(descriptor, 2, 2, &from));
    OK(muster_distribution_set_grid(to, MUSTER_COLUMN_MAJOR));
    OK(muster_distribution_set_storage(to, storage));
    OK(muster_distribution_set_leading(to, LEADING));
    double a[LLD * 4], b[LEADING * LEADING] = {0};
    for (int i = 0; i < LLD; i++)
        for (int j = 0; j < 4; j++) a[i + LLD * j] = 100 * global(i, rank / 2, 2, 2) + global(j, rank % 2, 2, 3);
    OK(muster_redistribute(world, a, from, b, to, MUSTER_F64));
    uint64_t shape[2], index[2];
    OK(muster_local_shape(to, rank, shape));
    CHECK(shape[0] == (rank % 2 ? 4 : 7) && shape[1] == (rank / 2 ? 3 : 4));
    for (int i = 0; i < (int)shape[0]; i++) {
        for (int j = 0; j < (int)shape[1]; j++) {
            int row = global(i, rank % 2, 2, 4), column = global(j, rank / 2, 2, 1);
            CHECK(b[storage == MUSTER_ROW_MAJOR ? i * LEADING + j : i + LEADING * j] == 100 * row + column);
            OK(muster_global_index(to, rank, i, j, index));
            CHECK((int)index[0] == row && (int)index[1] == column);
        }
    }
    muster_distribution_free(from);
    muster_distribution_free(to);
}

/* Moves between two vectors, and frees them. */
static muster_status move(muster_group *world, muster_axis *source, muster_axis *target) {
    muster_distribution *from = vector(source), *to = vector(target);
    int x[16] = {0};
    muster_status status = muster_redistribute(world, x, from, x, to, MUSTER_I32);
    muster_distribution_free(from);
    muster_distribution_free(to);
    return status;
}

static void mistakes_are_named(muster_group *world) {
    muster_axis *axis;
    muster_distribution *good = vector(cyclic(8, 4, 1)), *made;
    muster_plan *plan = (muster_plan *)good;
    uint64_t index[2];
    REFUSED(muster_axis_block(8, -1, &axis), "parts");
    REFUSED(muster_axis_irregular(NULL, 2, &axis), "counts");
    REFUSED(muster_axis_set_first(NULL, 0), "axis");
    REFUSED(muster_distribution_vector(NULL, &made), "axis");
    REFUSED(muster_distribution_scalapack(NULL, 2, 2, &made), "descriptor");
    REFUSED(muster_distribution_scalapack((int[9]){502}, 2, 2, &made), "descriptor");
    REFUSED(muster_distribution_set_storage(good, 0), "order");
    REFUSED(muster_local_count(good, 0, NULL), "count");
    CHECK(muster_global_index(good, 0, 2, 0, index) == MUSTER_ERR_INVALID_ARGUMENT);
    REFUSED(muster_plan_redistribute(world, good, good, 0, &plan), "dtype");
    REFUSED(muster_plan_redistribute(world, good, NULL, MUSTER_I32, &plan), "to");
    CHECK(!plan);
    REFUSED(muster_plan_run(NULL, NULL, NULL), "plan");
    muster_distribution_free(good);
    muster_distribution_free(NULL);
    muster_axis_free(NULL);
    muster_plan_free(NULL);

    REFUSED(move(world, cyclic(8, 4, 1), cyclic(9, 4, 1)), "distributions");
    REFUSED(move(world, cyclic(8, 4, 1), cyclic(8, 4, 0)), "block");
    REFUSED(move(world, cyclic(8, 4, 1), subscripted(cyclic(8, 4, 1), 1, 1, 8)), "subscript");
    REFUSED(move(world, cyclic(8, 4, 1), cyclic(8, 5, 1)), "rank");
    OK(move(world, cyclic(0, 4, 1), cyclic(0, 3, 2)));
    OK(muster_barrier(world));
    muster_group *doomed;
    OK(muster_duplicate(world, &doomed));
    muster_status status = move(doomed, cyclic(16, 4, 1), cyclic(16, 4, rank ? 4 : 2));
    CHECK((status ? status : muster_barrier(doomed)) == MUSTER_ERR_MISMATCH);
    OK(muster_barrier(world));
    muster_group_free(doomed);
}

int main(void) {
    muster_group *world;
    OK(muster_init(&world));
    rank = muster_rank(world);
    a_plan_runs_many_times_between_disjoint_ranks(world);
    subscripts_pick_elements(world);
    a_scalapack_matrix_moves_to_another_grid_and_storage(world, MUSTER_ROW_MAJOR);
    a_scalapack_matrix_moves_to_another_grid_and_storage(world, MUSTER_COLUMN_MAJOR);
    mistakes_are_named(world);
    OK(muster_finalize(world));
    return 0;
}
