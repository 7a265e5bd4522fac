/* The preload's own communicators. Once the job has joined, errors on them reach no handler. */
#pragma once

#include <mpi.h>

/* The ranks of MPI_COMM_WORLD, and of MPI_COMM_SELF. */
extern MPI_Comm private_world, private_self;

/* A collective. Ends the job, naming the cause, if some rank has no preload. */
void private_start(void);
void private_stop(void);

/* Held around a collective or a message on `private_self`, which threads share. */
void lock_self(void);
void unlock_self(void);
