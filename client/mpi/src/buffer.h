/* Turns a buffer as MPI describes it into one that Muster can use: the same memory where its
 * datatype allows, and otherwise a scratch copy. */
#pragma once

#include "pack.h"

/* In place of an MPI error code: the call is MPI's to run, or to refuse. */
enum { PASS_ON = -1 };

/* A call's input or output, in the caller's words. */
struct side {
    const void *base;
    MPI_Count count; /* In each block, where there are no `counts`. */
    MPI_Datatype type;
    bool is_listed, is_wide;            /* Whether it has lists, and whether they hold 64-bit numbers. */
    const void *counts, *displacements; /* Displacements are in extents, or in bytes if there are `types`. */
    const MPI_Datatype *types;
};

/* The same for Muster: in bytes if the call only moves data, else in elements. */
struct buffer {
    void *data;
    uint64_t count;
    const uint64_t *counts, *displacements;
    uint64_t span;           /* The bytes from `data` to the end of its last block. */
    struct scratch *scratch; /* NULL if `data` is the caller's memory. */
};

enum role {
    INPUT,
    OUTPUT,
    POSTED_OUTPUT, /* Its datatypes may be freed before it is delivered. */
};

/* These return an MPI error code or PASS_ON. `buffer` starts as zeros, and is closed whatever they return. */

/* `blocks` equal blocks, back to back. */
int open_even(struct buffer *buffer, const struct side *side, int blocks, enum role role);
/* `blocks` counted blocks. `lists` has room for two numbers for each. */
int open_listed(struct buffer *buffer, const struct side *side, int blocks, enum role role, uint64_t *lists);
/* As open_even, for an output of whose blocks only the first `bytes` are written. */
int open_prefixes(struct buffer *buffer, const struct side *side, int blocks, uint64_t bytes, enum role role);
/* `count` pairs for MPI_MINLOC or MPI_MAXLOC. */
void open_pairs(struct buffer *buffer, const void *pairs, uint64_t count, const struct predefined *type,
                enum role role);
/* An output that is not delivered: `blocks` blocks of `bytes` each. */
void open_discarded(struct buffer *buffer, int blocks, uint64_t bytes);

/* Muster refuses an input that overlaps the output unless the call is in place, but MPI runs many such calls. This
 * replaces the input, of `blocks` blocks if it has displacements, with a copy. */
void copy_input(struct buffer *input, int blocks);

static inline bool buffers_overlap(const struct buffer *a, const struct buffer *b) {
    uintptr_t a_start = (uintptr_t)a->data, b_start = (uintptr_t)b->data;
    return a_start < b_start + b->span && b_start < a_start + a->span && a->span > 0 && b->span > 0;
}

/* One block of a side that has been opened without an error. */
struct side block_of(const struct side *side, int index);

static inline MPI_Count list_entry(const struct side *side, const void *list, int index) {
    return side->is_wide ? ((const MPI_Count *)list)[index] : ((const int *)list)[index];
}

int close_scratch(struct scratch *scratch, bool deliver);

/* Frees any scratch copy, after copying it to the caller's memory if `deliver`. */
static inline int close_buffer(const struct buffer *buffer, bool deliver) {
    return buffer->scratch ? close_scratch(buffer->scratch, deliver) : MPI_SUCCESS;
}
