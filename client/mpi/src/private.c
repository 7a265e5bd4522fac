#include "private.h"

#include <semaphore.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "interpose.h"
#include "thread.h"

MPI_Comm private_world, private_self;
static pthread_mutex_t self_lock = PTHREAD_MUTEX_INITIALIZER;

/* Ranks leave MPI's own start together, so one that does not follow soon never will. Large jobs get longer. */
enum { WARN_SECONDS = 5, END_SECONDS = 30, RANKS_PER_SECOND = 100 };

static struct {
    int rank, size;
    sem_t complete;
} startup;

/* Counts whole seconds, so that a job which was suspended loses at most one. */
static bool completes_within(int seconds) {
    for (; seconds > 0; seconds--) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec++;
        if (sem_timedwait(&startup.complete, &until) == 0) return true;
    }
    return false;
}

static void *watch_startup(void *unused) {
    int limit = END_SECONDS + startup.size / RANKS_PER_SECOND;
    if (completes_within(WARN_SECONDS)) return unused;
    fprintf(stderr,
            "muster-mpi: rank %d has waited %d s in MPI_Init for ranks that seem to lack the preload: "
            "every rank needs it in LD_PRELOAD, and the file must exist on every node\n",
            startup.rank, WARN_SECONDS);
    if (completes_within(limit - WARN_SECONDS)) return unused;
    fprintf(stderr, "muster-mpi: rank %d gives up after %d s: not every rank has the preload\n", startup.rank, limit);
    _exit(1);
}

/* A collective on MPI_COMM_WORLD would match the first one of a rank without the preload, and hand it our bytes.
 * This constructor matches only itself. */
static void create_private_world(void) {
    enum { TAG = 27501 };
    MPI_Group all;
    pthread_t watcher;
    PMPI_Comm_rank(MPI_COMM_WORLD, &startup.rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &startup.size);
    sem_init(&startup.complete, 0, 0);
    bool is_watched = start_thread(&watcher, watch_startup, NULL);
    PMPI_Comm_group(MPI_COMM_WORLD, &all);
    REAL(MPI_Comm_create_group)(MPI_COMM_WORLD, all, TAG, &private_world);
    PMPI_Group_free(&all);
    sem_post(&startup.complete);
    if (is_watched) pthread_join(watcher, NULL);
}

void private_start(void) {
    create_private_world();
    REAL(MPI_Comm_dup)(MPI_COMM_SELF, &private_self);
    PMPI_Comm_set_errhandler(private_self, MPI_ERRORS_RETURN);
}

void private_stop(void) {
    REAL(MPI_Comm_free)(&private_self);
    REAL(MPI_Comm_free)(&private_world);
}

void lock_self(void) { pthread_mutex_lock(&self_lock); }

void unlock_self(void) { pthread_mutex_unlock(&self_lock); }
