#include "network.h"

#include <math.h>
#include <sched.h>
#include <string.h>
#include <unistd.h>

#include "interpose.h"
#include "memory.h"
#include "private.h"
#include "progress.h"
#include "report.h"

struct verdict mpi_is_faster;

/* Two ranks on different nodes exchange blocks of these sizes, so the cost does not grow with the job. */
enum { TINY = 8, BULK = 512 << 10 };
enum { TAG = 1 };

/* On the same network, encryption can make Muster's exchange three times as slow as MPI's, if only the cores limit
 * it. Past the first ratio large calls go to MPI. Past the second its network is of another class, and all calls do. */
static const double LARGE_RATIO = 4, ALL_RATIO = 7;
/* Only a network that bypasses the kernel exchanges a tiny block this soon. If so, the ratio decides for small calls. */
static const double BYPASS_SECONDS = 3e-6, SMALL_RATIO = 4;
/* Over a path this long, no network is fast, and a bulk exchange would take many round trips. */
static const double FAR_SECONDS = 10e-3;

struct pair {
    int peer;
    muster_group *group;
    char *given, *taken;
};

/* How long to measure. Noise only ever adds time, so the best round counts. */
struct effort {
    int least_rounds, most_rounds;
    double seconds; /* Spent on the rounds. */
    double enough;  /* A round this short settles the question. */
};

static void swap_over_mpi(const struct pair *pair, const void *given, void *taken, int bytes) {
    MPI_Request requests[2];
    REAL(MPI_Irecv)(taken, bytes, MPI_BYTE, pair->peer, TAG, private_world, &requests[0]);
    REAL(MPI_Isend)(given, bytes, MPI_BYTE, pair->peer, TAG, private_world, &requests[1]);
    for (int index = 0; index < 2; index++)
        while (!has_finished(&requests[index])) sched_yield();
}

static bool exchange_in_mpi(const struct pair *pair, int bytes) {
    swap_over_mpi(pair, pair->given, pair->taken, bytes);
    return true;
}

static bool exchange_in_muster(const struct pair *pair, int bytes) {
    begin_wait(MPI_COMM_NULL);
    return muster_allgather(pair->group, pair->given, pair->taken, bytes, MUSTER_U8) == MUSTER_OK;
}

/* Both ranks get the same time, which is zero if Muster failed. The first real call will then say why. */
static double best_time(const struct pair *pair, bool (*exchange)(const struct pair *, int), int bytes,
                        struct effort effort) {
    double best = INFINITY, spent = 0;
    for (int round = 0; round < effort.most_rounds && best > effort.enough; round++) {
        if (round >= effort.least_rounds && spent > effort.seconds) break;
        double start = PMPI_Wtime(), own = exchange(pair, bytes) ? PMPI_Wtime() - start : -1, other;
        swap_over_mpi(pair, &own, &other, sizeof own);
        if (own < 0 || other < 0) return 0;
        best = fmin(best, fmax(own, other));
        spent += fmax(own, other);
    }
    return best;
}

static struct verdict measure(const struct pair *pair) {
    struct verdict verdict = {false, false};
    double tiny = best_time(pair, exchange_in_mpi, TINY, (struct effort){3, 20, FAR_SECONDS, BYPASS_SECONDS});
    if (tiny > FAR_SECONDS) return verdict;
    double mpi = best_time(pair, exchange_in_mpi, BULK, (struct effort){2, 20, 10e-3, 0});
    double muster = best_time(pair, exchange_in_muster, BULK, (struct effort){3, 100, 40e-3, LARGE_RATIO * mpi});
    verdict.large = muster > LARGE_RATIO * mpi;
    verdict.small = muster > ALL_RATIO * mpi;
    if (!verdict.small && tiny <= BYPASS_SECONDS) {
        struct effort effort = {3, 1000, 10e-3, SMALL_RATIO * tiny};
        verdict.small = best_time(pair, exchange_in_muster, TINY, effort) > effort.enough;
    }
    const char *which = verdict.small ? (verdict.large ? "all" : "small") : (verdict.large ? "large" : "no");
    add_to_report("%s collectives between nodes are left to MPI: exchanging %d KiB with rank %d took %.0f us in MPI "
                  "and %.0f us in Muster",
                  which, BULK >> 10, pair->peer, mpi * 1e6, muster * 1e6);
    return verdict;
}

/* Daemons on one host stand for nodes in a trial, and there is no network to compare. */
static bool share_a_host(const struct pair *pair) {
    char own[256] = "", other[sizeof own];
    gethostname(own, sizeof own - 1);
    swap_over_mpi(pair, own, other, sizeof own);
    return !strcmp(own, other);
}

static struct verdict measure_with(const muster_group *world, int partner) {
    struct verdict verdict = {false, false};
    struct pair pair = {.peer = muster_rank(world) == 0 ? partner : 0};
    if (share_a_host(&pair)) return verdict;
    /* If this fails, so does the first exchange. */
    muster_subgroup(world, (int[]){0, partner}, 2, &pair.group);
    pair.given = memset(allocate(3 * BULK), 1, 3 * BULK);
    pair.taken = pair.given + BULK;
    verdict = measure(&pair);
    free(pair.given);
    muster_group_free(pair.group);
    return verdict;
}

/* The last rank that has another daemon than rank 0, or 0. */
static int find_partner(const muster_group *world) {
    int partner = muster_size(world) - 1, *nodes = allocate(muster_size(world) * sizeof *nodes);
    muster_group_nodes(world, nodes);
    while (partner > 0 && nodes[partner] == nodes[0]) partner--;
    free(nodes);
    return partner;
}

void compare_networks(const muster_group *world) {
    int rank = muster_rank(world), partner = find_partner(world);
    if (partner == 0) return;
    if (rank == 0 || rank == partner) mpi_is_faster = measure_with(world, partner);
    broadcast_bytes(&mpi_is_faster, sizeof mpi_is_faster, private_world);
}
