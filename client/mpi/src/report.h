/* What the preload tells its user: counts, and the calls that MUSTER_MPI_STRICT forbids. */
#pragma once

#include <mpi.h>
#include <stdbool.h>

/* Why a collective goes to MPI. Only INVALID_ARGUMENT can differ between ranks. */
enum reason {
    NO_REASON,
    NOT_STARTED,
    NOT_JOINED,
    INTER_COMMUNICATOR,
    OTHER_WORLD,
    UNKNOWN_COMMUNICATOR,
    NO_GROUP,
    FASTER_NETWORK,
    LARGE_FOLD,
    NEIGHBOURHOOD,
    INVALID_ARGUMENT,
    REASONS
};

/* Whether MUSTER_MPI_REPORT is on. Counting costs an atomic addition, so it is done only then. */
extern bool reporting;
/* Whether MUSTER_MPI_STRICT is on. Once the job has joined, it is on for all ranks if it was for any. */
extern bool strict;

void report_start(int world_rank);
void report_finish(void);

/* Sets a line that follows the counts. */
void add_to_report(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Gives the launcher time to read stderr. MPICH's drops what is still in the pipe when a rank aborts. */
void let_stderr_drain(void);

void count_handled(void);

/* Counts a call that goes to MPI, or aborts under MUSTER_MPI_STRICT. */
void count_passed(const char *function, enum reason reason);
