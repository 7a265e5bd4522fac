#include "report.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *const REASON_TEXTS[REASONS] = {
    [NOT_STARTED] = "MPI_Init did not reach the preload, or MPI_Finalize has",
    [NOT_JOINED] = "the job could not join Muster",
    [INTER_COMMUNICATOR] = "inter-communicator",
    [OTHER_WORLD] = "communicator with processes from another world",
    [UNKNOWN_COMMUNICATOR] = "communicator that is being freed, or that an extension made",
    [NO_GROUP] = "communicator or persistent request for which Muster had no room",
    [FASTER_NETWORK] = "MPI has the faster network",
    [LARGE_FOLD] = "user-defined reduction that would gather too much on one rank",
    [NEIGHBOURHOOD] = "neighbourhood collective",
    [INVALID_ARGUMENT] = "invalid argument",
};

bool reporting, strict;
static bool started;
static char last_line[256];
static atomic_ullong handled, passed[REASONS];

static bool is_on(const char *variable) {
    const char *value = getenv(variable);
    return value && (!strcasecmp(value, "1") || !strcasecmp(value, "true") || !strcasecmp(value, "yes") ||
                     !strcasecmp(value, "on"));
}

void report_start(int world_rank) {
    reporting = world_rank == 0 && is_on("MUSTER_MPI_REPORT");
    strict = is_on("MUSTER_MPI_STRICT");
    started = true;
}

void report_finish(void) {
    if (!reporting) return;
    unsigned long long total = 0;
    for (int reason = 0; reason < REASONS; reason++) total += passed[reason];
    fprintf(stderr, "muster-mpi: handled=%llu passed=%llu\n", (unsigned long long)handled, total);
    for (int reason = 0; reason < REASONS; reason++)
        if (passed[reason])
            fprintf(stderr, "muster-mpi:   %llu x %s\n", (unsigned long long)passed[reason], REASON_TEXTS[reason]);
    if (last_line[0]) fprintf(stderr, "muster-mpi: %s\n", last_line);
}

void add_to_report(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_line, sizeof last_line, format, arguments);
    va_end(arguments);
}

void let_stderr_drain(void) {
    enum { MOST_MILLISECONDS = 500 };
    struct stat file;
    if (fstat(STDERR_FILENO, &file) || !S_ISFIFO(file.st_mode)) return;
    for (int waited = 0, unread; waited < MOST_MILLISECONDS; waited++) {
        if (ioctl(STDERR_FILENO, FIONREAD, &unread) || unread == 0) return;
        usleep(1000);
    }
}

void count_handled(void) { atomic_fetch_add_explicit(&handled, 1, memory_order_relaxed); }

void count_passed(const char *function, enum reason reason) {
    if (started ? strict : is_on("MUSTER_MPI_STRICT")) {
        fprintf(stderr, "muster-mpi: MUSTER_MPI_STRICT forbids passing %s on to MPI: %s\n", function,
                REASON_TEXTS[reason]);
        let_stderr_drain();
        if (reason != NOT_STARTED) PMPI_Abort(MPI_COMM_WORLD, 1);
        abort();
    }
    if (reporting) atomic_fetch_add_explicit(&passed[reason], 1, memory_order_relaxed);
}
