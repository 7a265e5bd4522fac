#include "fold.h"

#include <string.h>

#include "held.h"
#include "interpose.h"
#include "memory.h"
#include "private.h"
#include "progress.h"
#include "submit.h"

/* A blocking call that would gather more than this on each rank takes two steps. */
enum { MOST_IN_ONE_STEP = 128 << 10 };
/* A call that would gather more than this on some rank, and more than this many times its input, is left to MPI. */
enum { MOST_GATHERED = 64 << 20, MOST_INPUTS = 8 };

struct fold {
    enum kind kind;
    MPI_Op op;
    bool is_held, has_two_steps;
    uint64_t count;      /* The elements in each gathered block. */
    struct piece result; /* The caller's output, which is empty if it gets none. */
    uint64_t lists[];    /* Each rank's segment in bytes, this rank's segment as often, and room for one more list. */
};

/* MPI judges the pair, on a communicator whose errors are returned. */
static bool mpi_reduces(MPI_Datatype type, MPI_Op op) {
    char nothing = 0;
    lock_self();
    int code = REAL(MPI_Allreduce)(MPI_IN_PLACE, &nothing, 0, type, op, private_self);
    unlock_self();
    return code == MPI_SUCCESS;
}

static uint64_t segment_of(const struct operation *operation, const struct call *call, int rank) {
    uint64_t count = call->input->count, size = operation->on->size;
    if (call->kind == REDUCE_SCATTERV) return operation->lists[rank];
    return call->kind == REDUCE_SCATTER ? count : count / size + ((uint64_t)rank < count % size);
}

/* Sets the first step of a call in which each rank gathers one segment, and returns the longest segment. */
static uint64_t plan_segments(struct operation *operation, const struct call *call, struct fold *fold) {
    int size = operation->on->size;
    uint64_t element = fold->result.shape.size, longest = 0;
    fold->count = segment_of(operation, call, operation->on->rank);
    for (int rank = 0; rank < size; rank++) {
        fold->lists[rank] = segment_of(operation, call, rank) * element;
        fold->lists[size + rank] = fold->count * element;
        if (fold->lists[rank] > longest) longest = fold->lists[rank];
    }
    operation->kind = ALLTOALLV;
    operation->input.counts = fold->lists;
    operation->output.counts = fold->lists + size;
    return longest;
}

int open_fold(struct operation *operation, const struct call *call, const void *input, const struct elements *elements,
              enum reason *reason) {
    MPI_Datatype type = call->input->type;
    if (!call->op || !is_usable(type) || !mpi_reduces(type, call->op)) return PASS_ON;
    struct piece result = {(uintptr_t)call->output->base, elements->taken, type, shape_of(type)};
    bool lacks_output = call->output->base == MPI_IN_PLACE || (!call->output->base && result.shape.dense);
    if (lacks_output && result.count > 0 && result.shape.size > 0) return PASS_ON;

    uint64_t size = operation->on->size, bytes = elements->given * result.shape.size, longest = bytes;
    bool scatters = call->kind == REDUCE_SCATTER || call->kind == REDUCE_SCATTERV;
    bool is_posted = operation->output_role == POSTED_OUTPUT;
    bool has_two_steps = !scatters && !is_posted && size > 1 && size * bytes > MOST_IN_ONE_STEP;
    struct fold *fold = allocate(sizeof *fold + (scatters || has_two_steps ? 3 * size * sizeof(uint64_t) : 0));
    operation->fold = fold;
    *fold = (struct fold){call->kind, call->op, is_posted, has_two_steps, elements->block, result};
    if (is_posted) hold_op(fold->op), hold_type(type);

    if (scatters || has_two_steps)
        longest = plan_segments(operation, call, fold);
    else
        operation->kind = call->kind == REDUCE ? GATHER : ALLGATHER;
    if (size * longest > MOST_GATHERED && size * longest > MOST_INPUTS * bytes && !strict) {
        *reason = LARGE_FOLD;
        return PASS_ON;
    }
    if (operation->kind != GATHER || operation->on->rank == call->root)
        open_discarded(&operation->output, size, fold->count * result.shape.size);
    return open_even(&operation->input, &(struct side){.base = input, .count = elements->given, .type = type}, 1, INPUT);
}

/* Combines `left` into `right`. */
static int combine(const struct fold *fold, const struct piece *left, const struct piece *right) {
    enum { MOST_AT_ONCE = 1 << 30 };
    int code = MPI_SUCCESS;
    for (MPI_Count done = 0; done < left->count && code == MPI_SUCCESS; done += MOST_AT_ONCE) {
        int count = left->count - done < MOST_AT_ONCE ? left->count - done : MOST_AT_ONCE;
        MPI_Count offset = done * left->shape.extent;
        code = PMPI_Reduce_local((void *)(left->address + offset), (void *)(right->address + offset), count, left->type,
                                 fold->op);
    }
    return code;
}

