/* Joins MPI_COMM_WORLD to Muster as one job: all of its ranks, or none. */
#pragma once

#include <muster.h>
#include <stdbool.h>

/* Whether all ranks run under `muster mpi`. The job then has daemons or fails. Set by join_world. */
extern bool is_muster_required;

/* A collective. Returns NULL on all ranks, after one warning, if any of them cannot join. */
muster_group *join_world(int rank, int size);
