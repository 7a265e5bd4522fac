#include "fault.h"

#include <stdio.h>
#include <time.h>

#include "progress.h"
#include "report.h"
#include "version.h"

bool ulfm_is_on;
static int rank;

void faults_start(void) {
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
#if HAS_ULFM
    int *is_on, present = 0;
    PMPI_Comm_get_attr(MPI_COMM_WORLD, MPI_FT, &is_on, &present);
    ulfm_is_on = present && *is_on;
#endif
}

#if HAS_ULFM
bool ask_if_revoked(MPI_Comm comm) {
    int revoked = 0;
    if (comm != MPI_COMM_NULL) PMPIX_Comm_is_revoked(comm, &revoked);
    return revoked;
}

/* Muster learns of a death before MPI does, but a program that is told of one asks MPI who it was. The news of a
 * revocation, for which a peer aborts the group, may be on its way too. */
static int class_under_ulfm(MPI_Comm comm, muster_status status) {
    enum { MOST_MILLISECONDS = 5000 };
    bool is_death = status == MUSTER_ERR_RANK_FAILED;
    if (comm == MPI_COMM_NULL || (!is_death && status != MUSTER_ERR_ABORTED))
        return is_death ? MPIX_ERR_PROC_FAILED : MPI_ERR_OTHER;
    int dead = 0;
    for (int waited = 0; waited < MOST_MILLISECONDS && !ask_if_revoked(comm); waited++) {
        MPI_Group failed;
        if (is_death && PMPIX_Comm_get_failed(comm, &failed) == MPI_SUCCESS) {
            PMPI_Group_size(failed, &dead);
            PMPI_Group_free(&failed);
            if (dead > 0) break;
        }
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
        keep_mpi_moving();
    }
    return ask_if_revoked(comm) ? MPIX_ERR_REVOKED : is_death ? MPIX_ERR_PROC_FAILED : MPI_ERR_OTHER;
}
#else
bool ask_if_revoked(MPI_Comm comm) {
    (void)comm;
    return false;
}
#endif

int explain(MPI_Comm comm, muster_status status, const char *message) {
    if (!is_revoked(comm)) {
        fprintf(stderr, "muster-mpi: rank %d: %s\n", rank, message);
        let_stderr_drain();
    }
    if (status == MUSTER_ERR_INVALID_ARGUMENT) return MPI_ERR_ARG;
#if HAS_ULFM
    if (ulfm_is_on) return class_under_ulfm(comm, status);
#elif defined MPIX_ERR_PROC_FAILED
    if (status == MUSTER_ERR_RANK_FAILED) return MPIX_ERR_PROC_FAILED;
#endif
    return MPI_ERR_OTHER;
}

int raise_error(MPI_Comm comm, int code) {
    PMPI_Comm_call_errhandler(comm == MPI_COMM_NULL ? MPI_COMM_WORLD : comm, code);
    return code;
}
