/* Muster: collective operations through the node's daemon. The manual is docs/tasks/c.md.
 *
 * A function that returns a muster_status returns MUSTER_OK or an error, which
 * muster_last_error() then describes. Every rank of a group makes the same collective calls in the
 * same order; blocking and non-blocking calls match each other. Threads may share a group, but not
 * a request. Counts and displacements are in elements.
 */
#ifndef MUSTER_H
#define MUSTER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

/* Later versions may add errors. */
typedef int muster_status;
enum {
    MUSTER_OK = 0,
    MUSTER_ERR_INVALID_ARGUMENT = 1, /* The call was wrong and moved no data. */
    MUSTER_ERR_RANK_FAILED = 2,      /* A rank that the operation needs has died or left. */
    MUSTER_ERR_MISMATCH = 3,         /* Ranks disagree about an operation. */
    MUSTER_ERR_TIMEOUT = 4,          /* The deadline passed. */
    MUSTER_ERR_DAEMON_LOST = 5,      /* This node's daemon has gone. */
    MUSTER_ERR_ABORTED = 6,          /* A rank aborted the group, or gave up a blocking call. */
    MUSTER_ERR_NO_DAEMON = 7,        /* No daemon answers at the socket. */
    MUSTER_ERR_UNREACHABLE = 8,      /* The rendezvous daemon cannot be reached. */
    MUSTER_ERR_REFUSED = 9,          /* The other side has another key, protocol version or owner. */
    MUSTER_ERR_LIMIT = 10,           /* A stated limit would be passed. */
    MUSTER_ERR_SYSTEM = 11,          /* A system call failed. */
    MUSTER_ERR_INTERRUPTED = 100,    /* The idle callback stopped a wait on a request, which goes on. */
    MUSTER_ERR_INTERNAL = 101        /* A bug in Muster. */
};

/* This thread's latest error, or "". The text lasts until the thread's next failing call. */
const char *muster_last_error(void);

/* The number of ranks that had failed or were missing in this thread's latest error. Up to
 * `capacity` of them, numbered in the group of the call, are written to `ranks`. */
size_t muster_last_error_ranks(int *ranks, size_t capacity);

/* The library's version, such as "0.1.0". */
const char *muster_version(void);

/* ---- Elements (docs/reference/arithmetic.md) ---- */

typedef int muster_dtype;
enum {
    MUSTER_I8 = 1,
    MUSTER_I16 = 2,
    MUSTER_I32 = 3,
    MUSTER_I64 = 4,
    MUSTER_U8 = 5,
    MUSTER_U16 = 6,
    MUSTER_U32 = 7,
    MUSTER_U64 = 8,
    MUSTER_BOOL = 9,
    MUSTER_F16 = 10,
    MUSTER_BF16 = 11,
    MUSTER_F32 = 12,
    MUSTER_F64 = 13,
    MUSTER_COMPLEX_F32 = 14,
    MUSTER_COMPLEX_F64 = 15
};

typedef int muster_reduction;
enum {
    MUSTER_SUM = 1,
    MUSTER_PROD = 2,
    MUSTER_MIN = 3,
    MUSTER_MAX = 4,
    MUSTER_AVG = 5,
    MUSTER_LAND = 6,
    MUSTER_LOR = 7,
    MUSTER_LXOR = 8,
    MUSTER_BAND = 9,
    MUSTER_BOR = 10,
    MUSTER_BXOR = 11,
    /* With these two an element is 16 bytes: a value of the dtype at 0, and an int64_t index at 8. */
    MUSTER_MINLOC = 12,
    MUSTER_MAXLOC = 13
};

/* ---- Joining and leaving ---- */

/* An ordered set of a job's ranks, as one of them sees it. */
typedef struct muster_group muster_group;

/* Who a rank is and how it reaches its job. */
typedef struct muster_options muster_options;

/* Called from a waiting thread about every millisecond at first, and every ten in a long wait. It
 * returns nonzero to wait on. Zero fails a join, aborts the group of a blocking call, and makes
 * a wait on a request return MUSTER_ERR_INTERRUPTED. It must not use the group that is waiting. */
