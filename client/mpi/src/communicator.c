#include "communicator.h"

#include <pthread.h>

#include "backlog.h"
#include "interpose.h"
#include "memory.h"
#include "network.h"
#include "progress.h"

/* A rank with more groups than this leaves new communicators to MPI. Each may need one of the rank's slots for
 * operations, and a program that never frees them must leave the daemon room for other jobs. */
enum { MOST_GROUPS = 4096 };

/* Derived keys descend from these. Any that differ will do. */
enum { WORLD_KEY = 1, SELF_KEY = 2, AGREED_KEY = 3 };

_Atomic(struct communicator *) recent_communicators[1 << RECENT_BITS];

muster_group *joined_world;
static enum reason absence = NOT_STARTED; /* Why that is NULL, if it is. */
static int *nodes; /* Of the world's ranks. */
static atomic_int groups;

static struct table records = {.lock = PTHREAD_MUTEX_INITIALIZER};
static struct communicator *spares;
static pthread_mutex_t spares_lock = PTHREAD_MUTEX_INITIALIZER;

/* A record whose communicator this thread is freeing, for the collectives of its attributes' callbacks. */
static _Thread_local struct dying {
    MPI_Comm comm;
    struct communicator *record;
} dying;

/* SplitMix64's finaliser over both numbers. */
static uint64_t derive_key(uint64_t parent, uint64_t number) {
    uint64_t mixed = parent * 0xd1342543de82ef95u + number * 0x9e3779b97f4a7c15u;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9u;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111ebu;
    return mixed ^ mixed >> 31;
}

/* `like` has the members that the record is for. */
static struct communicator *new_record(MPI_Comm like, uint64_t key) {
    pthread_mutex_lock(&spares_lock);
    struct communicator *record = spares;
    if (record) spares = record->next;
    pthread_mutex_unlock(&spares_lock);
    if (!record) record = allocate(sizeof *record);
    record->handle = MPI_COMM_NULL;
    record->group = NULL;
    PMPI_Comm_rank(like, &record->rank);
    PMPI_Comm_size(like, &record->size);
    record->reason = NO_REASON;
    record->spans_nodes = false;
    record->calls = 0;
    record->vote = NULL;
    record->key = key;
    record->children = record->shrinks = 0;
    record->lists = NULL;
    record->backlog = NULL;
    record->owner = NULL;
    record->references = 1;
    record->has_failed = record->is_aborted = false;
    return record;
}

void retain_communicator(struct communicator *record) { record->references++; }

void release_communicator(struct communicator *record) {
    if (--record->references > 0) return;
    if (record->owner) release_communicator(record->owner);
    free(record->lists);
    pthread_mutex_lock(&spares_lock);
    record->next = spares;
    spares = record;
    pthread_mutex_unlock(&spares_lock);
}

uint64_t *communicator_lists(struct communicator *record) {
    if (!record->lists) record->lists = allocate(4 * sizeof(uint64_t) * record->size);
    return record->lists;
}

static void publish(struct communicator *record, MPI_Comm comm) {
    record->handle = comm;
    table_add(&records, (uintptr_t)comm, &record->entry);
}

static struct communicator *withdraw(MPI_Comm comm) {
    struct communicator *record = table_remove(&records, (uintptr_t)comm);
    if (record) record->handle = MPI_COMM_NULL;
    return record;
}

static struct communicator *recorded(MPI_Comm comm) {
    return joined_world ? table_find(&records, (uintptr_t)comm) : NULL;
}

static muster_status free_group(struct communicator *record) {
    if (!record->group) return MUSTER_OK;
    muster_status status = muster_group_free(record->group);
    record->group = NULL;
    groups--;
    return status;
}

/* Every member has cast its vote by now, or is about to, so this waits for no program. */
static void count_votes(struct communicator *record, MPI_Comm watched) {
    if (!record->vote) return;
    begin_wait(watched);
    bool is_admitted = muster_wait(&record->vote, NULL) == MUSTER_OK && record->has_room;
    muster_request_free(record->vote);
    record->vote = NULL;
    if (is_admitted) return;
    free_group(record);
    record->reason = NO_GROUP;
}

