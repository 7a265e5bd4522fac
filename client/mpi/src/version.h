/* Which of the later standards' functions, and which extensions, this MPI has. */
#pragma once

#include <mpi.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

#define HAS_LARGE_COUNTS (MPI_VERSION >= 4)

/* Open MPI 5 has most of MPI 4.0, but calls itself 3.1 for want of the large counts. */
#define HAS_MPI_4_0 (MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5)

#define HAS_MPI_4_1 (MPI_VERSION > 4 || (MPI_VERSION == 4 && MPI_SUBVERSION >= 1))

/* Open MPI 4 has persistent collectives under MPIX_ names. */
#define HAS_MPIX_PERSISTENT (OMPI_HAVE_MPI_EXT_PCOLLREQ && !HAS_MPI_4_0)

/* User-level failure mitigation. MPICH has its error classes and its shrink, but cannot tell of a revocation. */
#define HAS_ULFM OMPI_HAVE_MPI_EXT_FTMPI
