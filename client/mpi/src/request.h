/* Muster's requests, each behind one of MPI's generalised requests.
 *
 * The handle is MPI's own, so MPI deals with arrays, statuses and Fortran's integers. What is left
 * is to complete the handle once Muster's request has finished, before MPI is asked about it. */
#pragma once

#include "operation.h"

/* Returns as open_operation does, but clears the reason if Muster has taken the call. Calls no error handler. */
int post_request(struct communicator *on, const struct call *call, MPI_Request *handle, enum reason *reason);

/* Makes one of MPI's requests that stays incomplete until it is given to PMPI_Grequest_complete. */
int start_handle(MPI_Request *handle);

/* Completes and frees such a request, and sets the handle to MPI_REQUEST_NULL. */
void end_handle(MPI_Request *handle);

struct settled {
    bool pending; /* Some of ours have not finished. */
    int failed;   /* The index of one of ours that has failed, or -1. */
};

/* Completes those of `handles` that are ours and have finished. With `wait`, that is all of ours,
 * unless one fails. */
struct settled settle_requests(int count, const MPI_Request handles[], bool wait);

/* The error of a failed request, and the communicator whose handler is to hear of it, if it still exists. With
 * `consume`, frees the request and sets its handle to MPI_REQUEST_NULL. */
int request_error(MPI_Request *handle, bool consume, MPI_Comm *comm);

/* If the request is ours, takes it from the program: it becomes an orphan, which is delivered by a
 * later call once it has finished. */
bool orphan_request(MPI_Request *handle);

extern _Atomic(struct request *) orphans;
void settle_orphans(bool wait);

static inline void tend_orphans(void) {
    if (atomic_load_explicit(&orphans, memory_order_relaxed)) settle_orphans(false);
}
