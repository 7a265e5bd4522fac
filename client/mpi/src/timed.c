/* The functions in which a rank may wait for another, and in which the preload has no other part. */
#include "timed.h"

#include <mpi.h>
#include <stddef.h>

#include "interpose.h"
#include "version.h"

#define BLOCKS(name, parameters, arguments) \
    INTERPOSE(name, parameters, arguments) { return TIMED(#name, REAL(name) arguments); }

/* A program may call these so often that they would fill a trace. */
#define POLLS(name, parameters, arguments) \
    INTERPOSE(name, parameters, arguments) { return TIMED(NULL, REAL(name) arguments); }

#define SENDS(name, count_type)                                                                           \
    BLOCKS(name, (const void *data, count_type count, MPI_Datatype type, int peer, int tag, MPI_Comm comm), \
           (data, count, type, peer, tag, comm))

#define COUNTED(suffix, count_type)                                                                                \
    SENDS(MPI_Send##suffix, count_type)                                                                            \
    SENDS(MPI_Ssend##suffix, count_type)                                                                           \
    SENDS(MPI_Rsend##suffix, count_type)                                                                           \
    BLOCKS(MPI_Recv##suffix,                                                                                       \
           (void *data, count_type count, MPI_Datatype type, int peer, int tag, MPI_Comm comm, MPI_Status *status), \
           (data, count, type, peer, tag, comm, status))                                                           \
    BLOCKS(MPI_Mrecv##suffix,                                                                                      \
           (void *data, count_type count, MPI_Datatype type, MPI_Message *message, MPI_Status *status),            \
           (data, count, type, message, status))                                                                   \
    BLOCKS(MPI_Sendrecv##suffix,                                                                                   \
           (const void *send, count_type send_count, MPI_Datatype send_type, int destination, int send_tag,        \
            void *recv, count_type recv_count, MPI_Datatype recv_type, int source, int recv_tag, MPI_Comm comm,    \
            MPI_Status *status),                                                                                   \
           (send, send_count, send_type, destination, send_tag, recv, recv_count, recv_type, source, recv_tag,     \
            comm, status))                                                                                         \
    BLOCKS(MPI_Sendrecv_replace##suffix,                                                                           \
           (void *data, count_type count, MPI_Datatype type, int destination, int send_tag, int source,            \
            int recv_tag, MPI_Comm comm, MPI_Status *status),                                                      \
           (data, count, type, destination, send_tag, source, recv_tag, comm, status))

COUNTED(, int)
#if HAS_LARGE_COUNTS
COUNTED(_c, MPI_Count)
#endif

BLOCKS(MPI_Probe, (int peer, int tag, MPI_Comm comm, MPI_Status *status), (peer, tag, comm, status))
BLOCKS(MPI_Mprobe, (int peer, int tag, MPI_Comm comm, MPI_Message *message, MPI_Status *status),
       (peer, tag, comm, message, status))
POLLS(MPI_Iprobe, (int peer, int tag, MPI_Comm comm, int *flag, MPI_Status *status), (peer, tag, comm, flag, status))
POLLS(MPI_Improbe, (int peer, int tag, MPI_Comm comm, int *flag, MPI_Message *message, MPI_Status *status),
      (peer, tag, comm, flag, message, status))

BLOCKS(MPI_Win_fence, (int assertion, MPI_Win window), (assertion, window))
BLOCKS(MPI_Win_start, (MPI_Group group, int assertion, MPI_Win window), (group, assertion, window))
BLOCKS(MPI_Win_complete, (MPI_Win window), (window))
BLOCKS(MPI_Win_wait, (MPI_Win window), (window))
BLOCKS(MPI_Win_unlock, (int peer, MPI_Win window), (peer, window))
BLOCKS(MPI_Win_unlock_all, (MPI_Win window), (window))
BLOCKS(MPI_Win_flush, (int peer, MPI_Win window), (peer, window))
BLOCKS(MPI_Win_flush_all, (MPI_Win window), (window))
