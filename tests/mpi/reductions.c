/* Reductions, on small whole numbers so that every order of combining gives the same bits. */
#include "check.h"

static const MPI_Comm WORLD = MPI_COMM_WORLD;

enum { ARITHMETIC = 1, ORDER = 2, LOGICAL = 4, BITWISE = 8, ALL = 15 };
enum family { SIGNED, UNSIGNED, TRUTH, REAL, COMPLEX };

static int small(int i) { return (i * 7 + world_rank * (i % 5 + 1)) % 5; }

static void fill(char *buffer, enum family family, int size, int count) {
    if (family == COMPLEX) size /= 2, count *= 2;
    for (int i = 0; i < count; i++) {
        /* Real values avoid zero, whose sign in a product would depend on the order. */
        int value = family == SIGNED     ? small(i) - 2
                    : family == UNSIGNED ? small(i)
                    : family == TRUTH    ? small(i) % 2
                    : family == REAL     ? 2 * small(i) - 3
                    : i % 2              ? 1
                                         : 7 + small(i);
        char *at = buffer + i * size;
        if (family >= REAL && size == 4)
            *(float *)at = value;
        else if (family >= REAL)
            *(double *)at = value;
        else if (size == 1)
            *(int8_t *)at = value;
        else if (size == 2)
            *(int16_t *)at = value;
        else if (size == 4)
            *(int32_t *)at = value;
        else
            *(int64_t *)at = value;
    }
}

