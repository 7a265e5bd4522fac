#include "progress.h"

#include <math.h>
#include <sched.h>
#include <sys/resource.h>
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
static const double LONGEST_SLEEP_WITHOUT_WORK = 10e-3;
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
    REAL(MPI_Iprobe)(MPI_ANY_SOURCE, 0, private_world, &found, MPI_STATUS_IGNORE);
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

static struct round time_round(void) {
    double start = now(), longest = 0;
    struct round round = {.end = start};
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
        struct round round = time_round();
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

/* Whether another thread has had the core since this was last asked. */
static bool was_preempted(void) {
    static _Thread_local long known;
    struct rusage usage;
    if (getrusage(RUSAGE_THREAD, &usage) || usage.ru_nivcsw == known) return false;
    known = usage.ru_nivcsw;
    return true;
}

/* Serves MPI for one round, and returns the time at its end. */
static double serve_once(bool is_cold) {
    struct round round = time_round();
    bool is_slow = is_long(is_cold ? &cold_rounds : &warm_rounds, round.whole);
    if (!is_cold) is_slow |= is_long(&warm_probes, round.second_longest);
    if (is_slow && !was_preempted())
        waiting.busy_until = fmin(fmax(waiting.busy_until, round.end) + POLL_PER_SIGN, round.end + MOST_POLL);
    return round.end;
}

/* Serves MPI, and returns how long the rank may sleep before it does so again. */
static double serve_mpi(bool has_work) {
    double start = now();
    bool is_first = waiting.quiet_since == 0, is_cold = start - waiting.served > SHORTEST_SLEEP;
    if (is_first) waiting.quiet_since = start, waiting.was_busy = false;
    has_work |= waiting.was_busy;
    double end = serve_once(is_cold), until = has_work && is_cold && !is_first ? end + LINGER : 0;
    while (end < until) end = serve_once(false);
    waiting.served = end;
    /* An interrupt looks like activity too, but seldom comes several times in a row. */
    if (waiting.busy_until > end + MOST_POLL / 2) waiting.quiet_since = end, waiting.was_busy = true;
    if (waiting.busy_until > end) return 0;
    double quiet = end - waiting.quiet_since;
    if (!has_work) return fmin(FIRST_SERVICE_WITHOUT_WORK * 1e-6 + quiet, LONGEST_SLEEP_WITHOUT_WORK);
    return fmin(fmax(quiet * SLEEP_SHARE, SHORTEST_SLEEP), LONGEST_SLEEP);
}

bool continue_wait(void) {
    if (waiting.avoids_mpi) return true;
    muster_idle_within(serve_mpi(mpi_has_work()) * 1e6);
    return !is_revoked(waiting.comm);
}

void pause_wait(void) {
    double sleep = serve_mpi(true);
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

void broadcast_bytes(void *data, int bytes, MPI_Comm comm) {
    MPI_Request request;
    REAL(MPI_Ibcast)(data, bytes, MPI_BYTE, 0, comm, &request);
    await_request(&request);
}
