/* Finds out, once for each job, whether MPI has a much faster network than the daemons have. */
#pragma once

#include <muster.h>
#include <stdbool.h>

/* A call is small if each of its blocks is known to have at most this many bytes. */
enum { SMALL_CALL_BYTES = 8 << 10 };

/* Which collectives between nodes are left to MPI. It is the same on all ranks. */
extern struct verdict {
    bool small, large;
} mpi_is_faster;

/* A collective. */
void compare_networks(const muster_group *world);
