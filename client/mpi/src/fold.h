/* Reductions that no daemon can do: those with a user's operator, or on a type that Muster lacks.
 *
 * Muster moves the data, and the ranks fold it with MPI_Reduce_local, from the left and in rank order. So the operator
 * need not commute, and all ranks get the same bits.
 *
 * A small or non-blocking call has one step, in which each rank that needs a result gathers every input. A large
 * blocking one has two: each rank gathers and folds one segment, and then the results are handed out. A reduce-scatter
 * is the first of these. */
#pragma once

#include "operation.h"

/* Makes the operation the first step. Returns as open_operation does. */
int open_fold(struct operation *operation, const struct call *call, const void *input, const struct elements *elements,
              enum reason *reason);

/* If `deliver`, folds what the first step has gathered, and runs any second step. Returns an MPI error code. */
int close_fold(struct operation *operation, bool deliver);
