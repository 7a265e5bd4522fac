/* A program may free a datatype or an operator while a request still needs it. MPI then keeps the object, and so
 * must the preload: the real freeing waits for the last release. */
#pragma once

#include <mpi.h>

void hold_type(MPI_Datatype type);
void release_type(MPI_Datatype type);
void hold_op(MPI_Op op);
void release_op(MPI_Op op);