typedef int (*muster_idle)(void *context);

/* Has this thread's next wait, or the one whose callback is running, call the callback within this
 * time, once. With 0 it yields the core instead of sleeping. */
void muster_idle_within(uint32_t microseconds);

/* For bindings: these two go round another library's call in which the rank may wait for members
 * of `group`. `muster status` then does not take that time for the rank's own work, and a trace
 * shows the call unless `name` is NULL. With a NULL group they do nothing. */
typedef struct muster_foreign_call {
    uint64_t opaque[2];
} muster_foreign_call;
muster_foreign_call muster_enter_foreign(const muster_group *group, const char *name);
void muster_leave_foreign(const muster_group *group, muster_foreign_call call);

/* Joins the job that the environment describes. Returns when every rank has joined. */
muster_status muster_init(muster_group **world);

/* As muster_init, with options. They are copied, and may be freed afterwards. */
muster_status muster_init_with(const muster_options *options, muster_group **world);

/* Leaves the job and frees `world`, reporting any failure of a call that had already returned.
 * Other groups and requests can then only be freed. exit() leaves the job too. A mismatch that no
 * operation has returned is printed when the process exits, and makes its status 1. */
muster_status muster_finalize(muster_group *world);

/* The options that muster_init would use. */
muster_status muster_options_from_env(muster_options **options);

/* Options for a rank that knows who it is. The other settings start from their variables. */
muster_status muster_options_new(const char *job, int rank, int size, muster_options **options);

/* NULL is allowed. */
void muster_options_free(muster_options *options);

/* This node's daemon (MUSTER_SOCKET). */
muster_status muster_options_set_socket(muster_options *options, const char *path);
/* HOST[:PORT] of one daemon, the same for all ranks; "" for a job on one node (MUSTER_RENDEZVOUS). */
muster_status muster_options_set_rendezvous(muster_options *options, const char *address);
/* Keeps apart jobs that share a uid and a name (MUSTER_TOKEN). */
muster_status muster_options_set_token(muster_options *options, const char *token);
/* The deadline of the join and of each operation; 0 for none (MUSTER_TIMEOUT). */
muster_status muster_options_set_timeout_ms(muster_options *options, uint64_t milliseconds);
/* Forced choices, such as "allreduce=ring" (MUSTER_ALGORITHM). */
muster_status muster_options_set_algorithm(muster_options *options, const char *choices);
/* Nonzero: combine in rank order wherever the ranks are (MUSTER_REPRODUCIBLE). */
muster_status muster_options_set_reproducible(muster_options *options, int reproducible);
/* Nonzero: wait until a muster_grow of the running job gives this process a rank (MUSTER_NEWCOMER). */
muster_status muster_options_set_newcomer(muster_options *options, int newcomer);
/* The address space for shared buffers (MUSTER_ARENA_SIZE). */
muster_status muster_options_set_arena_size(muster_options *options, uint64_t bytes);
/* The callback for the join and for all waits in the job's groups; NULL for none. */
muster_status muster_options_set_idle(muster_options *options, muster_idle idle, void *context);

/* Writes the path of the socket that a rank uses unless told otherwise. */
muster_status muster_default_socket(char *path, size_t capacity);

/* Asks the daemon at `socket` (NULL: the default) where other daemons reach it. Writes "" if it
 * has no network port. */
muster_status muster_daemon_address(const char *socket, char *address, size_t capacity);

/* ---- Groups ---- */

/* This rank's number in the group, and the number of ranks; -1 for NULL. */
int muster_rank(const muster_group *group);
int muster_size(const muster_group *group);

/* Write muster_size(group) numbers: each member's rank in the job, and each member's node. */
muster_status muster_group_world_ranks(const muster_group *group, int *ranks);
muster_status muster_group_nodes(const muster_group *group, int *nodes);

/* Forms a group of `ranks`, in that order. Each of them calls this, and none waits for another.
 * The nth group that each forms from one list is the same group. */
muster_status muster_subgroup(const muster_group *parent, const int *ranks, int count, muster_group **group);

/* As muster_subgroup, where `key` and not the order of the calls tells groups apart. A key that is
 * used again with one list gives a fresh group: the nth that each rank forms with it is the same. */
