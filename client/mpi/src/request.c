#include "request.h"

#include <malloc.h>

#include "backlog.h"
#include "interpose.h"
#include "memory.h"
#include "progress.h"
#include "submit.h"

/* Calls past this many go to the backlog. With the 1024 that Muster lets a rank leave behind, it is within the least
 * limit that a daemon may set. */
enum { MOST_POSTED = 896 };
static atomic_int posted;

/* It is tracked until it has succeeded, its failure has been reported, or it is an orphan. */
struct request {
    struct entry entry;
    MPI_Request handle;
    enum { POSTED, DEFERRED, FINISHED } state;
    int code;
    muster_request *pending;
    struct deferred deferred;
    struct operation operation;
    struct request *next; /* Among the orphans. */
    uint64_t lists[];
};

/* MPI lets one thread at a time complete a request, so each needs no lock of its own. */
static struct table requests = {.lock = PTHREAD_MUTEX_INITIALIZER};
/* While this is zero, a program's point-to-point requests cost no look-up. */
static atomic_int tracked;

_Atomic(struct request *) orphans;

static struct request *find(MPI_Request handle) {
    return handle == MPI_REQUEST_NULL ? NULL : table_find(&requests, (uintptr_t)handle);
}

static void untrack(struct request *request) {
    table_remove(&requests, (uintptr_t)request->handle);
    tracked--;
}

static void release(struct request *request) {
    release_communicator(request->operation.on);
    free(request);
}

static int on_query(void *state, MPI_Status *status) {
    (void)state;
    status->MPI_SOURCE = MPI_ANY_SOURCE;
    status->MPI_TAG = MPI_ANY_TAG;
    status->MPI_ERROR = MPI_SUCCESS;
    PMPI_Status_set_cancelled(status, 0);
    return PMPI_Status_set_elements(status, MPI_BYTE, 0);
}

static int on_free(void *state) {
    (void)state;
    return MPI_SUCCESS;
}

/* A collective cannot be cancelled. */
static int on_cancel(void *state, int complete) {
    (void)state, (void)complete;
    return MPI_SUCCESS;
}

int start_handle(MPI_Request *handle) {
    int code = PMPI_Grequest_start(on_query, on_free, on_cancel, NULL, handle);
#if OMPI_MAJOR_VERSION >= 5
    /* Open MPI's Fortran bindings take the request of an uneven collective for one of their own, which is larger, and
     * write past the end of this. It comes from malloc, and nothing else points to it yet. */
    enum { SPARE_BYTES = 256 };
    if (code == MPI_SUCCESS) *handle = realloc(*handle, malloc_usable_size(*handle) + SPARE_BYTES) ?: *handle;
#endif
    return code;
}

void end_handle(MPI_Request *handle) {
    PMPI_Grequest_complete(*handle);
    REAL(MPI_Wait)(handle, MPI_STATUS_IGNORE);
}

static muster_status post(struct request *request) {
    struct operation *operation = &request->operation;
    struct communicator *on = operation->on;
    if (!on->group || (!has_backlog(on) && posted < MOST_POSTED)) {
        request->pending = NULL;
        begin_wait(comm_of(on));
        muster_status status = submit(operation, &request->pending);
        if (status == MUSTER_OK) request->state = POSTED, posted++;
        if (status != MUSTER_ERR_LIMIT) return status;
    }
    request->state = DEFERRED;
    defer(&request->deferred, operation);
    return MUSTER_OK;
}

int post_request(struct communicator *on, const struct call *call, MPI_Request *handle, enum reason *reason) {
    struct request *request = allocate(sizeof *request + (has_lists(call) ? 4 * sizeof(uint64_t) * on->size : 0));
    struct operation *operation = &request->operation;
    int code = open_operation(operation, on, call, POSTED_OUTPUT, request->lists, reason);
    if (code == MPI_SUCCESS && (code = start_handle(&request->handle)) == MPI_SUCCESS) {
        *reason = NO_REASON;
        muster_status status = post(request);
        if (status == MUSTER_OK) {
            retain_communicator(on);
            table_add(&requests, (uintptr_t)request->handle, &request->entry);
            tracked++;
            *handle = request->handle;
            return MPI_SUCCESS;
        }
        code = explain_on(on, status, muster_last_error());
        end_handle(&request->handle);
    }
    close_operation(operation, false);
    free(request);
    return code;
}

