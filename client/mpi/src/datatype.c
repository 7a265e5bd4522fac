#include "datatype.h"

#include <limits.h>

#include "interpose.h"
#include "private.h"
#include "version.h"

struct predefined predefined_types[1 << PREDEFINED_BITS];

/* The standard's classes of operators. A pair that it does not define is left for MPI to judge. */
enum {
    ARITHMETIC = 1 << MUSTER_SUM | 1 << MUSTER_PROD,
    ORDER = 1 << MUSTER_MIN | 1 << MUSTER_MAX,
    LOGICAL = 1 << MUSTER_LAND | 1 << MUSTER_LOR | 1 << MUSTER_LXOR,
    BITWISE = 1 << MUSTER_BAND | 1 << MUSTER_BOR | 1 << MUSTER_BXOR,
    LOCATING = 1 << MUSTER_MINLOC | 1 << MUSTER_MAXLOC,
};

enum family { OPAQUE, SIGNED, UNSIGNED, REAL, COMPLEX };

/* Fortran's sizes are settled when MPI is built, so a dtype follows from the size that MPI reports. */
static muster_dtype dtype_of(enum family family, int size) {
    static const uint8_t DTYPES[][17] = {
        [SIGNED] = {[1] = MUSTER_I8, [2] = MUSTER_I16, [4] = MUSTER_I32, [8] = MUSTER_I64},
        [UNSIGNED] = {[1] = MUSTER_U8, [2] = MUSTER_U16, [4] = MUSTER_U32, [8] = MUSTER_U64},
        [REAL] = {[2] = MUSTER_F16, [4] = MUSTER_F32, [8] = MUSTER_F64},
        [COMPLEX] = {[8] = MUSTER_COMPLEX_F32, [16] = MUSTER_COMPLEX_F64},
    };
    return size <= 16 ? DTYPES[family][size] : 0;
}

/* Returns NULL for an alias of a type that is listed already, and for one that this MPI lacks. */
static struct predefined *insert(MPI_Datatype type) {
    int size = 0;
    MPI_Aint lower, extent;
    /* An MPI that was built without Fortran may name its types and yet refuse them. */
    if (!is_usable(type) || find_predefined(type)) return NULL;
    PMPI_Type_size(type, &size);
    if (size <= 0) return NULL;
    PMPI_Type_get_extent(type, &lower, &extent);
    unsigned slot = HANDLE_SLOT(type, PREDEFINED_BITS);
    while (predefined_types[slot].size) slot = (slot + 1) % (1 << PREDEFINED_BITS);
    predefined_types[slot] = (struct predefined){.type = type, .size = size, .extent = extent};
    return &predefined_types[slot];
}

static void add(enum family family, int reductions, const MPI_Datatype *types, size_t count) {
    for (size_t i = 0; i < count; i++) {
        struct predefined *entry = insert(types[i]);
        if (entry && (entry->dtype = dtype_of(family, entry->size))) entry->reductions = reductions;
    }
}

#define ADD(family, reductions, ...) \
    add(family, reductions, (MPI_Datatype[]){__VA_ARGS__}, sizeof((MPI_Datatype[]){__VA_ARGS__}) / sizeof(MPI_Datatype))

/* C's pairs have an int for an index; Fortran's have two of one type. */
static void add_pair(MPI_Datatype type, enum family family, bool is_fortran) {
    struct predefined *entry = insert(type);
    if (!entry) return;
    int index_size = is_fortran ? entry->size / 2 : (int)sizeof(int);
    entry->value_size = entry->size - index_size;
    entry->index_offset = entry->value_size > index_size ? entry->value_size : index_size;
    entry->dtype = dtype_of(family, entry->value_size);
    entry->index_dtype = dtype_of(is_fortran ? family : SIGNED, index_size);
    if (entry->dtype) entry->reductions = LOCATING;
}

static void add_c_types(void) {
    const int integer = ARITHMETIC | ORDER | LOGICAL | BITWISE;
    ADD(SIGNED, integer, MPI_SIGNED_CHAR, MPI_SHORT, MPI_INT, MPI_LONG, MPI_LONG_LONG, MPI_INT8_T, MPI_INT16_T,
        MPI_INT32_T, MPI_INT64_T, MPI_AINT, MPI_OFFSET, MPI_COUNT);
    ADD(UNSIGNED, integer, MPI_UNSIGNED_CHAR, MPI_UNSIGNED_SHORT, MPI_UNSIGNED, MPI_UNSIGNED_LONG,
        MPI_UNSIGNED_LONG_LONG, MPI_UINT8_T, MPI_UINT16_T, MPI_UINT32_T, MPI_UINT64_T);
    /* The standard has no reductions on MPI_CHAR, but both MPIs do and programs rely on them. */
    ADD(CHAR_MIN < 0 ? SIGNED : UNSIGNED, integer, MPI_CHAR);
    ADD(UNSIGNED, BITWISE, MPI_BYTE);
    ADD(UNSIGNED, LOGICAL, MPI_C_BOOL, MPI_CXX_BOOL);
    ADD(REAL, ARITHMETIC | ORDER, MPI_FLOAT, MPI_DOUBLE);
    ADD(COMPLEX, ARITHMETIC, MPI_C_COMPLEX, MPI_C_FLOAT_COMPLEX, MPI_C_DOUBLE_COMPLEX, MPI_CXX_FLOAT_COMPLEX,
        MPI_CXX_DOUBLE_COMPLEX);
    ADD(OPAQUE, 0, MPI_PACKED, MPI_WCHAR, MPI_LONG_DOUBLE, MPI_C_LONG_DOUBLE_COMPLEX, MPI_CXX_LONG_DOUBLE_COMPLEX,
        MPI_LONG_DOUBLE_INT);
    add_pair(MPI_FLOAT_INT, REAL, false);
    add_pair(MPI_DOUBLE_INT, REAL, false);
    add_pair(MPI_SHORT_INT, SIGNED, false);
    add_pair(MPI_2INT, SIGNED, false);
    add_pair(MPI_LONG_INT, SIGNED, false);
#ifdef MPIX_C_FLOAT16
    ADD(REAL, ARITHMETIC | ORDER, MPIX_C_FLOAT16);
#endif
#ifdef MPIX_BFLOAT16
    struct predefined *entry = insert(MPIX_BFLOAT16);
    if (entry) entry->dtype = MUSTER_BF16, entry->reductions = ARITHMETIC | ORDER;
#endif
}