muster_status muster_subgroup_with_key(const muster_group *parent, const int *ranks, int count, uint64_t key,
                                       muster_group **group);

/* Forms a group of the same ranks, whose operations are independent of the parent's. */
muster_status muster_duplicate(const muster_group *parent, muster_group **group);

/* A collective that forms a group for each `color`, ordered by `key` and then by rank. A rank with
 * a negative color joins none, and gets NULL. */
muster_status muster_split(const muster_group *parent, int color, int64_t key, muster_group **group);

/* Forms a group of the ranks that are left, in their old order, and fails whatever is still to come
 * on `parent`. Each survivor calls it once, usually after MUSTER_ERR_RANK_FAILED. It needs a majority
 * of the group's nodes, or exactly half with the first among them. */
muster_status muster_shrink(const muster_group *parent, muster_group **group);

/* Gives every living member the AND of their flags, as 0 or 1, whoever dies meanwhile and even if the
 * group has failed. It needs the same majority of nodes as muster_shrink. */
muster_status muster_agree(const muster_group *group, int flag, int *agreed);

/* Lets in all newcomers that wait, once there are `at_least` so many. Every member calls it and keeps
 * its rank, and the newcomers follow. With 0 it never waits for one, and if none has come, `group` is
 * a second handle of `parent`. Either way it is freed with muster_group_free. If a member has died,
 * all get MUSTER_ERR_RANK_FAILED, and can shrink `parent`. */
muster_status muster_grow(const muster_group *parent, int at_least, muster_group **group);

/* Begins to open the group's direct links, which otherwise takes a few milliseconds once it is in
 * steady use. It waits for no other rank, and has its effect once all have called it. */
muster_status muster_connect(const muster_group *group);

/* Fails the group's pending and later operations on all its ranks. Any thread may call it. */
muster_status muster_abort(const muster_group *group);

/* For bindings: notes a collective that was refused before it reached the library, which counts its
 * own refusals. Ranks whose counts on a group differ are out of step, and get MUSTER_ERR_MISMATCH. */
void muster_count_refusal(const muster_group *group);

/* Frees any group but the world, reporting any failure of a call that had already returned. Its
 * requests go on. NULL is allowed. */
muster_status muster_group_free(muster_group *group);

/* ---- Shared memory ---- */

/* Makes `bytes` zeros, aligned to 128, which operations in any of the job's groups use without a copy. */
muster_status muster_alloc(const muster_group *group, size_t bytes, void **memory);

/* Frees what muster_alloc made. Bytes that an operation still uses are reused only once it has
 * ended. NULL is allowed. */
muster_status muster_free(void *memory);

/* ---- Requests ---- */

/* A non-blocking call. Its buffers must stay untouched until it has finished; its counts and
 * displacements need not. The operation goes on whether or not the rank tests it. */
typedef struct muster_request muster_request;

/* The message that a receive took. All zero for other operations. */
typedef struct muster_received {
    int source;
    int tag;
    uint64_t count;
} muster_received;

/* Once the operation has finished or failed, these free the request and set `*request` to NULL,
 * which counts as finished. `received` may be NULL. */
muster_status muster_wait(muster_request **request, muster_received *received);
muster_status muster_test(muster_request **request, int *finished, muster_received *received);
muster_status muster_wait_timeout(muster_request **request, uint64_t milliseconds, int *finished,
                                  muster_received *received);

/* Frees a request without cancelling its operation. Ordinary buffers are left alone from now on;
 * those from muster_alloc stay in use until the operation ends. NULL is allowed. */
void muster_request_free(muster_request *request);

/* ---- Operations ----
 *
 * `count` is the number of elements in one rank's block. `counts` and `displacements` have an entry
 * for each rank; NULL displacements put the blocks back to back. A buffer or list that only the
 * root needs is ignored elsewhere.
 *
 * In place: give the same buffer twice in a reduction or an alltoall, or the rank's own block of
 * the larger buffer in a gather, scatter or allgather. Any other overlap is refused.
 */

