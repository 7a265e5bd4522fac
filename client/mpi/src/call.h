/* Decides whether Muster takes a collective, and runs it if so. */
#pragma once

#include "operation.h"

/* Returns an MPI error code, or PASS_ON if the caller is to give the call to MPI. `request` is NULL
 * for a blocking call. */
int offer(const char *function, const struct call *call, MPI_Comm comm, MPI_Request *request);