/* The types with a size in their name are optional. */
static void add_fortran_types(void) {
    const int integer = ARITHMETIC | ORDER | BITWISE;
    ADD(SIGNED, integer, MPI_INTEGER);
    ADD(SIGNED, LOGICAL, MPI_LOGICAL);
    ADD(REAL, ARITHMETIC | ORDER, MPI_REAL, MPI_DOUBLE_PRECISION);
    ADD(COMPLEX, ARITHMETIC, MPI_COMPLEX, MPI_DOUBLE_COMPLEX);
    ADD(OPAQUE, 0, MPI_CHARACTER);
    add_pair(MPI_2INTEGER, SIGNED, true);
    add_pair(MPI_2REAL, REAL, true);
    add_pair(MPI_2DOUBLE_PRECISION, REAL, true);
#if defined MPI_INTEGER1 && defined MPI_INTEGER2 && defined MPI_INTEGER4 && defined MPI_INTEGER8
    ADD(SIGNED, integer, MPI_INTEGER1, MPI_INTEGER2, MPI_INTEGER4, MPI_INTEGER8);
#endif
#if defined MPI_LOGICAL1 && defined MPI_LOGICAL2 && defined MPI_LOGICAL4 && defined MPI_LOGICAL8
    ADD(SIGNED, LOGICAL, MPI_LOGICAL1, MPI_LOGICAL2, MPI_LOGICAL4, MPI_LOGICAL8);
#endif
#ifdef MPI_REAL2
    ADD(REAL, ARITHMETIC | ORDER, MPI_REAL2);
#endif
#if defined MPI_REAL4 && defined MPI_REAL8
    ADD(REAL, ARITHMETIC | ORDER, MPI_REAL4, MPI_REAL8);
#endif
#if defined MPI_COMPLEX8 && defined MPI_COMPLEX16
    ADD(COMPLEX, ARITHMETIC, MPI_COMPLEX8, MPI_COMPLEX16);
#endif
}

void datatypes_start(void) {
    add_c_types();
    add_fortran_types();
}

bool is_usable(MPI_Datatype type) {
    char nothing = 0;
    int position = 0;
    return type && type != MPI_DATATYPE_NULL &&
           PMPI_Pack(&nothing, 0, type, &nothing, 0, &position, private_self) == MPI_SUCCESS;
}

/* How a type was made. If by MPI_Type_dup or MPI_Type_contiguous, and `inner` is given, from what. */
static int combiner_of(MPI_Datatype type, MPI_Datatype *inner) {
    int combiner, integer;
    MPI_Aint address;
#if HAS_LARGE_COUNTS
    MPI_Count integers, addresses, counts, types, count;
    PMPI_Type_get_envelope_c(type, &integers, &addresses, &counts, &types, &combiner);
    if (inner && (combiner == MPI_COMBINER_DUP || combiner == MPI_COMBINER_CONTIGUOUS))
        PMPI_Type_get_contents_c(type, integers, addresses, counts, types, &integer, &address, &count, inner);
#else
    int integers, addresses, types;
    PMPI_Type_get_envelope(type, &integers, &addresses, &types, &combiner);
    if (inner && (combiner == MPI_COMBINER_DUP || combiner == MPI_COMBINER_CONTIGUOUS))
        PMPI_Type_get_contents(type, integers, addresses, types, &integer, &address, inner);
#endif
    return combiner;
}

/* Having no gaps is not enough, since a type may list its bytes in any order. */
static bool is_run_of_predefined(MPI_Datatype type) {
    MPI_Datatype inner = MPI_DATATYPE_NULL;
    if (combiner_of(type, &inner) == MPI_COMBINER_NAMED) return true;
    if (inner == MPI_DATATYPE_NULL) return false;
    bool is_run = is_run_of_predefined(inner);
    int made = combiner_of(inner, NULL);
    if (made != MPI_COMBINER_NAMED && made != MPI_COMBINER_F90_INTEGER && made != MPI_COMBINER_F90_REAL &&
        made != MPI_COMBINER_F90_COMPLEX)
        REAL(MPI_Type_free)(&inner);
    return is_run;
}

struct shape derived_shape(MPI_Datatype type) {
    struct shape shape = {0};
    MPI_Count lower;
    PMPI_Type_size_x(type, &shape.size);
    PMPI_Type_get_extent_x(type, &lower, &shape.extent);
    shape.dense = shape.size == shape.extent && is_run_of_predefined(type);
    return shape;
}
