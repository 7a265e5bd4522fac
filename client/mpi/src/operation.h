/* Turns a collective in MPI's words into one in Muster's, and delivers its result. */
#pragma once

#include "buffer.h"
#include "communicator.h"

enum kind {
    BARRIER,
    BROADCAST,
    GATHER,
    GATHERV,
    SCATTER,
    SCATTERV,
    ALLGATHER,
    ALLGATHERV,
    ALLTOALL,
    ALLTOALLV,
    /* The kinds from here on reduce. */
    REDUCE,
    ALLREDUCE,
    REDUCE_SCATTER,
    REDUCE_SCATTERV,
    SCAN,
    EXSCAN,
};

/* A collective in the caller's words. A side is read only on the ranks where it is significant. */
struct call {
    enum kind kind;
    int root;
    MPI_Op op;
    const struct side *input, *output;
};

/* A call in Muster's words. Ranks may describe the same data with different datatypes, so whatever
 * is only moved is counted in bytes. */
struct operation {
    struct communicator *on;
    enum kind kind;
    int root;
    muster_dtype dtype;
    muster_reduction reduction;
    struct buffer input, output;
    enum role output_role;
    uint64_t *lists;   /* Room for four lists with an entry for each rank, if the call has any. */
    struct fold *fold; /* Set if this only moves the data of a reduction that the rank does itself. */
    int late_error;    /* An error that is reported once the rank has taken its part. */
};

/* How many elements a rank has in a reduction. */
struct elements {
    uint64_t block;        /* In one result. */
    uint64_t given, taken; /* In its own input and output. */
};

void operations_start(void);

static inline bool has_lists(const struct call *call) {
    return (call->input && call->input->is_listed) || (call->output && call->output->is_listed);
}

/* Returns an MPI error code, or PASS_ON with a reason. The operation is to be closed whatever this returns. */
int open_operation(struct operation *operation, struct communicator *on, const struct call *call, enum role output_role,
                   uint64_t *lists, enum reason *reason);

/* Delivers the output if `deliver`, and returns an MPI error code. */
int close_operation(struct operation *operation, bool deliver);