/* Each member's rank in the world, or MPI_UNDEFINED. The caller frees the list. */
static int *world_ranks(MPI_Comm comm, int size) {
    MPI_Group members, all;
    PMPI_Comm_group(comm, &members);
    PMPI_Comm_group(MPI_COMM_WORLD, &all);
    int *ranks = allocate(2 * sizeof *ranks * size), *own = ranks + size;
    for (int rank = 0; rank < size; rank++) own[rank] = rank;
    PMPI_Group_translate_ranks(members, size, own, all, ranks);
    PMPI_Group_free(&members);
    PMPI_Group_free(&all);
    return ranks;
}

/* Sets what follows from the members alone, and so is the same on all of them. */
static void place_members(struct communicator *record, const int *ranks) {
    for (int rank = 0; rank < record->size; rank++) {
        if (ranks[rank] == MPI_UNDEFINED) {
            record->reason = OTHER_WORLD;
            return;
        }
        record->spans_nodes |= nodes[ranks[rank]] != nodes[ranks[0]];
    }
    if (record->spans_nodes && mpi_is_faster.small && mpi_is_faster.large) record->reason = FASTER_NETWORK;
}

/* A daemon may refuse a group, and its members must all know that before one of them gives it a collective. So its
 * first operation is a vote, which fails on all ranks if it fails on one. */
static void form_group(struct communicator *record, const int *ranks) {
    if (record->reason || record->size == 1) return;
    if (muster_subgroup_with_key(joined_world, ranks, record->size, record->key, &record->group) == MUSTER_OK) {
        uint8_t *room = &record->has_room;
        *room = ++groups <= MOST_GROUPS || strict;
        if (*room && muster_iallreduce(record->group, room, room, 1, MUSTER_U8, MUSTER_MIN, &record->vote) == MUSTER_OK)
            return;
        muster_abort(record->group);
        free_group(record);
    }
    record->reason = NO_GROUP;
}

static uint64_t agree_on_key(MPI_Comm comm) {
    static _Atomic uint64_t proposed;
    uint64_t key = derive_key(derive_key(AGREED_KEY, muster_rank(joined_world)), proposed++);
    REAL(MPI_Bcast)(&key, 1, MPI_UINT64_T, 0, comm);
    return key;
}

static bool is_inter(MPI_Comm comm) {
    int answer = 0;
    PMPI_Comm_test_inter(comm, &answer);
    return answer;
}

/* A record with the members of `like`, and its group, whose vote is yet to be counted. Unless it `has_key`, they agree
 * on one. */
static struct communicator *open_record(MPI_Comm like, bool has_key, uint64_t key) {
    struct communicator *record = new_record(like, key);
    int *ranks = world_ranks(like, record->size);
    place_members(record, ranks);
    if (!has_key && record->reason != OTHER_WORLD) record->key = agree_on_key(like);
    form_group(record, ranks);
    free(ranks);
    return record;
}

void adopt_communicator(MPI_Comm comm, MPI_Comm parent, enum descent descent) {
    if (!joined_world) return;
    struct communicator *origin = descent == UNRELATED ? NULL : recorded(parent);
    bool has_key = origin && origin->reason != OTHER_WORLD;
    /* After a death, a constructor may have failed on only some of the survivors. */
    uint64_t key = has_key ? derive_key(origin->key, descent == SURVIVORS ? ~origin->shrinks++ : origin->children++) : 0;
    if (comm == MPI_COMM_NULL || (!has_key && (descent == POSTED_COPY || is_inter(comm)))) return;

    struct communicator *record = open_record(descent == POSTED_COPY ? parent : comm, has_key, key);
    if (descent != POSTED_COPY) count_votes(record, descent == CHILD ? parent : comm);
    publish(record, comm);
}

struct communicator *open_private_copy(struct communicator *owner, MPI_Comm comm) {
    struct communicator *record = open_record(comm, true, derive_key(owner->key, owner->children++));
    retain_communicator(record->owner = owner);
    count_votes(record, comm);
    return record;
}