/* Returns when every rank has called it. */
muster_status muster_barrier(const muster_group *group);
muster_status muster_ibarrier(const muster_group *group, muster_request **request);

/* Copies the root's `data` to every other rank's. */
muster_status muster_broadcast(const muster_group *group, void *data, uint64_t count, muster_dtype dtype, int root);
muster_status muster_ibroadcast(const muster_group *group, void *data, uint64_t count, muster_dtype dtype, int root,
                                muster_request **request);

/* Combines all ranks' `input` into the root's `output`. */
muster_status muster_reduce(const muster_group *group, const void *input, void *output, uint64_t count,
                            muster_dtype dtype, muster_reduction reduction, int root);
muster_status muster_ireduce(const muster_group *group, const void *input, void *output, uint64_t count,
                             muster_dtype dtype, muster_reduction reduction, int root, muster_request **request);

/* Combines all ranks' `input` into every rank's `output`. All get the same bits. */
muster_status muster_allreduce(const muster_group *group, const void *input, void *output, uint64_t count,
                               muster_dtype dtype, muster_reduction reduction);
muster_status muster_iallreduce(const muster_group *group, const void *input, void *output, uint64_t count,
                                muster_dtype dtype, muster_reduction reduction, muster_request **request);

/* The form in which a sum or an average of MUSTER_F32 crosses the network, the same on all ranks.
 * Terms are still added as floats, and a group on one node is not compressed at all. */
typedef int muster_compression;
enum { MUSTER_COMPRESS_NONE = 0, MUSTER_COMPRESS_BF16 = 1, MUSTER_COMPRESS_INT8 = 2 };

/* An allreduce, a reduce and a reduce-scatter that trade precision for fewer bytes between nodes.
 * All ranks of the allreduce get the same bits. */
muster_status muster_allreduce_compressed(const muster_group *group, const void *input, void *output, uint64_t count,
                                          muster_dtype dtype, muster_reduction reduction, muster_compression compress);
muster_status muster_iallreduce_compressed(const muster_group *group, const void *input, void *output, uint64_t count,
                                           muster_dtype dtype, muster_reduction reduction, muster_compression compress,
                                           muster_request **request);
muster_status muster_reduce_compressed(const muster_group *group, const void *input, void *output, uint64_t count,
                                       muster_dtype dtype, muster_reduction reduction, int root,
                                       muster_compression compress);
muster_status muster_ireduce_compressed(const muster_group *group, const void *input, void *output, uint64_t count,
                                        muster_dtype dtype, muster_reduction reduction, int root,
                                        muster_compression compress, muster_request **request);
muster_status muster_reduce_scatter_compressed(const muster_group *group, const void *input, void *output,
                                               uint64_t count, muster_dtype dtype, muster_reduction reduction,
                                               muster_compression compress);
muster_status muster_ireduce_scatter_compressed(const muster_group *group, const void *input, void *output,
                                                uint64_t count, muster_dtype dtype, muster_reduction reduction,
                                                muster_compression compress, muster_request **request);

/* Puts rank r's `input` in block r of the root's `output`. */
muster_status muster_gather(const muster_group *group, const void *input, void *output, uint64_t count,
                            muster_dtype dtype, int root);
muster_status muster_igather(const muster_group *group, const void *input, void *output, uint64_t count,
                             muster_dtype dtype, int root, muster_request **request);

/* A gather of blocks that differ in length. */
muster_status muster_gatherv(const muster_group *group, const void *input, uint64_t count, void *output,
                             const uint64_t *counts, const uint64_t *displacements, muster_dtype dtype, int root);
muster_status muster_igatherv(const muster_group *group, const void *input, uint64_t count, void *output,
                              const uint64_t *counts, const uint64_t *displacements, muster_dtype dtype, int root,
                              muster_request **request);

/* Puts block r of the root's `input` in rank r's `output`. */
muster_status muster_scatter(const muster_group *group, const void *input, void *output, uint64_t count,
                             muster_dtype dtype, int root);
muster_status muster_iscatter(const muster_group *group, const void *input, void *output, uint64_t count,
                              muster_dtype dtype, int root, muster_request **request);

