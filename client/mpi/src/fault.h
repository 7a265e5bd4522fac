/* Muster's failures in MPI's terms, and in those of user-level failure mitigation (ULFM) where it is on. */
#pragma once

#include <mpi.h>
#include <muster.h>
#include <stdbool.h>

void faults_start(void);

extern bool ulfm_is_on;
bool ask_if_revoked(MPI_Comm comm);

/* `comm` may be MPI_COMM_NULL. */
static inline bool is_revoked(MPI_Comm comm) { return ulfm_is_on && ask_if_revoked(comm); }

/* Prints the message of a failure on `comm`, which may be MPI_COMM_NULL, and returns its MPI error class. */
int explain(MPI_Comm comm, muster_status status, const char *message);

/* Hands an error to the communicator's handler, and returns it if the handler does. */
int raise_error(MPI_Comm comm, int code);