static void every_type_takes_every_operator_that_it_should(void) {
#define TYPE(name, family, classes) \
    { #name, name, family, classes }
    const struct {
        const char *name;
        MPI_Datatype type;
        enum family family;
        int classes;
    } types[] = {
        TYPE(MPI_SIGNED_CHAR, SIGNED, ALL),
        TYPE(MPI_SHORT, SIGNED, ALL),
        TYPE(MPI_INT, SIGNED, ALL),
        TYPE(MPI_LONG, SIGNED, ALL),
        TYPE(MPI_LONG_LONG, SIGNED, ALL),
        TYPE(MPI_INT8_T, SIGNED, ALL),
        TYPE(MPI_INT16_T, SIGNED, ALL),
        TYPE(MPI_INT32_T, SIGNED, ALL),
        TYPE(MPI_INT64_T, SIGNED, ALL),
        TYPE(MPI_UNSIGNED_CHAR, UNSIGNED, ALL),
        TYPE(MPI_UNSIGNED_SHORT, UNSIGNED, ALL),
        TYPE(MPI_UNSIGNED, UNSIGNED, ALL),
        TYPE(MPI_UNSIGNED_LONG, UNSIGNED, ALL),
        TYPE(MPI_UNSIGNED_LONG_LONG, UNSIGNED, ALL),
        TYPE(MPI_UINT8_T, UNSIGNED, ALL),
        TYPE(MPI_UINT16_T, UNSIGNED, ALL),
        TYPE(MPI_UINT32_T, UNSIGNED, ALL),
        TYPE(MPI_UINT64_T, UNSIGNED, ALL),
        TYPE(MPI_AINT, SIGNED, ALL & ~LOGICAL),
        TYPE(MPI_COUNT, SIGNED, ALL & ~LOGICAL),
        /* Open MPI 4 compares these as unsigned. */
        TYPE(MPI_OFFSET, UNSIGNED, ALL & ~LOGICAL),
        TYPE(MPI_CHAR, UNSIGNED, ALL),
        TYPE(MPI_BYTE, UNSIGNED, BITWISE),
        TYPE(MPI_C_BOOL, TRUTH, LOGICAL),
        TYPE(MPI_CXX_BOOL, TRUTH, LOGICAL),
        TYPE(MPI_LOGICAL, TRUTH, LOGICAL),
        TYPE(MPI_FLOAT, REAL, ARITHMETIC | ORDER),
        TYPE(MPI_DOUBLE, REAL, ARITHMETIC | ORDER),
        TYPE(MPI_C_FLOAT_COMPLEX, COMPLEX, ARITHMETIC),
        TYPE(MPI_C_DOUBLE_COMPLEX, COMPLEX, ARITHMETIC),
        TYPE(MPI_CXX_FLOAT_COMPLEX, COMPLEX, ARITHMETIC),
        TYPE(MPI_CXX_DOUBLE_COMPLEX, COMPLEX, ARITHMETIC),
        TYPE(MPI_INTEGER, SIGNED, ALL & ~LOGICAL),
        TYPE(MPI_INTEGER2, SIGNED, ALL & ~LOGICAL),
        TYPE(MPI_INTEGER8, SIGNED, ALL & ~LOGICAL),
        TYPE(MPI_REAL, REAL, ARITHMETIC | ORDER),
        TYPE(MPI_REAL8, REAL, ARITHMETIC | ORDER),
        TYPE(MPI_DOUBLE_PRECISION, REAL, ARITHMETIC | ORDER),
        TYPE(MPI_COMPLEX, COMPLEX, ARITHMETIC),
        TYPE(MPI_DOUBLE_COMPLEX, COMPLEX, ARITHMETIC),
    };
    const struct {
        MPI_Op op;
        int class;
    } ops[] = {{MPI_SUM, ARITHMETIC}, {MPI_PROD, ARITHMETIC}, {MPI_MIN, ORDER},    {MPI_MAX, ORDER},
               {MPI_LAND, LOGICAL},   {MPI_LOR, LOGICAL},     {MPI_LXOR, LOGICAL}, {MPI_BAND, BITWISE},
               {MPI_BOR, BITWISE},    {MPI_BXOR, BITWISE}};
    form = BLOCKING;
    for (int t = 0; t < LENGTH(types); t++)
        for (int o = 0; o < LENGTH(ops); o++) {
            if (!(types[t].classes & ops[o].class)) continue;
            snprintf(context, sizeof context, "%s with operator %d", types[t].name, o);
            int size;
            MPI_Type_size(types[t].type, &size);
            scramble(1000);
            fill(given, types[t].family, size, 23);
            COMPARE(1000, Allreduce, Iallreduce, given, out, 23, types[t].type, ops[o].op, WORLD);
        }
}

/* Some MPIs get this wrong, so it has no reference. */
static void unsigned_types_compare_as_unsigned(void) {
    const MPI_Datatype types[] = {MPI_UNSIGNED_CHAR, MPI_UNSIGNED_SHORT, MPI_UNSIGNED, MPI_UNSIGNED_LONG, MPI_UINT64_T};
    for (int t = 0; t < LENGTH(types); t++) {
        uint8_t bytes[8] __attribute__((aligned(8)));
        memset(bytes, world_rank ? 1 : 0xff, sizeof bytes);
        HANDLED(MPI_Allreduce(MPI_IN_PLACE, bytes, 1, types[t], MPI_MAX, WORLD));
        CHECK(bytes[0] == 0xff);
    }
}

/* `prepare` puts `count` elements in a buffer. Only the first `valid` elements of a result are compared. */
static void compare_kinds(MPI_Datatype type, MPI_Op op, int count, void (*prepare)(char *, int),
                          bool (*agree)(int valid)) {
    int counts[MAX_RANKS], root = world_size - 1, all = count * world_size;
    for (int r = 0; r < world_size; r++) counts[r] = count * ((r + 1) % 3) / 2;
    /* The reference is never in place, since MPICH 4's own reduce-scatter then aborts. */
#define IN (in_place && out == actual ? MPI_IN_PLACE : given)
#define FRESH(valid, name, ...)                                                    \
    do {                                                                           \
        prepare(given, all), prepare(expected, all), prepare(actual, all);         \
        if (!in_place) memset(expected, 9, all * 16), memset(actual, 9, all * 16); \
        RUN_BOTH(name, __VA_ARGS__);                                               \
        if (!agree(valid)) fail(__FILE__, __LINE__, #name);                        \
    } while (0)
    for (int in_place = 0; in_place < 2; in_place++) {
        bool is_root = world_rank == root;
        FRESH(all, Allreduce, Iallreduce, IN, out, count, type, op, WORLD);
        FRESH(all, Reduce, Ireduce, is_root ? IN : given, is_root ? out : NULL, count, type, op, root, WORLD);
        FRESH(all, Scan, Iscan, IN, out, count, type, op, WORLD);
        FRESH(world_rank ? all : 0, Exscan, Iexscan, IN, out, count, type, op, WORLD);
        FRESH(in_place ? count : all, Reduce_scatter_block, Ireduce_scatter_block, IN, out, count, type, op, WORLD);
        FRESH(in_place ? counts[world_rank] : all, Reduce_scatter, Ireduce_scatter, IN, out, counts, type, op, WORLD);
    }
}

static void prepare_doubles(char *buffer, int count) { fill(buffer, REAL, sizeof(double), count); }
static bool doubles_agree(int count) { return !memcmp(expected, actual, count * sizeof(double)); }

/* Values often tie, and indices are of both signs and do not rise with the rank. */
#define PAIR(name, value_type, index_type)                                                              \
    struct name {                                                                                       \
        value_type value;                                                                               \
        index_type index;                                                                               \
    };                                                                                                  \
    static void prepare_##name(char *buffer, int count) {                                               \
        for (int i = 0; i < count; i++)                                                                 \
            ((struct name *)buffer)[i] = (struct name){small(i) / 2 - 1, (world_rank * 2 + i) % 7 - 4}; \
    }                                                                                                   \
    static bool name##_agree(int count) {                                                               \
        const struct name *a = (struct name *)expected, *b = (struct name *)actual;                     \
        for (int i = 0; i < count; i++)                                                                 \
            if (a[i].value != b[i].value || a[i].index != b[i].index) return false;                     \
        return true;                                                                                    \
    }
