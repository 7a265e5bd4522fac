/* Gives an operation to Muster. Nothing here calls MPI, so any thread may. */
#pragma once

#include "operation.h"

/* Runs the operation, or posts it if `pending` is given. That stays NULL if it has finished already. */
muster_status submit(const struct operation *operation, muster_request **pending);
