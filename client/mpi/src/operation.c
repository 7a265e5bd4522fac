#include "operation.h"

#include "fold.h"
#include "interpose.h"
#include "network.h"
#include "private.h"

/* Whether MPI refuses a reduction whose two buffers are the same, as MPICH does unless it is told not to. */
static bool refuses_aliases;

void operations_start(void) {
    int word = 0;
    refuses_aliases = REAL(MPI_Allreduce)(&word, &word, 1, MPI_INT, MPI_SUM, private_self) != MPI_SUCCESS;
}

/* Opens a side that has a block for each rank. */
static int open_blocks(struct operation *operation, const struct side *side, bool is_input) {
    struct buffer *buffer = is_input ? &operation->input : &operation->output;
    enum role role = is_input ? INPUT : operation->output_role;
    int size = operation->on->size;
    if (!side->is_listed) return open_even(buffer, side, size, role);
    return open_listed(buffer, side, size, role, operation->lists + (is_input ? 0 : 2 * size));
}

/* The even kinds give Muster one count. If a rank's two sides differ, then as in MPI what is sent counts: it may be
 * shorter than the room for it, and is an error if it is longer. */
static int fit_output(struct operation *operation, const struct side *side, int blocks) {
    uint64_t sent = operation->input.count, room = operation->output.count;
    if (sent == room) return MPI_SUCCESS;
    close_buffer(&operation->output, false);
    operation->output = (struct buffer){0};
    operation->late_error =
        sent > room ? MPI_ERR_TRUNCATE : open_prefixes(&operation->output, side, blocks, sent, operation->output_role);
    if (operation->late_error != MPI_SUCCESS) open_discarded(&operation->output, blocks, sent);
    return MPI_SUCCESS;
}

/* The same for the block that a rank gives itself in an uneven kind. Muster compares all other blocks. */
static int check_own_block(const struct operation *operation) {
    const struct buffer *in = &operation->input, *out = &operation->output;
    int rank = operation->on->rank;
    uint64_t sent = in->counts ? in->counts[rank] : in->count, room = out->counts ? out->counts[rank] : out->count;
    return sent == room || (sent < room && operation->on->size == 1) ? MPI_SUCCESS : MPI_ERR_TRUNCATE;
}

static int open_gathering(struct operation *operation, const struct call *call) {
    int code = open_blocks(operation, call->output, false);
    if (code != MPI_SUCCESS) return code;
    struct side own = call->input->base == MPI_IN_PLACE ? block_of(call->output, operation->on->rank) : *call->input;
    code = open_even(&operation->input, &own, 1, INPUT);
    if (code != MPI_SUCCESS) return code;
    return has_lists(call) ? check_own_block(operation) : fit_output(operation, call->output, operation->on->size);
}

static int open_scattering(struct operation *operation, const struct call *call) {
    int code = open_blocks(operation, call->input, true);
    if (code != MPI_SUCCESS) return code;
    if (call->output->base == MPI_IN_PLACE) {
        /* The input may be read-only, so the root's own block is not written back to it. */
        const struct buffer *input = &operation->input;
        open_discarded(&operation->output, 1, input->counts ? input->counts[call->root] : input->count);
        return MPI_SUCCESS;
    }
    code = open_even(&operation->output, call->output, 1, operation->output_role);
    if (code != MPI_SUCCESS) return code;
    if (has_lists(call)) operation->input.count = operation->input.counts[call->root];
    return fit_output(operation, call->output, 1);
}

static int open_exchange(struct operation *operation, const struct call *call) {
    int code = open_blocks(operation, call->output, false);
    if (code != MPI_SUCCESS) return code;
    code = open_blocks(operation, call->input->base == MPI_IN_PLACE ? call->output : call->input, true);
    if (code != MPI_SUCCESS) return code;
    return has_lists(call) ? check_own_block(operation) : fit_output(operation, call->output, operation->on->size);
}

static int open_movement(struct operation *operation, const struct call *call) {
    bool is_root = operation->on->rank == call->root;
    switch (call->kind) {
    case BARRIER: return MPI_SUCCESS;
    case BROADCAST:
        if (is_root) return open_even(&operation->input, call->input, 1, INPUT);
        return open_even(&operation->output, call->input, 1, operation->output_role);
    case GATHER:
    case GATHERV:
        return is_root ? open_gathering(operation, call) : open_even(&operation->input, call->input, 1, INPUT);
    case SCATTER:
    case SCATTERV:
        if (is_root) return open_scattering(operation, call);
        return open_even(&operation->output, call->output, 1, operation->output_role);
    case ALLGATHER:
    case ALLGATHERV: return open_gathering(operation, call);
    default: return open_exchange(operation, call);
    }
}

