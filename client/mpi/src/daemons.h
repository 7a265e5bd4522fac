/* Gives a job under `muster mpi` daemons of its own, one on each host. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Whether this rank runs under `muster mpi`, which it also tells that the preload is at work. */
bool answer_launcher(void);

/* A collective. Gives the socket of this host's new daemon, or false if that has not started. */
bool daemons_start(char *socket, size_t capacity);

/* A collective, for ranks that have left the job. If it has daemons of its own, they go. */
void daemons_stop(void);