static void finish(struct request *request, muster_status status, const char *message) {
    int failure = status == MUSTER_OK ? MPI_SUCCESS : explain_on(request->operation.on, status, message);
    request->code = close_operation(&request->operation, status == MUSTER_OK) ?: failure;
    request->state = FINISHED;
}

static void advance_posted(struct request *request, bool wait) {
    int finished;
    muster_status status = MUSTER_OK;
    if (wait) {
        begin_wait(comm_of(request->operation.on));
        status = muster_wait(&request->pending, NULL);
    }
    /* Only a revocation interrupts a wait. */
    if (status == MUSTER_ERR_INTERRUPTED || !wait) check_not_revoked(request->operation.on);
    if (status == MUSTER_ERR_INTERRUPTED) {
        begin_wait(MPI_COMM_NULL);
        status = muster_wait(&request->pending, NULL);
    }
    if (!wait) status = muster_test(&request->pending, &finished, NULL);
    if (request->pending && status == MUSTER_OK) return;
    muster_request_free(request->pending);
    posted--;
    finish(request, status, muster_last_error());
}

static void advance_deferred(struct request *request, bool wait) {
    struct deferred *deferred = &request->deferred;
    if (wait) begin_pausing();
    while (!deferred->is_done) {
        check_not_revoked(request->operation.on);
        if (!wait) return;
        pause_wait();
    }
    finish(request, deferred->status, deferred->message ?: "out of memory");
    free(deferred->message);
}

/* Returns whether the operation has finished, in which case its output has been delivered. */
static bool advance(struct request *request, bool wait) {
    if (request->state == POSTED) advance_posted(request, wait);
    if (request->state == DEFERRED) advance_deferred(request, wait);
    return request->state == FINISHED;
}

/* From here on the handle is like any of MPI's, and so counts as work until MPI frees it. */
static void complete(struct request *request) {
    untrack(request);
    add_work();
    PMPI_Grequest_complete(request->handle);
    release(request);
}

struct settled settle_requests(int count, const MPI_Request handles[], bool wait) {
    struct settled settled = {.pending = false, .failed = -1};
    tend_orphans();
    for (int index = 0; handles && index < count && tracked > 0 && settled.failed < 0; index++) {
        struct request *request = find(handles[index]);
        if (!request) continue;
        if (!advance(request, wait)) {
            settled.pending = true;
        } else if (request->code != MPI_SUCCESS) {
            settled.failed = index;
        } else {
            complete(request);
        }
    }
    return settled;
}

static void give_up_handle(struct request *request, MPI_Request *handle) {
    untrack(request);
    add_work();
    end_handle(handle);
}

int request_error(MPI_Request *handle, bool consume, MPI_Comm *comm) {
    struct request *request = find(*handle);
    int code = request->code;
    *comm = comm_of(request->operation.on);
    if (consume) {
        give_up_handle(request, handle);
        release(request);
    }
    return code;
}

static void push_orphan(struct request *request) {
    request->next = orphans;
    while (!atomic_compare_exchange_weak(&orphans, &request->next, request)) {}
}

bool orphan_request(MPI_Request *handle) {
    struct request *request = handle && tracked > 0 ? find(*handle) : NULL;
    if (!request) return false;
    give_up_handle(request, handle);
    push_orphan(request);
    return true;
}

void settle_orphans(bool wait) {
    for (struct request *request = atomic_exchange(&orphans, NULL), *next; request; request = next) {
        next = request->next;
        if (!advance(request, wait)) {
            push_orphan(request);
            continue;
        }
        if (request->code != MPI_SUCCESS) raise_error(comm_of(request->operation.on), request->code);
        release(request);
    }
}