/* Counts a reduction's elements, and says whether its counts are valid. */
static bool count_elements(struct operation *operation, const struct call *call, struct elements *elements) {
    const struct side *side = call->input;
    int rank = operation->on->rank, size = operation->on->size;
    *elements = (struct elements){.block = side->count, .given = side->count};
    if (side->count < 0) return false;
    if (call->kind == REDUCE_SCATTER) elements->given *= size;
    if (call->kind == REDUCE_SCATTERV) {
        if (!side->counts) return false;
        for (int index = 0; index < size; index++) {
            if (list_entry(side, side->counts, index) < 0) return false;
            elements->given += operation->lists[index] = list_entry(side, side->counts, index);
        }
        elements->block = operation->lists[rank];
    }
    bool gets_nothing = (call->kind == REDUCE && rank != call->root) || (call->kind == EXSCAN && rank == 0);
    elements->taken = gets_nothing ? 0 : elements->block;
    return true;
}

static bool holds(const void *buffer, uint64_t count) { return count == 0 || (buffer && buffer != MPI_IN_PLACE); }

static int open_reduction(struct operation *operation, const struct call *call, enum reason *reason) {
    struct elements elements;
    if (!count_elements(operation, call, &elements)) return PASS_ON;
    const void *output = call->output->base, *input = call->input->base;
    bool has_output = call->kind != REDUCE || operation->on->rank == call->root;
    if (refuses_aliases && input == output && input && has_output && elements.given > 0) return PASS_ON;
    if (input == MPI_IN_PLACE && !has_output && elements.given > 0) return PASS_ON;
    if (input == MPI_IN_PLACE) input = output;

    const struct predefined *type = find_predefined(call->input->type);
    muster_reduction reduction = find_reduction(call->op);
    if (!type || !(type->reductions >> reduction & 1)) return open_fold(operation, call, input, &elements, reason);

    if (!holds(input, elements.given) || !holds(output, elements.taken)) return PASS_ON;
    operation->dtype = type->dtype;
    operation->reduction = reduction;
    operation->input = (struct buffer){.data = (void *)input, .count = elements.block, .span = elements.given * type->size};
    if (call->kind == REDUCE_SCATTERV) operation->input.counts = operation->lists;
    operation->output = (struct buffer){.data = (void *)output, .span = elements.taken * type->size};
    if (type->index_dtype) {
        open_pairs(&operation->input, input, elements.given, type, INPUT);
        open_pairs(&operation->output, output, elements.taken, type, OUTPUT);
    }
    return MPI_SUCCESS;
}

/* Whether the call is known to be small. All ranks find the same, since none looks at the lists of an uneven kind. */
static bool is_small(const struct call *call, int rank) {
    if (call->kind == BARRIER) return true;
    if (has_lists(call)) return false;
    bool only_receives = call->kind == SCATTER && rank != call->root;
    bool is_in_place = call->input->base == MPI_IN_PLACE && call->output;
    const struct side *side = only_receives || is_in_place ? call->output : call->input;
    if (side->count <= 0 || (!find_predefined(side->type) && !is_usable(side->type))) return side->count <= 0;
    MPI_Count size = shape_of(side->type).size;
    return size == 0 || side->count <= SMALL_CALL_BYTES / size;
}

static bool is_faster_in_mpi(const struct communicator *on, const struct call *call) {
    if (!on->spans_nodes || !(mpi_is_faster.small || mpi_is_faster.large)) return false;
    return is_small(call, on->rank) ? mpi_is_faster.small : mpi_is_faster.large;
}

int open_operation(struct operation *operation, struct communicator *on, const struct call *call, enum role output_role,
                   uint64_t *lists, enum reason *reason) {
    /* Field by field: one initialiser compiles to `rep stos`, which takes as long as all the rest. */
    operation->on = on;
    operation->kind = call->kind;
    operation->root = call->root;
    operation->dtype = MUSTER_U8;
    operation->reduction = 0;
    operation->input = (struct buffer){0};
    operation->output = (struct buffer){0};
    operation->output_role = output_role;
    operation->lists = lists;
    operation->fold = NULL;
    operation->late_error = MPI_SUCCESS;

    *reason = is_faster_in_mpi(on, call) ? FASTER_NETWORK : INVALID_ARGUMENT;
    if (*reason == FASTER_NETWORK || call->root < 0 || call->root >= on->size) return PASS_ON;
    int code = call->kind < REDUCE ? open_movement(operation, call) : open_reduction(operation, call, reason);
    if (code == MPI_SUCCESS && buffers_overlap(&operation->input, &operation->output) &&
        call->input->base != MPI_IN_PLACE)
        copy_input(&operation->input, on->size);
    return code;
}

int close_operation(struct operation *operation, bool deliver) {
    int code = operation->fold ? close_fold(operation, deliver) : MPI_SUCCESS;
    close_buffer(&operation->input, false);
    int delivered = close_buffer(&operation->output, deliver);
    return code ?: delivered ?: deliver ? operation->late_error : MPI_SUCCESS;
}
