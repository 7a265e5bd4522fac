#include "join.h"

#include <limits.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "daemons.h"
#include "interpose.h"
#include "private.h"
#include "progress.h"
#include "report.h"

/* All ranks start to join together, so a join that takes this long has met a silent network. */
enum { JOIN_LIMIT_SECONDS = 30 };
enum { NOBODY = INT_MAX };

/* What rank 0 tells the others. */
struct job_info {
    char job[64];
    char address[320];
    char daemon[128];
};

/* A rank cannot tell a slow join from one that a peer has given up, so the ranks vote over MPI, in
 * rounds, until none is still joining. A round gives each rank the least of each field. */
struct vote {
    int failed_rank; /* Or NOBODY. */
    int settled;     /* 0 while the rank is joining. */
    int lenient;     /* 0 under MUSTER_MPI_STRICT. */
};

bool is_muster_required;

static struct {
    int rank;
    struct vote cast, result;
    MPI_Request round;
    double deadline;
    bool gave_way; /* This rank stopped only because another had failed. */
    char problem[1024];
    bool is_over;
} joining;

static void cast(bool settled) {
    joining.cast = (struct vote){joining.problem[0] ? joining.rank : NOBODY, settled, !strict};
    REAL(MPI_Iallreduce)(&joining.cast, &joining.result, 3, MPI_INT, MPI_MIN, private_world, &joining.round);
}

/* Votes until every rank has settled, and returns whether all is well. Otherwise one rank warns. */
static bool all_agree(void) {
    await_request(&joining.round);
    do {
        cast(true);
        await_request(&joining.round);
    } while (!joining.result.settled);
    if (joining.result.failed_rank == joining.rank)
        fprintf(stderr, "muster-mpi: %s, because of rank %d: %s\n",
                is_muster_required ? "the job cannot use Muster" : "warning: all collectives go to MPI", joining.rank,
                joining.problem);
    return joining.result.failed_rank == NOBODY;
}

static bool succeeds(muster_status status) {
    if (status != MUSTER_OK && !joining.problem[0] && !joining.gave_way)
        snprintf(joining.problem, sizeof joining.problem, "%s", muster_last_error());
    return status == MUSTER_OK;
}

static int while_waiting(void *context) {
    (void)context;
    if (joining.is_over) return continue_wait();
    if (has_finished(&joining.round)) {
        joining.gave_way = joining.result.failed_rank != NOBODY;
        if (joining.gave_way) return false;
        cast(false);
    }
    if (PMPI_Wtime() < joining.deadline) return true;
    snprintf(joining.problem, sizeof joining.problem,
             "the join took over %d s: check that the daemons can reach each other", JOIN_LIMIT_SECONDS);
    return false;
}

/* Tells apart daemons that have no address: the running kernel, and the socket's file in it. */
static void name_daemon(const char *socket, char *name, size_t capacity) {
    char boot[40] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file || !fgets(boot, sizeof boot, file)) gethostname(boot, sizeof boot - 1);
    if (file) fclose(file);
    struct stat found = {0};
    stat(socket, &found);
    snprintf(name, capacity, "%s %llu %llu", boot, (unsigned long long)found.st_dev, (unsigned long long)found.st_ino);
}

static struct job_info describe_own_daemon(const char *socket) {
    struct job_info own = {0};
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    snprintf(own.job, sizeof own.job, "mpi-%d-%llx%08lx", (int)getpid(), (long long)now.tv_sec, now.tv_nsec);
    if (succeeds(muster_daemon_address(socket, own.address, sizeof own.address)))
        name_daemon(socket, own.daemon, sizeof own.daemon);
    return own;
}

/* Gives rank 0's job and daemon, and notes the problem if this rank's daemon cannot take it up. */
static struct job_info compare_daemons(const char *socket) {
    struct job_info own = describe_own_daemon(socket), first = own;
    broadcast_bytes(&first, sizeof first, private_world);
    if (!joining.problem[0] && strcmp(own.daemon, first.daemon) && !(own.address[0] && first.address[0]))
        snprintf(
            joining.problem, sizeof joining.problem,
            "it has another daemon than rank 0, and %s has no network port: start each with --listen and --key-file",
            own.address[0] ? "rank 0's" : "its own");
    return first;
}

/* Whether the job is to start daemons of its own. */
static bool lacks_daemons(void) {
    struct {
        int is_launched, has_daemon;
    } own = {answer_launcher(), !joining.problem[0]}, all;
    REAL(MPI_Iallreduce)(&own, &all, 2, MPI_INT, MPI_MIN, private_world, &joining.round);
    await_request(&joining.round);
    is_muster_required = all.is_launched;
    return all.is_launched && !all.has_daemon;
}

static muster_options *prepare(int size) {
    char socket[PATH_MAX] = "", host[256] = "";
    succeeds(muster_default_socket(socket, sizeof socket));
    struct job_info first = compare_daemons(socket);
    if (lacks_daemons()) {
        joining.problem[0] = 0;
        gethostname(host, sizeof host - 1);
        if (!daemons_start(socket, sizeof socket))
            snprintf(joining.problem, sizeof joining.problem,
                     "no daemon started on %s, for the reason above. Every host needs `muster` at the same path", host);
        first = compare_daemons(socket);
    }
    if (joining.problem[0]) return NULL;
    muster_options *options;
    if (!succeeds(muster_options_new(first.job, joining.rank, size, &options))) return NULL;
    succeeds(muster_options_set_socket(options, socket));
    succeeds(muster_options_set_rendezvous(options, first.address));
    succeeds(muster_options_set_idle(options, while_waiting, NULL));
    /* An MPI program may rightly keep a rank waiting for days. */
    const char *timeout = getenv("MUSTER_TIMEOUT");
    if (!timeout || !timeout[strspn(timeout, " \t")]) succeeds(muster_options_set_timeout_ms(options, 0));
    return options;
}

muster_group *join_world(int rank, int size) {
    joining.rank = rank;
    muster_group *world = NULL;
    muster_options *options = prepare(size);
    if (all_agree()) {
        joining.deadline = PMPI_Wtime() + JOIN_LIMIT_SECONDS;
        succeeds(muster_init_with(options, &world));
        if (!all_agree() && world) {
            muster_finalize(world);
            world = NULL;
        }
    }
    muster_options_free(options);
    joining.is_over = true;
    strict = !joining.result.lenient;
    return world;
}
