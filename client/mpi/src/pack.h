/* Copies between elements of any datatype and their bytes back to back. */
#pragma once

#include "datatype.h"

/* Some elements in the caller's memory. */
struct piece {
    uintptr_t address; /* Not a pointer: it may be MPI_BOTTOM plus a displacement. */
    MPI_Count count;
    MPI_Datatype type;
    struct shape shape;
};

/* These return an MPI error code, and call no handler. */
int pack(const struct piece *piece, char *bytes);
int unpack(const struct piece *piece, char *bytes);
