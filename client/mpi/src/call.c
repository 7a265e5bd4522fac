#include "call.h"

#include "backlog.h"
#include "fault.h"
#include "progress.h"
#include "request.h"
#include "submit.h"

/* A short wait never moves MPI, yet a program may loop on collectives until a message has gone through. Moving it this
 * seldom adds a few nanoseconds to the average call. */
static const unsigned CALLS_PER_PROGRESS = 1024, CALLS_PER_PROGRESS_WITH_WORK = 128;

static int run(struct communicator *on, const struct call *call, MPI_Comm comm, enum reason *reason) {
    struct operation operation;
    int code = open_operation(&operation, on, call, OUTPUT, has_lists(call) ? communicator_lists(on) : NULL, reason);
    if (code == MPI_SUCCESS) {
        *reason = NO_REASON;
        drain_backlog(on);
        begin_wait(comm);
        muster_status status = submit(&operation, NULL);
        if (status != MUSTER_OK) code = explain_on(on, status, muster_last_error());
    }
    return close_operation(&operation, code == MPI_SUCCESS) ?: code;
}

/* A call that is invalid on this rank may be valid on the others, so it must still take its place in the order. If it
 * is invalid on all of them, they go on. */
static void count_refusal(struct communicator *on) {
    drain_backlog(on);
    if (on->group) muster_count_refusal(on->group);
}

int offer(const char *function, const struct call *call, MPI_Comm comm, MPI_Request *request) {
    struct communicator *on = find_communicator(comm);
    enum reason reason = on ? on->reason : why_unknown(comm);
    int code = PASS_ON;
    if (!reason && !(code = check_not_revoked(on))) {
        code = request ? post_request(on, call, request, &reason) : run(on, call, comm, &reason);
        if (reason == INVALID_ARGUMENT) count_refusal(on);
        if (!reason && reporting) count_handled();
        if (++on->calls % (mpi_has_work() ? CALLS_PER_PROGRESS_WITH_WORK : CALLS_PER_PROGRESS) == 0) keep_mpi_moving();
    }
    tend_orphans();

    if (code == MPI_SUCCESS) return code;
    if (code == PASS_ON) {
        count_passed(function, reason);
        if (request) add_work();
        return PASS_ON;
    }
    if (request) *request = MPI_REQUEST_NULL;
    return raise_error(comm, code);
}
