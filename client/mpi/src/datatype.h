/* What MPI's datatypes and operators are to Muster. */
#pragma once

#include <mpi.h>
#include <muster.h>
#include <stdbool.h>

#include "handle.h"

/* A predefined datatype. */
struct predefined {
    MPI_Datatype type;
    uint8_t size, extent; /* Zero marks a vacant slot. */
    uint8_t dtype;        /* For a pair, that of its value. */
    uint8_t index_dtype;  /* Zero unless it is a pair for MPI_MINLOC and MPI_MAXLOC. */
    uint8_t value_size, index_offset;
    uint16_t reductions; /* A bit for each muster_reduction that applies. */
};

/* Filled once, and at most a quarter full. */
enum { PREDEFINED_BITS = 9 };
extern struct predefined predefined_types[1 << PREDEFINED_BITS];

void datatypes_start(void);

/* Whether MPI would send the type. Asking calls no error handler. */
bool is_usable(MPI_Datatype type);

static inline const struct predefined *find_predefined(MPI_Datatype type) {
    unsigned slot = HANDLE_SLOT(type, PREDEFINED_BITS);
    for (; predefined_types[slot].size; slot = (slot + 1) % (1 << PREDEFINED_BITS))
        if (predefined_types[slot].type == type) return &predefined_types[slot];
    return NULL;
}

/* Zero for an operator that Muster lacks. */
static inline muster_reduction find_reduction(MPI_Op op) {
    return op == MPI_SUM      ? MUSTER_SUM
           : op == MPI_MAX    ? MUSTER_MAX
           : op == MPI_MIN    ? MUSTER_MIN
           : op == MPI_PROD   ? MUSTER_PROD
           : op == MPI_LAND   ? MUSTER_LAND
           : op == MPI_LOR    ? MUSTER_LOR
           : op == MPI_LXOR   ? MUSTER_LXOR
           : op == MPI_BAND   ? MUSTER_BAND
           : op == MPI_BOR    ? MUSTER_BOR
           : op == MPI_BXOR   ? MUSTER_BXOR
           : op == MPI_MINLOC ? MUSTER_MINLOC
           : op == MPI_MAXLOC ? MUSTER_MAXLOC
                              : 0;
}

/* How any datatype lies in memory. */
struct shape {
    MPI_Count size, extent;
    bool dense; /* Its elements in memory are already their packed form. */
};

struct shape derived_shape(MPI_Datatype type);

/* `type` is not MPI_DATATYPE_NULL. */
static inline struct shape shape_of(MPI_Datatype type) {
    const struct predefined *known = find_predefined(type);
    return known ? (struct shape){known->size, known->extent, known->size == known->extent} : derived_shape(type);
}
