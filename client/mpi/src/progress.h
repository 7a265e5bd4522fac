/* Keeps MPI moving while a rank waits in Muster. A peer may be unable to reach our collective until this rank's MPI
 * has dealt with a message. */
#pragma once

#include <mpi.h>
#include <muster.h>
#include <stdatomic.h>
#include <stdbool.h>

/* About how many things MPI may have to serve: the program's requests, its windows and its attached buffers. An error
 * in this number costs only time. */
extern atomic_int mpi_work;

static inline bool mpi_has_work(void) { return atomic_load_explicit(&mpi_work, memory_order_relaxed) > 0; }
static inline void add_work(void) { atomic_fetch_add_explicit(&mpi_work, 1, memory_order_relaxed); }
void remove_work(int count);

void progress_start(void);

/* When a wait first serves MPI, in microseconds. Most short collectives end sooner, and so never pay for that. Without
 * work it is much later, since on a crowded node each call into MPI gives the core away. */
enum { FIRST_SERVICE = 20, FIRST_SERVICE_WITHOUT_WORK = 4000 };

struct waiting {
    MPI_Comm comm;      /* Whose revocation ends the wait. */
    double quiet_since; /* Zero until MPI has first been served. */
    double served, busy_until;
    bool was_busy;   /* Not all work is counted: a peer may send before this rank has posted any receive. */
    bool avoids_mpi; /* Set in the preload's own threads. */
};
extern _Thread_local struct waiting waiting;

/* To be called before anything that may wait for a collective on `comm`. */
static inline void begin_wait(MPI_Comm comm) {
    waiting.comm = comm;
    waiting.quiet_since = 0;
    muster_idle_within(mpi_has_work() ? FIRST_SERVICE : FIRST_SERVICE_WITHOUT_WORK);
}

/* Muster's idle callback. Returns whether to wait on. */
bool continue_wait(void);

/* For a wait that Muster's own loop cannot do. Each pause serves MPI, and then yields or sleeps. */
static inline void begin_pausing(void) { waiting.quiet_since = 0; }
void pause_wait(void);

/* Waits for one of the preload's own requests. MPI's wait would spin on a core that the daemon or a rank may need. */
void await_request(MPI_Request *request);
bool has_finished(MPI_Request *request);
/* A broadcast of the preload's own from rank 0, which waits in the same way. */
void broadcast_bytes(void *data, int bytes, MPI_Comm comm);

void keep_mpi_moving(void);