/* A scatter of blocks that differ in length. */
muster_status muster_scatterv(const muster_group *group, const void *input, const uint64_t *counts,
                              const uint64_t *displacements, void *output, uint64_t count, muster_dtype dtype,
                              int root);
muster_status muster_iscatterv(const muster_group *group, const void *input, const uint64_t *counts,
                               const uint64_t *displacements, void *output, uint64_t count, muster_dtype dtype,
                               int root, muster_request **request);

/* Puts rank r's `input` in block r of every rank's `output`. */
muster_status muster_allgather(const muster_group *group, const void *input, void *output, uint64_t count,
                               muster_dtype dtype);
muster_status muster_iallgather(const muster_group *group, const void *input, void *output, uint64_t count,
                                muster_dtype dtype, muster_request **request);

/* An allgather of blocks that differ in length. */
muster_status muster_allgatherv(const muster_group *group, const void *input, uint64_t count, void *output,
                                const uint64_t *counts, const uint64_t *displacements, muster_dtype dtype);
muster_status muster_iallgatherv(const muster_group *group, const void *input, uint64_t count, void *output,
                                 const uint64_t *counts, const uint64_t *displacements, muster_dtype dtype,
                                 muster_request **request);

/* Combines block r of all ranks' `input` into rank r's `output`. */
muster_status muster_reduce_scatter(const muster_group *group, const void *input, void *output, uint64_t count,
                                    muster_dtype dtype, muster_reduction reduction);
muster_status muster_ireduce_scatter(const muster_group *group, const void *input, void *output, uint64_t count,
                                     muster_dtype dtype, muster_reduction reduction, muster_request **request);

/* A reduce-scatter in which rank r gets counts[r] elements. */
muster_status muster_reduce_scatterv(const muster_group *group, const void *input, void *output, const uint64_t *counts,
                                     muster_dtype dtype, muster_reduction reduction);
muster_status muster_ireduce_scatterv(const muster_group *group, const void *input, void *output,
                                      const uint64_t *counts, muster_dtype dtype, muster_reduction reduction,
                                      muster_request **request);

/* Puts block b of rank a's `input` in block a of rank b's `output`. */
muster_status muster_alltoall(const muster_group *group, const void *input, void *output, uint64_t count,
                              muster_dtype dtype);
muster_status muster_ialltoall(const muster_group *group, const void *input, void *output, uint64_t count,
                               muster_dtype dtype, muster_request **request);

/* An alltoall of blocks that differ in length. */
muster_status muster_alltoallv(const muster_group *group, const void *input, const uint64_t *input_counts,
                               const uint64_t *input_displacements, void *output, const uint64_t *output_counts,
                               const uint64_t *output_displacements, muster_dtype dtype);
muster_status muster_ialltoallv(const muster_group *group, const void *input, const uint64_t *input_counts,
                                const uint64_t *input_displacements, void *output, const uint64_t *output_counts,
                                const uint64_t *output_displacements, muster_dtype dtype, muster_request **request);

/* Combines the `input` of ranks 0 to r into rank r's `output`. */
muster_status muster_scan(const muster_group *group, const void *input, void *output, uint64_t count,
                          muster_dtype dtype, muster_reduction reduction);
muster_status muster_iscan(const muster_group *group, const void *input, void *output, uint64_t count,
                           muster_dtype dtype, muster_reduction reduction, muster_request **request);

/* Combines the `input` of the ranks below r into rank r's `output`. Rank 0's is left alone. */
muster_status muster_exscan(const muster_group *group, const void *input, void *output, uint64_t count,
                            muster_dtype dtype, muster_reduction reduction);
muster_status muster_iexscan(const muster_group *group, const void *input, void *output, uint64_t count,
                             muster_dtype dtype, muster_reduction reduction, muster_request **request);

/* Sends `data` to `dest`. A rank's messages to another are matched in the order of sending. */
muster_status muster_send(const muster_group *group, const void *data, uint64_t count, muster_dtype dtype, int dest,
                          int tag);
muster_status muster_isend(const muster_group *group, const void *data, uint64_t count, muster_dtype dtype, int dest,
                           int tag, muster_request **request);

