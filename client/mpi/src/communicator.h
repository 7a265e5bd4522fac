/* The record of each communicator, and the group behind it.
 *
 * Only a constructor makes a record, and the record is gone before MPI frees the communicator, so it never meets a
 * handle that MPI has reused. A group is known by its members and a key, which each member works out alone. MPI
 * forbids two threads to call collectives on one communicator at once, so a record needs no lock. */
#pragma once

#include <muster.h>
#include <stdatomic.h>

#include "fault.h"
#include "handle.h"
#include "report.h"

struct deferred;

struct communicator {
    struct entry entry;
    _Atomic(MPI_Comm) handle; /* MPI_COMM_NULL once it is freed, and in a persistent request's record. */
    muster_group *group;      /* NULL if it has one rank, or a `reason`. */
    int rank, size;
    enum reason reason; /* Why its collectives go to MPI, if they do. */
    bool spans_nodes;
    unsigned calls;       /* How many collectives it has had. */
    muster_request *vote; /* Until the members' answer is in: whether all of them have the group. */
    uint8_t has_room;
    uint64_t key;
    uint64_t children, shrinks;            /* How many communicators have been made from it. */
    uint64_t *lists;                       /* Room for the counts and displacements of a blocking call. */
    _Atomic(struct deferred *) backlog;    /* The first of its calls that wait to be posted. */
    struct deferred *last_deferred;
    struct communicator *owner; /* In a persistent request's record, that of its communicator. */
    atomic_int references;      /* The program's, and one for each request. */
    atomic_bool has_failed;     /* The program has heard so, and need not again when it frees the group. */
    atomic_bool is_aborted;
    struct communicator *next; /* Among the spares. */
};

/* NULL whenever all collectives go to MPI. */
extern muster_group *joined_world;

/* `world` is NULL if the job could not join. */
void communicators_start(muster_group *world);
/* Leaves the job. */
void communicators_stop(void);

/* Records are reused but never freed, so any thread may read the handle of one that it finds here. */
enum { RECENT_BITS = 10 };
extern _Atomic(struct communicator *) recent_communicators[1 << RECENT_BITS];

struct communicator *look_up_communicator(MPI_Comm comm);

/* NULL if it has no record. */
static inline struct communicator *find_communicator(MPI_Comm comm) {
    struct communicator *found =
        atomic_load_explicit(&recent_communicators[HANDLE_SLOT(comm, RECENT_BITS)], memory_order_acquire);
    bool is_it = found && atomic_load_explicit(&found->handle, memory_order_acquire) == comm && comm != MPI_COMM_NULL;
    return is_it ? found : look_up_communicator(comm);
}

/* Why a communicator has no record. */
enum reason why_unknown(MPI_Comm comm);

/* Whose error handler hears of a failure; MPI_COMM_NULL if the program has freed it. */
static inline MPI_Comm comm_of(const struct communicator *record) {
    return atomic_load_explicit(&(record->owner ? record->owner : record)->handle, memory_order_relaxed);
}

int fail_revoked(struct communicator *on);

/* Returns an MPI error code. A revoked communicator's group is aborted, which ends its operations. */
static inline int check_not_revoked(struct communicator *on) {
    return is_revoked(comm_of(on)) ? fail_revoked(on) : MPI_SUCCESS;
}

/* Prints the message of an operation's failure, and returns its MPI error class. */
int explain_on(struct communicator *on, muster_status status, const char *message);

/* Room for four lists with an entry for each rank. */
uint64_t *communicator_lists(struct communicator *record);

void retain_communicator(struct communicator *record);
void release_communicator(struct communicator *record);

/* How a new communicator is related to the one that it was made from. */
enum descent {
    CHILD,       /* All of the parent's ranks made the call. */
    POSTED_COPY, /* The same, but the new one cannot be used yet. It has the parent's members. */
    SURVIVORS,   /* All of the parent's living ranks made the call. */
    UNRELATED,   /* Its ranks agree on a key by a broadcast. */
};

/* Records a communicator, which may be MPI_COMM_NULL, after its constructor has succeeded. A collective. */
void adopt_communicator(MPI_Comm comm, MPI_Comm parent, enum descent descent);

/* Runs MPI's `destructor`, and frees the record with the communicator. */
int free_communicator(MPI_Comm *comm, int (*destructor)(MPI_Comm *));

/* A record with the owner's members and a group of its own, for a persistent request. A collective. */
struct communicator *open_private_copy(struct communicator *owner, MPI_Comm comm);

/* Frees the group, tells the error handler of any failure that is news, and releases the record. */
void close_communicator(struct communicator *record);
