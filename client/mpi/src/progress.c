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
static void probe(void) {
    int found;
    PMPI_Iprobe(MPI_ANY_SOURCE, 0, private_world, &found, MPI_STATUS_IGNORE);
}

void keep_mpi_moving(void) {
    for (int count = 0; count < PROBES; count++) probe();
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* MPI does not say whether a probe served anybody, but one that does takes longer than usual. A peer on the network
 * shows in the whole of a round of probes. One in shared memory costs so little that it shows only in single probes,
 * of which the longest may just be the one that asks the kernel. */
struct round {
    double end, whole, second_longest;
};

static struct round time_round(double start) {
    struct round round = {.end = start};
    double longest = 0;
    for (int count = 0; count < PROBES; count++) {
        probe();
        double duration = now() - round.end;
        round.end += duration;
        round.second_longest = fmax(round.second_longest, fmin(longest, duration));
        longest = fmax(longest, duration);
    }
    round.whole = round.end - start;
    return round;
}

/* A time is long if it exceeds `factor` times the usual one by `margin`. */
struct baseline {
    _Atomic double usual;
    double factor, margin;
    double rise; /* By which a long time raises the usual one. A busy spell must not soon pass for the usual. */
};

/* Rounds after a sleep find the caches cold, and so are compared with each other. */
static struct baseline cold_rounds = {0, 2, 0.3e-6, 1.02}, warm_rounds = {0, 2, 0.3e-6, 1.001},
                       warm_probes = {0, 1.4, 0.15e-6, 1.001};

void progress_start(void) {
    double whole = INFINITY, single = INFINITY, tick = 10e-9;
    for (int count = 0; count < 8; count++) {
        struct round round = time_round(now());
        whole = fmin(whole, round.whole);
        single = fmin(single, round.second_longest);
    }
    cold_rounds.usual = warm_rounds.usual = whole + tick;
    warm_probes.usual = single + tick;
}

static bool is_long(struct baseline *baseline, double duration) {
    double usual = atomic_load_explicit(&baseline->usual, memory_order_relaxed);
    bool answer = duration > baseline->factor * usual + baseline->margin;
    /* This settles where two times in three are longer. */
    usual *= answer ? baseline->rise : duration < usual ? 0.96 : 1.02;
    atomic_store_explicit(&baseline->usual, usual, memory_order_relaxed);
    return answer;
}

/* Serves MPI for one round, from `start` on, and returns the time at the end. */
static double serve_once(double start, bool is_cold) {
    struct round round = time_round(start);
    bool is_active = is_long(is_cold ? &cold_rounds : &warm_rounds, round.whole);
    if (!is_cold) is_active |= is_long(&warm_probes, round.second_longest);
    if (is_active) waiting.busy_until = fmin(fmax(waiting.busy_until, round.end) + POLL_PER_SIGN, round.end + MOST_POLL);
    return round.end;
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
