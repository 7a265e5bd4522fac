/* Persistent collectives.
 *
 * Ranks may start them in different orders, so each has a group of its own. Each start posts an ordinary request, its
 * run. The program holds a handle that never completes, which the functions that complete requests swap for that of
 * the run. Between runs that is MPI_REQUEST_NULL, which MPI treats as it does an inactive request. */
#pragma once

#include "operation.h"

/* As offer, for a call that is to be started later. A collective. */
int offer_persistent(const char *function, const struct call *call, MPI_Comm comm, MPI_Request *handle);

struct persistent;

/* While this is zero, a program's other requests cost no look-up. */
extern atomic_int persistent_count;

struct persistent *swap_in_all(int count, MPI_Request handles[]);
void swap_out_all(struct persistent *swapped);

/* Returns the list that swap_out takes. */
static inline struct persistent *swap_in(int count, MPI_Request handles[]) {
    return atomic_load_explicit(&persistent_count, memory_order_relaxed) ? swap_in_all(count, handles) : NULL;
}

static inline void swap_out(struct persistent *swapped) {
    if (swapped) swap_out_all(swapped);
}

/* The handle of the run if this is a persistent collective's, and otherwise the same. */
MPI_Request current_run(MPI_Request handle);

/* Returns whether the request was a persistent collective. */
bool free_persistent(MPI_Request *handle);