PAIR(float_int, float, int)
PAIR(double_int, double, int)
PAIR(short_int, short, int)
PAIR(int_int, int, int)
PAIR(long_int, long, int)
PAIR(float_float, float, float)
PAIR(double_double, double, double)

static void pairs_find_the_lowest_index_of_the_extreme(MPI_Op op) {
#define COMPARE_PAIR(type, name) \
    snprintf(context, sizeof context, #type), compare_kinds(type, op, 20, prepare_##name, name##_agree)
    COMPARE_PAIR(MPI_FLOAT_INT, float_int);
    COMPARE_PAIR(MPI_DOUBLE_INT, double_int);
    COMPARE_PAIR(MPI_SHORT_INT, short_int);
    COMPARE_PAIR(MPI_2INT, int_int);
    COMPARE_PAIR(MPI_LONG_INT, long_int);
    COMPARE_PAIR(MPI_2INTEGER, int_int);
    COMPARE_PAIR(MPI_2REAL, float_float);
    COMPARE_PAIR(MPI_2DOUBLE_PRECISION, double_double);

    struct double_int zero = {(world_rank == 0) == (op == MPI_MAXLOC) ? -0.0 : 0.0, world_rank};
    HANDLED(MPI_Allreduce(MPI_IN_PLACE, &zero, 1, MPI_DOUBLE_INT, op, WORLD));
    CHECK(zero.value == 0 && zero.index == 0);
}

void test_reductions(void) {
    every_type_takes_every_operator_that_it_should();
    unsigned_types_compare_as_unsigned();
    for (form = BLOCKING; form <= POSTED; form++) {
        const int counts[] = {0, 7, 50000};
        for (int c = 0; c < LENGTH(counts); c++) {
            snprintf(context, sizeof context, "%d doubles", counts[c]);
            compare_kinds(MPI_DOUBLE, MPI_SUM, counts[c], prepare_doubles, doubles_agree);
        }
        pairs_find_the_lowest_index_of_the_extreme(form == BLOCKING ? MPI_MAXLOC : MPI_MINLOC);
    }
    form = PERSISTENT;
    snprintf(context, sizeof context, "7 doubles");
    compare_kinds(MPI_DOUBLE, MPI_SUM, 7, prepare_doubles, doubles_agree);
}
