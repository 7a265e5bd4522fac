/* Reductions that the ranks fold themselves: a user's operator, and types that Muster lacks. */
#include "check.h"

static const MPI_Comm WORLD = MPI_COMM_WORLD;

/* The map x -> scale * x + shift. Composing them is associative and does not commute. */
struct map {
    unsigned scale, shift;
};

/* Where a type keeps the two numbers of element i: at i * stride + first, and `apart` further on. */
static struct layout {
    MPI_Datatype type;
    int stride, first, apart;
} layout;

static unsigned *at(void *buffer, int index) { return (unsigned *)buffer + index * layout.stride + layout.first; }

static struct map get(void *buffer, int index) { return (struct map){*at(buffer, index), at(buffer, index)[layout.apart]}; }

static void put(void *buffer, int index, struct map map) {
    *at(buffer, index) = map.scale;
    at(buffer, index)[layout.apart] = map.shift;
}

static struct map composed(struct map a, struct map b) { return (struct map){a.scale * b.scale, a.shift * b.scale + b.shift}; }

static void compose(void *left, void *right, int *count, MPI_Datatype *type) {
    CHECK(*type == layout.type);
    for (int i = 0; i < *count; i++) put(right, i, composed(get(left, i), get(right, i)));
}

static struct map input_of(int rank, int index) { return (struct map){2 * (index + rank) + 3, 7 * index + rank + 1}; }

enum { MARGIN = 64 };

/* Gives `count` inputs, to `actual` too if the call is in place. */
static void prepare(int count, bool in_place) {
    size_t bytes = count * layout.stride * sizeof(unsigned) + 2 * MARGIN;
    memset(actual, 9, bytes);
    for (int i = 0; i < count; i++) put((in_place ? actual : given) + MARGIN, i, input_of(world_rank, i));
    memcpy(expected, actual, bytes);
}

/* The output holds the fold of ranks 0 to `last` for `count` elements from `start`, and is otherwise untouched. */
static bool is_right(int last, int start, int count, int prepared) {
    for (int i = 0; i < count; i++) {
        struct map fold = input_of(0, start + i);
        for (int rank = 1; rank <= last; rank++) fold = composed(fold, input_of(rank, start + i));
        put(expected + MARGIN, i, fold);
    }
    return !memcmp(expected, actual, prepared * layout.stride * sizeof(unsigned) + 2 * MARGIN);
}

static void every_kind_folds_in_rank_order(MPI_Op op, int count) {
    int counts[MAX_RANKS], total = 0, start = 0, last = world_size - 1, root = 1;
    for (int r = 0; r < world_size; r++) {
        if (r == world_rank) start = total;
        total += counts[r] = count * ((r + 1) % 3) / 2;
    }
    MPI_Datatype type = layout.type;
    char *out = actual + MARGIN;
#define FOLD(inputs, in_place_here, last_rank, from, results, name, posting, ...) \
    do {                                                                          \
        prepare(inputs, in_place_here);                                           \
        const void *in = in_place_here ? MPI_IN_PLACE : given + MARGIN;           \
        RUN_IN_MUSTER(name, posting, in, out, __VA_ARGS__);                       \
        if (!is_right(last_rank, from, results, inputs)) fail(__FILE__, __LINE__, #name); \
    } while (0)
    for (int in_place = 0; in_place < 2; in_place++) {
        bool is_root = world_rank == root;
        FOLD(count, in_place, last, 0, count, Allreduce, Iallreduce, count, type, op, WORLD);
        FOLD(count, in_place && is_root, last, 0, is_root ? count : 0, Reduce, Ireduce, count, type, op, root, WORLD);
        FOLD(count, in_place, world_rank, 0, count, Scan, Iscan, count, type, op, WORLD);
        FOLD(count, in_place, world_rank - 1, 0, world_rank ? count : 0, Exscan, Iexscan, count, type, op, WORLD);
        FOLD(count * world_size, in_place, last, count * world_rank, count, Reduce_scatter_block, Ireduce_scatter_block,
             count, type, op, WORLD);
        FOLD(total, in_place, last, start, counts[world_rank], Reduce_scatter, Ireduce_scatter, counts, type, op, WORLD);
    }
}

static void do_nothing(void *left, void *right, int *count, MPI_Datatype *type) {
    (void)left, (void)right, (void)count, (void)type;
}

/* The new operator and type would get the freed handles, were those given back. */
static void a_pending_call_keeps_its_freed_operator_and_type(void) {
    snprintf(context, sizeof context, "freed operator");
    MPI_Op op, other_op;
    MPI_Datatype type, other_type;
    MPI_Request request;
    MPI_Op_create(compose, 0, &op);
    MPI_Type_vector(2, 1, 2, MPI_UNSIGNED, &type);
    MPI_Type_commit(&type);
    layout = (struct layout){type, 3, 0, 2};
    prepare(5, true);
    HANDLED(MPI_Iallreduce(MPI_IN_PLACE, actual + MARGIN, 5, type, op, WORLD, &request));
    MPI_Op_free(&op), MPI_Type_free(&type);
    CHECK(op == MPI_OP_NULL && type == MPI_DATATYPE_NULL);
    MPI_Op_create(do_nothing, 1, &other_op), MPI_Type_contiguous(99, MPI_CHAR, &other_type);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(is_right(world_size - 1, 0, 5, 5));
    MPI_Op_free(&other_op), MPI_Type_free(&other_type);
}

static void wide_types_keep_their_precision(void) {
    snprintf(context, sizeof context, "long double");
    const long double TINY = 0x1p-60L;
    long double sum = world_rank ? TINY : 1;
    HANDLED(MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG_DOUBLE, MPI_SUM, WORLD));
    CHECK(sum == 1 + (world_size - 1) * TINY);
    struct {
        long double value;
        int index;
    } best = {1 + (world_rank == 1) * TINY, world_rank};
    HANDLED(MPI_Allreduce(MPI_IN_PLACE, &best, 1, MPI_LONG_DOUBLE_INT, MPI_MAXLOC, WORLD));
    CHECK(best.value == 1 + TINY && best.index == 1);
}

void test_folds(void) {
    MPI_Op op;
    MPI_Datatype backwards, gapped;
    MPI_Op_create(compose, 0, &op);
    MPI_Type_create_indexed_block(2, 1, (int[]){1, -2}, MPI_UNSIGNED, &backwards);
    MPI_Type_create_resized(backwards, -8, 20, &gapped);
    MPI_Type_commit(&gapped);
    const struct layout layouts[] = {{MPI_2INT, 2, 0, 1}, {gapped, 5, 1, -3}};
    const int counts[] = {0, 2, 10001};
    for (form = BLOCKING; form < FORMS; form++)
        for (int l = 0; l < LENGTH(layouts); l++)
            for (int c = form == PERSISTENT; c < (form == PERSISTENT ? 2 : LENGTH(counts)); c++) {
                snprintf(context, sizeof context, "%d maps of layout %d", counts[c], l);
                layout = layouts[l];
                every_kind_folds_in_rank_order(op, counts[c]);
            }
    MPI_Type_free(&backwards), MPI_Type_free(&gapped), MPI_Op_free(&op);
    a_pending_call_keeps_its_freed_operator_and_type();
    wide_types_keep_their_precision();
}
