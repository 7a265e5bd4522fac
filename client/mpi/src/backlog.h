/* Non-blocking calls for which Muster has no room yet.
 *
 * Such a call may not wait for room, and must proceed whatever the program does next. So a thread runs each
 * communicator's backlog, in order, with blocking calls, which need one slot and little shared memory. */
#pragma once

#include "operation.h"

struct deferred {
    const struct operation *operation;
    struct deferred *next;
    atomic_bool is_done; /* Then the rest may be read. */
    muster_status status;
    char *message; /* Of a failure; the owner frees it. */
};

static inline bool has_backlog(const struct communicator *on) {
    return atomic_load_explicit(&on->backlog, memory_order_acquire);
}

void defer(struct deferred *deferred, const struct operation *operation);

void await_backlog(struct communicator *on);

/* A later call must not overtake the backlog. */
static inline void drain_backlog(struct communicator *on) {
    if (has_backlog(on)) await_backlog(on);
}
