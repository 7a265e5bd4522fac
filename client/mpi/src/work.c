/* The functions after which MPI may have to serve a peer while this rank waits in Muster. They are only counted. */
#include "interpose.h"
#include "progress.h"
#include "version.h"

#define ADDS_WORK(name, parameters, arguments) \
    INTERPOSE(name, parameters, arguments) {   \
        add_work();                            \
        return REAL(name) arguments;           \
    }

#define REMOVES_WORK(name, parameters, arguments) \
    INTERPOSE(name, parameters, arguments) {      \
        remove_work(1);                           \
        return REAL(name) arguments;              \
    }

#define MESSAGE(name, data_type, count_type)                                                                        \
    ADDS_WORK(name,                                                                                                 \
              (data_type data, count_type count, MPI_Datatype type, int peer, int tag, MPI_Comm comm, MPI_Request *request), \
              (data, count, type, peer, tag, comm, request))

/* `unit` is the type of a window's displacement unit. */
#define COUNTED(suffix, count_type, unit)                                                                       \
    MESSAGE(MPI_Isend##suffix, const void *, count_type)                                                        \
    MESSAGE(MPI_Issend##suffix, const void *, count_type)                                                       \
    MESSAGE(MPI_Ibsend##suffix, const void *, count_type)                                                       \
    MESSAGE(MPI_Irsend##suffix, const void *, count_type)                                                       \
    MESSAGE(MPI_Irecv##suffix, void *, count_type)                                                              \
    MESSAGE(MPI_Send_init##suffix, const void *, count_type)                                                    \
    MESSAGE(MPI_Ssend_init##suffix, const void *, count_type)                                                   \
    MESSAGE(MPI_Bsend_init##suffix, const void *, count_type)                                                   \
    MESSAGE(MPI_Rsend_init##suffix, const void *, count_type)                                                   \
    MESSAGE(MPI_Recv_init##suffix, void *, count_type)                                                          \
    ADDS_WORK(MPI_Imrecv##suffix,                                                                               \
              (void *data, count_type count, MPI_Datatype type, MPI_Message *message, MPI_Request *request),    \
              (data, count, type, message, request))                                                            \
    ADDS_WORK(MPI_Buffer_attach##suffix, (void *buffer, count_type size), (buffer, size))                       \
    REMOVES_WORK(MPI_Buffer_detach##suffix, (void *buffer, count_type *size), (buffer, size))                   \
    ADDS_WORK(MPI_Win_create##suffix,                                                                           \
              (void *base, MPI_Aint size, unit step, MPI_Info info, MPI_Comm comm, MPI_Win *window),            \
              (base, size, step, info, comm, window))                                                           \
    ADDS_WORK(MPI_Win_allocate##suffix,                                                                         \
              (MPI_Aint size, unit step, MPI_Info info, MPI_Comm comm, void *base, MPI_Win *window),            \
              (size, step, info, comm, base, window))                                                           \
    ADDS_WORK(MPI_Win_allocate_shared##suffix,                                                                  \
              (MPI_Aint size, unit step, MPI_Info info, MPI_Comm comm, void *base, MPI_Win *window),            \
              (size, step, info, comm, base, window))

COUNTED(, int, int)
#if HAS_LARGE_COUNTS
COUNTED(_c, MPI_Count, MPI_Aint)
#endif

ADDS_WORK(MPI_Win_create_dynamic, (MPI_Info info, MPI_Comm comm, MPI_Win *window), (info, comm, window))
REMOVES_WORK(MPI_Win_free, (MPI_Win *window), (window))

#if HAS_MPI_4_0
ADDS_WORK(MPI_Isendrecv,
          (const void *send, int send_count, MPI_Datatype send_type, int destination, int send_tag, void *recv,
           int recv_count, MPI_Datatype recv_type, int source, int recv_tag, MPI_Comm comm, MPI_Request *request),
          (send, send_count, send_type, destination, send_tag, recv, recv_count, recv_type, source, recv_tag, comm,
           request))
ADDS_WORK(MPI_Isendrecv_replace,
          (void *data, int count, MPI_Datatype type, int destination, int send_tag, int source, int recv_tag,
           MPI_Comm comm, MPI_Request *request),
          (data, count, type, destination, send_tag, source, recv_tag, comm, request))
ADDS_WORK(MPI_Psend_init,
          (const void *data, int parts, MPI_Count count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
           MPI_Info info, MPI_Request *request),
          (data, parts, count, type, peer, tag, comm, info, request))
ADDS_WORK(MPI_Precv_init,
          (void *data, int parts, MPI_Count count, MPI_Datatype type, int peer, int tag, MPI_Comm comm, MPI_Info info,
           MPI_Request *request),
          (data, parts, count, type, peer, tag, comm, info, request))
#endif