/* As a receive's source or tag. */
enum { MUSTER_ANY = -1 };

/* Receives the earliest message with this source and tag. It may be shorter than `count`, but
 * not longer. `received` may be NULL. */
muster_status muster_recv(const muster_group *group, void *data, uint64_t count, muster_dtype dtype, int source,
                          int tag, muster_received *received);
muster_status muster_irecv(const muster_group *group, void *data, uint64_t count, muster_dtype dtype, int source,
                           int tag, muster_request **request);

/* ---- Delta calls (docs/tasks/delta.md) ----
 *
 * These start before their input exists, and match the blocking and non-blocking calls of other ranks. Until the
 * request has finished, do not write input that is marked, nor touch output that has not arrived.
 *
 * End each with muster_wait, which is refused while some input is not marked. Freeing such a request aborts its group.
 * The functions here never free a request: after a failure, muster_wait repeats the error and does.
 */

muster_status muster_delta_send(const muster_group *group, const void *data, uint64_t count, muster_dtype dtype,
                                int dest, int tag, muster_request **request);
muster_status muster_delta_recv(const muster_group *group, void *data, uint64_t count, muster_dtype dtype, int source,
                                int tag, muster_request **request);
muster_status muster_delta_broadcast(const muster_group *group, void *data, uint64_t count, muster_dtype dtype,
                                     int root, muster_request **request);
muster_status muster_delta_reduce(const muster_group *group, const void *input, void *output, uint64_t count,
                                  muster_dtype dtype, muster_reduction reduction, int root, muster_request **request);
muster_status muster_delta_allreduce(const muster_group *group, const void *input, void *output, uint64_t count,
                                     muster_dtype dtype, muster_reduction reduction, muster_request **request);

/* Marks the first `count` elements of the input as final. It never waits. A mark may not go back, or past the end. */
muster_status muster_ready(muster_request *request, uint64_t count);

/* Waits for the first `count` elements of the output, and writes how many are there unless `arrived` is NULL. It is
 * refused if they need input that this rank has not marked, or if the message ends before them. In a collective, a
 * rank that gets no output returns at once. */
muster_status muster_wait_for(muster_request *request, uint64_t count, uint64_t *arrived);

/* The elements in one step of the loops and brackets below; 0 for NULL or another kind of request. It comes from the
 * cost model, and may be set to any positive number, differently on each rank. */
uint64_t muster_increment(const muster_request *request);
muster_status muster_set_increment(muster_request *request, uint64_t count);

/* The elements from `start` up to, but not including, `end`. */
typedef struct muster_range {
    uint64_t start;
    uint64_t end;
} muster_range;

/* Loops over increments. `part` is {0, 0} at first, and is empty again once there is no more:
 *
 *   for (muster_range part = {0, 0}; check(muster_produce(request, &part)), part.start < part.end;)
 *       for (uint64_t i = part.start; i < part.end; i++) x[i] = f(i);
 *
 * muster_produce marks `part` and moves it on to the next increment of the input. muster_consume moves it on to the
 * next increment of the output, and waits for that. After an error it is empty, and the call may be repeated. */
muster_status muster_produce(muster_request *request, muster_range *part);
muster_status muster_consume(muster_request *request, muster_range *part);

/* Automatic mode, for buffers from muster_alloc: page protection follows an unmodified loop between `begin` and `end`.
 * Meanwhile the library handles SIGSEGV, and passes on faults that are not its own. Do not change that handler, free
 * the buffer, or give it to a system call. At a rank without that side, a bracket does nothing.
 *
 * The loop writes the whole input once, from front to back. If it went back to a part that had been sent,
 * muster_end_writing says so and aborts the group. */
muster_status muster_begin_writing(muster_request *request);
muster_status muster_end_writing(muster_request *request);

/* A read of output that has not arrived waits for it. If the operation fails, the loop runs on over junk: what it
 * read is valid only if muster_end_reading succeeds. */
muster_status muster_begin_reading(muster_request *request);
muster_status muster_end_reading(muster_request *request);

/* ---- Redistribution (docs/tasks/redistribution.md) ----
 *
 * Indices are from 0. The sense of an axis or a distribution is checked when it is used, in a plan or a question.
 */

