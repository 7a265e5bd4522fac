#include "submit.h"

#include <string.h>

/* A collective of one rank is a copy, and needs no group. */
static muster_status run_alone(const struct operation *operation) {
    const struct buffer *in = &operation->input, *out = &operation->output;
    uint64_t bytes = in->span < out->span ? in->span : out->span;
    if (bytes > 0) memmove(out->data, in->data, bytes);
    return MUSTER_OK;
}

muster_status submit(const struct operation *operation, muster_request **pending) {
    const muster_group *group = operation->on->group;
    if (!group) return run_alone(operation);
    const struct buffer *in = &operation->input, *out = &operation->output;
    /* A side that the rank lacks is all zeros. */
    uint64_t count = in->count ? in->count : out->count;
    muster_dtype dtype = operation->dtype;
    muster_reduction reduction = operation->reduction;
    int root = operation->root;
#define SUBMIT(name, ...) (pending ? muster_i##name(__VA_ARGS__, pending) : muster_##name(__VA_ARGS__))
    switch (operation->kind) {
    case BARRIER: return SUBMIT(barrier, group);
    case BROADCAST: return SUBMIT(broadcast, group, in->data ? in->data : out->data, count, dtype, root);
    case GATHER: return SUBMIT(gather, group, in->data, out->data, count, dtype, root);
    case GATHERV:
        return SUBMIT(gatherv, group, in->data, count, out->data, out->counts, out->displacements, dtype, root);
    case SCATTER: return SUBMIT(scatter, group, in->data, out->data, count, dtype, root);
    case SCATTERV:
        return SUBMIT(scatterv, group, in->data, in->counts, in->displacements, out->data, count, dtype, root);
    case ALLGATHER: return SUBMIT(allgather, group, in->data, out->data, count, dtype);
    case ALLGATHERV:
        return SUBMIT(allgatherv, group, in->data, count, out->data, out->counts, out->displacements, dtype);
    case ALLTOALL: return SUBMIT(alltoall, group, in->data, out->data, count, dtype);
    case ALLTOALLV:
        return SUBMIT(alltoallv, group, in->data, in->counts, in->displacements, out->data, out->counts,
                      out->displacements, dtype);
    case REDUCE: return SUBMIT(reduce, group, in->data, out->data, count, dtype, reduction, root);
    case ALLREDUCE: return SUBMIT(allreduce, group, in->data, out->data, count, dtype, reduction);
    case REDUCE_SCATTER: return SUBMIT(reduce_scatter, group, in->data, out->data, count, dtype, reduction);
    case REDUCE_SCATTERV: return SUBMIT(reduce_scatterv, group, in->data, out->data, in->counts, dtype, reduction);
    case SCAN: return SUBMIT(scan, group, in->data, out->data, count, dtype, reduction);
    case EXSCAN: return SUBMIT(exscan, group, in->data, out->data, count, dtype, reduction);
    }
    __builtin_unreachable();
}
