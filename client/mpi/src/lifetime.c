/* Starts the preload with MPI, and stops it with MPI. */
#include <stdio.h>
#include <stdlib.h>

#include "communicator.h"
#include "daemons.h"
#include "datatype.h"
#include "fault.h"
#include "interpose.h"
#include "join.h"
#include "network.h"
#include "operation.h"
#include "private.h"
#include "progress.h"
#include "report.h"
#include "request.h"
#include "version.h"

/* MPI_Finalize first deletes MPI_COMM_SELF's attributes, newest first. So this runs after the
 * callbacks of other libraries, which may still call collectives, and while MPI still works. */
static int stop(MPI_Comm comm, int keyval, void *value, void *state) {
    (void)comm, (void)keyval, (void)value, (void)state;
    if (joined_world) {
        settle_orphans(true);
        communicators_stop();
    }
    daemons_stop();
    private_stop();
    report_finish();
    return MPI_SUCCESS;
}

static int start(int code) {
    static bool has_started;
    if (code != MPI_SUCCESS || has_started) return code;
    has_started = true;
    int rank, size, keyval;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &size);
    report_start(rank);
    private_start();
    progress_start();
    muster_group *world = join_world(rank, size);
    if (!world && is_muster_required) {
        daemons_stop();
        REAL(MPI_Finalize)();
        exit(1);
    }
    if (world) {
        if (!strict) compare_networks(world);
        if (is_muster_required && rank == 0 && (mpi_is_faster.small || mpi_is_faster.large))
            fputs("muster-mpi: MPI has the faster network, so it keeps some or all collectives between hosts: "
                  "MUSTER_MPI_REPORT=1 says which\n",
                  stderr);
        /* Nearly every program goes on to use its world. If this fails, so does its first call. */
        if (!mpi_is_faster.small) muster_connect(world);
        faults_start();
        datatypes_start();
        operations_start();
    }
    PMPI_Comm_set_errhandler(private_world, MPI_ERRORS_RETURN);
    PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, stop, &keyval, NULL);
    PMPI_Comm_set_attr(MPI_COMM_SELF, keyval, NULL);
    PMPI_Comm_free_keyval(&keyval);
    communicators_start(world);
    return MPI_SUCCESS;
}

INTERPOSE(MPI_Init, (int *argc, char ***argv), (argc, argv)) {
    refuse_other_mpi();
    return start(REAL(MPI_Init)(argc, argv));
}

INTERPOSE(MPI_Init_thread, (int *argc, char ***argv, int required, int *provided), (argc, argv, required, provided)) {
    refuse_other_mpi();
    return start(REAL(MPI_Init_thread)(argc, argv, required, provided));
}

#if HAS_MPI_4_0
INTERPOSE(MPI_Session_init, (MPI_Info info, MPI_Errhandler handler, MPI_Session *session), (info, handler, session)) {
    refuse_other_mpi();
    return REAL(MPI_Session_init)(info, handler, session);
}
#endif