/* Gives the piece memory in its type's own layout, aligned as its elements would be, and returns it for freeing. */
static void *lay_out(struct piece *piece) {
    enum { ALIGNMENT = 16 };
    MPI_Count lower, extent, reach = (piece->count - 1) * piece->shape.extent;
    PMPI_Type_get_true_extent_x(piece->type, &lower, &extent);
    if (reach < 0) lower += reach;
    lower &= -(MPI_Count)ALIGNMENT;
    /* An operator may copy whole structs, with their padding. */
    void *memory = allocate(extent + llabs(reach) + 2 * ALIGNMENT);
    piece->address = (uintptr_t)memory - lower;
    return memory;
}

/* Replaces each of the first `count` blocks with the fold of the blocks up to it. */
static int fold_blocks(const struct fold *fold, char *blocks, int count) {
    struct piece pieces[2] = {fold->result, fold->result};
    pieces[0].count = pieces[1].count = fold->count;
    uint64_t bytes = fold->count * fold->result.shape.size;
    if (bytes == 0 || count < 2) return MPI_SUCCESS;
    bool dense = fold->result.shape.dense;
    void *memory[2] = {dense ? NULL : lay_out(&pieces[0]), dense ? NULL : lay_out(&pieces[1])};
    int code = MPI_SUCCESS;
    for (int index = 0; index < count && code == MPI_SUCCESS; index++) {
        struct piece *left = &pieces[(index + 1) % 2], *right = &pieces[index % 2];
        char *block = blocks + index * bytes;
        if (dense)
            right->address = (uintptr_t)block;
        else
            code = unpack(right, block);
        if (index > 0) code = code ?: combine(fold, left, right);
        if (index > 0 && !dense) code = code ?: pack(right, block);
    }
    free(memory[0]);
    free(memory[1]);
    return code;
}

/* The block that is this rank's result once the blocks are folded, or -1. */
static int block_for(enum kind kind, int rank, int size) {
    return kind == SCAN ? rank : kind == EXSCAN ? rank - 1 : size - 1;
}

/* Sends each rank its result for this rank's segment. */
static int hand_out(const struct operation *first, struct fold *fold) {
    int rank = first->on->rank, size = first->on->size;
    uint64_t *segments = fold->lists, *sent = segments + size, *starts = sent + size, bytes = sent[0];
    struct operation second = {.on = first->on, .root = first->root, .dtype = MUSTER_U8};
    struct side result = {.base = (void *)fold->result.address, .count = fold->result.count, .type = fold->result.type};
    if (result.count > 0) open_even(&second.output, &result, 1, OUTPUT);
    second.output.count = 0;
    second.output.counts = segments;
    if (fold->kind == REDUCE || fold->kind == ALLREDUCE) {
        second.kind = fold->kind == REDUCE ? GATHERV : ALLGATHERV;
        second.input = (struct buffer){.data = (char *)first->output.data + (size - 1) * bytes, .count = bytes};
    } else {
        for (int other = 0; other < size; other++) {
            int block = block_for(fold->kind, other, size);
            sent[other] = block < 0 ? 0 : bytes;
            starts[other] = block < 0 ? 0 : block * bytes;
        }
        if (block_for(fold->kind, rank, size) < 0) memset(segments, 0, size * sizeof *segments);
        second.kind = ALLTOALLV;
        second.input = (struct buffer){.data = first->output.data, .counts = sent, .displacements = starts};
    }
    begin_wait(comm_of(first->on));
    muster_status status = submit(&second, NULL);
    int code = status == MUSTER_OK ? MPI_SUCCESS : explain_on(first->on, status, muster_last_error());
    return close_buffer(&second.output, code == MPI_SUCCESS) ?: code;
}

static int finish(const struct operation *operation, struct fold *fold) {
    char *blocks = operation->output.data;
    int size = operation->on->size;
    if (fold->has_two_steps) {
        int code = fold_blocks(fold, blocks, size);
        if (code == MPI_SUCCESS) return hand_out(operation, fold);
        /* The others must neither wait for the second step nor take half a result. */
        muster_abort(operation->on->group);
        return code;
    }
    if (fold->result.count == 0) return MPI_SUCCESS;
    int block = block_for(fold->kind, operation->on->rank, size);
    return fold_blocks(fold, blocks, block + 1)
               ?: unpack(&fold->result, blocks + block * fold->count * fold->result.shape.size);
}

int close_fold(struct operation *operation, bool deliver) {
    struct fold *fold = operation->fold;
    int code = deliver ? finish(operation, fold) : MPI_SUCCESS;
    if (fold->is_held) release_op(fold->op), release_type(fold->result.type);
    free(fold);
    return code;
}
