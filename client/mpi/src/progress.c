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

/* These are in seconds. A sleep lasts a share of the time for which MPI has been quiet, within two bounds. */
static const double SLEEP_SHARE = 1. / 128, SHORTEST_SLEEP = 20e-6, LONGEST_SLEEP = 1e-3;
/* After a sleep, MPI is served for this long, in which a peer that has just had an answer asks again. */
static const double LINGER = 8e-6;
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
static _Atomic double usual_warm, usual_cold;

void progress_start(void) {
    double least = INFINITY;
    for (int round = 0; round < 8; round++) {
        double start = now();
        keep_mpi_moving();
        least = fmin(least, now() - start);
    }
    usual_warm = usual_cold = fmax(least, 10e-9);
}

static bool shows_activity(double duration, bool is_cold) {
    _Atomic double *kept = is_cold ? &usual_cold : &usual_warm;
    double usual = atomic_load_explicit(kept, memory_order_relaxed);
    bool is_long = duration > 2 * usual + 0.3e-6;
    /* This settles where two probes in three take longer. A busy spell must not soon pass for the usual. */
    double factor = duration < usual ? 0.96 : is_long && !is_cold ? 1.001 : 1.02;
    atomic_store_explicit(kept, usual * factor, memory_order_relaxed);
    return is_long;
}

/* Serves MPI once, from `start` on, and returns the time at the end. */
static double serve_once(double start, bool is_cold) {
    keep_mpi_moving();
    double end = now();
    if (shows_activity(end - start, is_cold))
        waiting.busy_until = fmin(fmax(waiting.busy_until, end) + POLL_PER_SIGN, end + MOST_POLL);
    return end;
}

/* Serves MPI, and returns how long the rank may sleep before it does so again. */
static double serve_mpi(void) {
    double start = now();
    bool is_first = waiting.quiet_since == 0, is_cold = start - waiting.served > SHORTEST_SLEEP;
    if (is_first) waiting.quiet_since = start;
    double end = serve_once(start, is_cold), until = is_cold && !is_first ? end + LINGER : 0;
    while (end < until) end = serve_once(end, false);
    waiting.served = end;
    /* An interrupt looks like activity too, but seldom comes several times in a row. */
    if (waiting.busy_until > end + MOST_POLL / 2) waiting.quiet_since = end;
    if (waiting.busy_until > end) return 0;
    return fmin(fmax((end - waiting.quiet_since) * SLEEP_SHARE, SHORTEST_SLEEP), LONGEST_SLEEP);
}

bool continue_wait(void) {
    if (waiting.avoids_mpi) return true;
    /* Not all work is counted: a peer may send before this rank has posted any receive. */
    double sleep = serve_mpi();
    if (sleep == 0 || mpi_has_work()) muster_idle_within(sleep * 1e6);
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
