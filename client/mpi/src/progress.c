#include "progress.h"

#include <math.h>
#include <sched.h>
#include <time.h>

#include "fault.h"
#include "interpose.h"
#include "private.h"

atomic_int mpi_work;
_Thread_local struct waiting waiting;

/* Open MPI serves some of its transports only on every eighth call. */
enum { PROBES = 8 };
/* A collective of MPI's advances by about one step in each test. */
enum { TESTS_PER_LOOK = 16 };

/* These are in seconds. A sleep lasts a sixteenth of the time for which MPI has been quiet, within two bounds. */
static const double SHORTEST_SLEEP = 20e-6, LONGEST_SLEEP = 1e-3;
/* A sign of activity earns this much polling, which covers a round trip to a peer, up to a limit. */
static const double POLL_PER_SIGN = 100e-6, MOST_POLL = 1e-3;
/* How long a wait of the preload's own polls before its first sleep. */
static const double FIRST_POLL = 1e-3;

void remove_work(int count) {
    int work = atomic_load_explicit(&mpi_work, memory_order_relaxed);
    while (work > 0 && !atomic_compare_exchange_weak(&mpi_work, &work, work > count ? work - count : 0)) {}
}

/* No message has this tag, since a probe that finds one need not make progress. The communicator spans the world,
 * since MPICH 5 makes none for a probe on one of a single rank. */
void keep_mpi_moving(void) {
    int found;
    for (int probe = 0; probe < PROBES; probe++)
        PMPI_Iprobe(MPI_ANY_SOURCE, 0, private_world, &found, MPI_STATUS_IGNORE);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* MPI does not say whether a probe served anybody, but one that does takes longer than usual. Probes after a sleep
 * find the caches cold, and so are compared with each other. */
static bool shows_activity(double duration, bool after_sleep) {
    static _Thread_local double usual_durations[2];
    double *usual = &usual_durations[after_sleep];
    if (*usual == 0) *usual = duration;
    bool is_long = duration > 2 * *usual + 0.3e-6;
    /* This settles where two probes in three take longer. */
    *usual *= duration < *usual ? 0.96 : 1.02;
    return is_long;
}

/* Serves MPI, and returns how long the rank may sleep before it does so again. */
static double serve_mpi(void) {
    double start = now();
    keep_mpi_moving();
    double end = now();
    if (waiting.quiet_since == 0) waiting.quiet_since = start;
    if (shows_activity(end - start, start - waiting.served > SHORTEST_SLEEP))
        waiting.busy_until = fmin(fmax(waiting.busy_until, end) + POLL_PER_SIGN, end + MOST_POLL);
    waiting.served = end;
    /* An interrupt looks like activity too, but seldom comes several times in a row. */
    if (waiting.busy_until > end + MOST_POLL / 2) waiting.quiet_since = end;
    if (waiting.busy_until > end) return 0;
    return fmin(fmax((end - waiting.quiet_since) / 16, SHORTEST_SLEEP), LONGEST_SLEEP);
}

bool continue_wait(void) {
    if (waiting.avoids_mpi) return true;
    if (mpi_has_work())
        muster_idle_within(serve_mpi() * 1e6);
    else
        keep_mpi_moving();
    return !is_revoked(waiting.comm);
}

void pause_wait(void) {
    double sleep = serve_mpi();
    if (sleep == 0 || waiting.served - waiting.quiet_since < FIRST_POLL)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = sleep * 1e9}, NULL);
}

bool has_finished(MPI_Request *request) {
    int finished = 0;
    for (int test = 0; test < TESTS_PER_LOOK && !finished; test++)
        REAL(MPI_Test)(request, &finished, MPI_STATUS_IGNORE);
    return finished;
}

void await_request(MPI_Request *request) {
    while (!has_finished(request)) nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}
