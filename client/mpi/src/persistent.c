#include "persistent.h"

#include <string.h>

#include "held.h"
#include "interpose.h"
#include "memory.h"
#include "progress.h"
#include "request.h"

struct persistent {
    struct entry entry;
    MPI_Request handle, run;
    struct communicator *on;
    struct call call;
    struct side sides[2];
    MPI_Request *place; /* Where the run's handle stands in for it. */
    struct persistent *next_swapped;
};

atomic_int persistent_count;
static struct table table = {.lock = PTHREAD_MUTEX_INITIALIZER};

static struct persistent *find(MPI_Request handle) {
    return persistent_count == 0 || handle == MPI_REQUEST_NULL ? NULL : table_find(&table, (uintptr_t)handle);
}

static const void *copy_list(const void *list, size_t bytes) { return list ? memcpy(allocate(bytes), list, bytes) : NULL; }

/* Whether this rank reads the side's counts and types. Those that it does not may be garbage. */
static bool is_significant(const struct call *call, const struct side *side, int rank) {
    bool gathers = call->kind == GATHER || call->kind == GATHERV;
    bool scatters = call->kind == SCATTER || call->kind == SCATTERV;
    if (rank != call->root && ((gathers && side == call->output) || (scatters && side == call->input))) return false;
    return side->base != MPI_IN_PLACE || call->kind >= REDUCE;
}

static void for_each_type(const struct side *side, int size, void (*act)(MPI_Datatype)) {
    for (int index = 0; index < (side->types ? size : 1); index++) {
        MPI_Datatype type = side->types ? side->types[index] : side->type;
        if (type && type != MPI_DATATYPE_NULL && !find_predefined(type)) act(type);
    }
}

/* Bindings pass lists that last only as long as the call, and the program may free the types. */
static const struct side *keep_side(struct side *kept, const struct call *call, const struct side *side,
                                    const struct communicator *on) {
    if (!side) return NULL;
    *kept = (struct side){.base = side->base, .is_listed = side->is_listed};
    if (!is_significant(call, side, on->rank)) return kept;
    size_t bytes = on->size * (side->is_wide ? sizeof(MPI_Count) : sizeof(int));
    *kept = *side;
    kept->counts = copy_list(side->counts, bytes);
    kept->displacements = copy_list(side->displacements, bytes);
    kept->types = copy_list(side->types, on->size * sizeof(MPI_Datatype));
    for_each_type(kept, on->size, hold_type);
    return kept;
}

static void drop_side(const struct side *side, int size) {
    for_each_type(side, size, release_type);
    free((void *)side->counts);
    free((void *)side->displacements);
    free((void *)side->types);
}

static bool has_own_op(const struct call *call) { return call->kind >= REDUCE && !find_reduction(call->op); }

/* Why every run would go to MPI, if it would. */
static enum reason dry_run(struct communicator *on, const struct call *call) {
    struct operation operation;
    enum reason reason;
    int code = open_operation(&operation, on, call, POSTED_OUTPUT, communicator_lists(on), &reason);
    close_operation(&operation, false);
    return code == MPI_SUCCESS ? NO_REASON : reason;
}

int offer_persistent(const char *function, const struct call *call, MPI_Comm comm, MPI_Request *handle) {
    struct communicator *owner = find_communicator(comm), *on = NULL;
    enum reason reason = !owner ? why_unknown(comm) : owner->reason ?: dry_run(owner, call);
    if (!reason) reason = (on = open_private_copy(owner, comm))->reason;
    int code = reason ? PASS_ON : start_handle(handle);
    if (code != MPI_SUCCESS) {
        if (on) close_communicator(on);
        if (reason) count_passed(function, reason), add_work();
        return code;
    }
    struct persistent *persistent = allocate(sizeof *persistent);
    *persistent = (struct persistent){.handle = *handle, .run = MPI_REQUEST_NULL, .on = on, .call = *call};
    persistent->call.input = keep_side(&persistent->sides[0], call, call->input, on);
    persistent->call.output = keep_side(&persistent->sides[1], call, call->output, on);
    if (has_own_op(call)) hold_op(call->op);
    table_add(&table, (uintptr_t)*handle, &persistent->entry);
    persistent_count++;
    return MPI_SUCCESS;
}

bool free_persistent(MPI_Request *handle) {
    struct persistent *persistent = handle ? find(*handle) : NULL;
    if (!persistent) return false;
    table_remove(&table, (uintptr_t)*handle);
    persistent_count--;
    end_handle(handle);
    if (persistent->run != MPI_REQUEST_NULL) {
        if (!orphan_request(&persistent->run)) REAL(MPI_Request_free)(&persistent->run);
        remove_work(1);
    }
    for (int index = 0; index < 2; index++) drop_side(&persistent->sides[index], persistent->on->size);
    if (has_own_op(&persistent->call)) release_op(persistent->call.op);
    close_communicator(persistent->on);
    free(persistent);
    return true;
}

struct persistent *swap_in_all(int count, MPI_Request handles[]) {
    struct persistent *swapped = NULL;
    for (int index = 0; handles && index < count; index++) {
        struct persistent *persistent = find(handles[index]);
        if (!persistent) continue;
        *(persistent->place = &handles[index]) = persistent->run;
        persistent->next_swapped = swapped;
        swapped = persistent;
    }
    return swapped;
}

void swap_out_all(struct persistent *swapped) {
    for (; swapped; swapped = swapped->next_swapped) {
        swapped->run = *swapped->place;
        *swapped->place = swapped->handle;
    }
}

MPI_Request current_run(MPI_Request handle) {
    struct persistent *persistent = find(handle);
    return persistent ? persistent->run : handle;
}

static int start(struct persistent *persistent) {
    enum reason reason;
    int code = persistent->run == MPI_REQUEST_NULL ? check_not_revoked(persistent->on) : MPI_ERR_REQUEST;
    code = code ?: post_request(persistent->on, &persistent->call, &persistent->run, &reason);
    if (code != MPI_SUCCESS) return raise_error(comm_of(persistent->on), code == PASS_ON ? MPI_ERR_ARG : code);
    if (reporting) count_handled();
    return MPI_SUCCESS;
}

INTERPOSE(MPI_Start, (MPI_Request *handle), (handle)) {
    struct persistent *persistent = handle ? find(*handle) : NULL;
    return persistent ? start(persistent) : REAL(MPI_Start)(handle);
}

INTERPOSE(MPI_Startall, (int count, MPI_Request handles[]), (count, handles)) {
    if (persistent_count == 0 || count < 0 || !handles) return REAL(MPI_Startall)(count, handles);
    int code = MPI_SUCCESS;
    for (int index = 0; index < count && code == MPI_SUCCESS; index++) code = PMPI_Start(&handles[index]);
    return code;
}