/* How one dimension of `length` elements is dealt among `parts` parts. */
typedef struct muster_axis muster_axis;

/* Each part has one block of length / parts elements, rounded up; the last parts may be short or empty. */
muster_status muster_axis_block(uint64_t length, int parts, muster_axis **axis);
/* Blocks of `block` elements go to the parts in turn. */
muster_status muster_axis_cyclic(uint64_t length, int parts, uint64_t block, muster_axis **axis);
/* Part p has the next counts[p] elements. */
muster_status muster_axis_irregular(const uint64_t *counts, int parts, muster_axis **axis);

/* The part that has the first block; 0 at first. */
muster_status muster_axis_set_first(muster_axis *axis, int part);
/* Only the elements stride * i + offset, for i below `count`, take part, in that order; at first all do. The stride may
 * be negative, and in a source zero. */
muster_status muster_axis_set_subscript(muster_axis *axis, int64_t stride, int64_t offset, uint64_t count);

/* NULL is allowed. */
void muster_axis_free(muster_axis *axis);

/* Which rank holds each element of a vector or a matrix, and where. It has its own copy of its axes. */
typedef struct muster_distribution muster_distribution;

muster_status muster_distribution_vector(const muster_axis *axis, muster_distribution **distribution);
muster_status muster_distribution_matrix(const muster_axis *rows, const muster_axis *columns,
                                         muster_distribution **distribution);
/* A matrix with ScaLAPACK's descriptor, stored by columns, on a grid whose places are numbered by rows. */
muster_status muster_distribution_scalapack(const int descriptor[9], int grid_rows, int grid_columns,
                                            muster_distribution **distribution);

typedef int muster_order;
enum { MUSTER_ROW_MAJOR = 1, MUSTER_COLUMN_MAJOR = 2 };

/* The group's rank at each place of the grid of parts; at first 0, 1, 2 and so on. Other ranks hold nothing. */
muster_status muster_distribution_set_ranks(muster_distribution *distribution, const int *ranks, int count);
/* How the grid's places are numbered; by rows at first. */
muster_status muster_distribution_set_grid(muster_distribution *distribution, muster_order order);
/* How a rank stores its share of a matrix; by rows at first. */
muster_status muster_distribution_set_storage(muster_distribution *distribution, muster_order order);
/* This rank's leading dimension, if its share is padded. Nothing else may differ between ranks. */
muster_status muster_distribution_set_leading(muster_distribution *distribution, uint64_t leading);

/* NULL is allowed. */
void muster_distribution_free(muster_distribution *distribution);

/* The elements that a rank's buffer needs, padding included. */
muster_status muster_local_count(const muster_distribution *distribution, int rank, uint64_t *count);
/* The rows and columns of a rank's share. A vector has one column. */
muster_status muster_local_shape(const muster_distribution *distribution, int rank, uint64_t shape[2]);
/* The row and column, in the whole, of an element of a rank's share. */
muster_status muster_global_index(const muster_distribution *distribution, int rank, uint64_t row, uint64_t column,
                                  uint64_t index[2]);

/* A collective that moves an array from one distribution to another. Ranks that hold nothing call it too, and may pass
 * NULL for that buffer. The buffers may overlap. Elements of `output` that a subscript skips are left alone. */
muster_status muster_redistribute(const muster_group *group, const void *input, const muster_distribution *from,
                                  void *output, const muster_distribution *to, muster_dtype dtype);

/* A redistribution that is worked out once and run many times, by one thread at a time. */
typedef struct muster_plan muster_plan;

/* It waits for no other rank. The distributions may be freed afterwards, and the group once the plan has last run. */
muster_status muster_plan_redistribute(const muster_group *group, const muster_distribution *from,
                                       const muster_distribution *to, muster_dtype dtype, muster_plan **plan);

/* A collective, as muster_redistribute. */
muster_status muster_plan_run(muster_plan *plan, const void *input, void *output);

/* NULL is allowed. */
void muster_plan_free(muster_plan *plan);

#ifdef __cplusplus
}
#endif

#endif