struct communicator *look_up_communicator(MPI_Comm comm) {
    struct communicator *record = recorded(comm);
    if (!record) return dying.record && dying.comm == comm ? dying.record : NULL;
    count_votes(record, comm);
    return recent_communicators[HANDLE_SLOT(comm, RECENT_BITS)] = record;
}

enum reason why_unknown(MPI_Comm comm) {
    if (!joined_world) return absence;
    if (comm == MPI_COMM_NULL || !comm) return INVALID_ARGUMENT;
    /* The question would call an error handler if the handle is invalid, so it is asked only if somebody listens. */
    return (reporting || strict) && is_inter(comm) ? INTER_COMMUNICATOR : UNKNOWN_COMMUNICATOR;
}

int explain_on(struct communicator *on, muster_status status, const char *message) {
    /* These two refuse a call, and leave the group well. */
    if (status != MUSTER_ERR_INVALID_ARGUMENT && status != MUSTER_ERR_LIMIT) on->has_failed = true;
    return explain(comm_of(on), status, message);
}

int fail_revoked(struct communicator *on) {
    if (on->group && !on->is_aborted) muster_abort(on->group);
    on->is_aborted = true;
    return explain_on(on, MUSTER_ERR_ABORTED, "the communicator was revoked");
}

static void report_new_failure(const struct communicator *record, MPI_Comm comm, muster_status status) {
    if (status != MUSTER_OK && !record->has_failed && !is_revoked(comm))
        raise_error(comm, explain(comm, status, muster_last_error()));
}

static void close_group(struct communicator *record, MPI_Comm comm) {
    count_votes(record, MPI_COMM_NULL);
    drain_backlog(record);
    begin_wait(MPI_COMM_NULL);
    report_new_failure(record, comm, free_group(record));
}

void close_communicator(struct communicator *record) {
    close_group(record, comm_of(record));
    release_communicator(record);
}

int free_communicator(MPI_Comm *comm, int (*destructor)(MPI_Comm *)) {
    bool is_freeable = joined_world && comm && *comm != MPI_COMM_WORLD && *comm != MPI_COMM_SELF;
    struct communicator *record = is_freeable ? withdraw(*comm) : NULL;
    if (!record) return destructor(comm);
    /* MPICH puts the callbacks off on ranks that still have requests on the communicator. Their collectives match
     * only if they go to MPI on all ranks, which a strict job forbids. */
    struct dying outer = dying;
    dying = (struct dying){*comm, strict ? record : NULL};
    if (strict)
        count_votes(record, *comm);
    else
        close_group(record, *comm);
    int code = destructor(comm);
    MPI_Comm handle = dying.comm;
    dying = outer;
    if (code == MPI_SUCCESS) {
        close_communicator(record);
    } else {
        if (!strict && record->size > 1 && !record->reason) record->reason = UNKNOWN_COMMUNICATOR;
        publish(record, handle);
    }
    return code;
}

void communicators_start(muster_group *joined) {
    absence = NOT_JOINED;
    if (!joined) return;
    struct communicator *all = new_record(MPI_COMM_WORLD, WORLD_KEY);
    nodes = allocate(all->size * sizeof *nodes);
    muster_group_nodes(joined, nodes);
    int *ranks = allocate(all->size * sizeof *ranks);
    muster_group_world_ranks(joined, ranks);
    place_members(all, ranks);
    free(ranks);
    if (all->size > 1) all->group = joined;
    publish(all, MPI_COMM_WORLD);
    publish(new_record(MPI_COMM_SELF, SELF_KEY), MPI_COMM_SELF);
    joined_world = joined;
}

void communicators_stop(void) {
    muster_group *joined = joined_world;
    struct communicator *all = withdraw(MPI_COMM_WORLD);
    joined_world = NULL;
    absence = NOT_STARTED;
    for (int slot = 0; slot < 1 << RECENT_BITS; slot++) recent_communicators[slot] = NULL;
    begin_wait(MPI_COMM_NULL);
    report_new_failure(all, MPI_COMM_WORLD, muster_finalize(joined));
    free(nodes);
}
