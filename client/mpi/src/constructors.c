/* The functions that make and free intra-communicators. */
#include "communicator.h"
#include "interpose.h"
#include "progress.h"
#include "timed.h"
#include "version.h"

/* MPICH 5 returns success for a call that it has refused, once a user's handler has returned. Such a call is known by
 * its leaving `*made` alone, since no new communicator has its origin's handle. */
#define CONSTRUCTOR(name, origin, descent, parameters, arguments) \
    INTERPOSE(name, parameters, arguments) {                      \
        if (!made) return REAL(name) arguments;                   \
        MPI_Comm former = *made;                                  \
        *made = origin;                                           \
        int code = TIMED(#name, REAL(name) arguments);            \
        if (*made == origin) {                                    \
            if (origin != MPI_COMM_NULL) *made = former;          \
        } else if (code == MPI_SUCCESS) {                         \
            adopt_communicator(*made, origin, descent);           \
            if (descent == POSTED_COPY) add_work();               \
        }                                                         \
        return code;                                              \
    }

#define OF_PARENT(name, parameters, arguments) CONSTRUCTOR(name, parent, CHILD, parameters, arguments)

OF_PARENT(MPI_Comm_dup, (MPI_Comm parent, MPI_Comm *made), (parent, made))
OF_PARENT(MPI_Comm_dup_with_info, (MPI_Comm parent, MPI_Info info, MPI_Comm *made), (parent, info, made))
OF_PARENT(MPI_Comm_create, (MPI_Comm parent, MPI_Group group, MPI_Comm *made), (parent, group, made))
OF_PARENT(MPI_Comm_split, (MPI_Comm parent, int color, int key, MPI_Comm *made), (parent, color, key, made))
OF_PARENT(MPI_Comm_split_type, (MPI_Comm parent, int type, int key, MPI_Info info, MPI_Comm *made),
          (parent, type, key, info, made))
OF_PARENT(MPI_Cart_create,
          (MPI_Comm parent, int dimensions, const int sizes[], const int periods[], int reorder, MPI_Comm *made),
          (parent, dimensions, sizes, periods, reorder, made))
OF_PARENT(MPI_Cart_sub, (MPI_Comm parent, const int kept[], MPI_Comm *made), (parent, kept, made))
OF_PARENT(MPI_Graph_create,
          (MPI_Comm parent, int nodes, const int index[], const int edges[], int reorder, MPI_Comm *made),
          (parent, nodes, index, edges, reorder, made))
OF_PARENT(MPI_Dist_graph_create,
          (MPI_Comm parent, int count, const int sources[], const int degrees[], const int destinations[],
           const int weights[], MPI_Info info, int reorder, MPI_Comm *made),
          (parent, count, sources, degrees, destinations, weights, info, reorder, made))
OF_PARENT(MPI_Dist_graph_create_adjacent,
          (MPI_Comm parent, int in_degree, const int sources[], const int in_weights[], int out_degree,
           const int destinations[], const int out_weights[], MPI_Info info, int reorder, MPI_Comm *made),
          (parent, in_degree, sources, in_weights, out_degree, destinations, out_weights, info, reorder, made))

CONSTRUCTOR(MPI_Comm_create_group, parent, UNRELATED, (MPI_Comm parent, MPI_Group group, int tag, MPI_Comm *made),
            (parent, group, tag, made))
CONSTRUCTOR(MPI_Intercomm_merge, inter, UNRELATED, (MPI_Comm inter, int high, MPI_Comm *made), (inter, high, made))

/* Both MPIs give the handle at once, and their Fortran bindings rely on that. */
CONSTRUCTOR(MPI_Comm_idup, parent, POSTED_COPY, (MPI_Comm parent, MPI_Comm *made, MPI_Request *request),
            (parent, made, request))

#if HAS_MPI_4_0
CONSTRUCTOR(MPI_Comm_idup_with_info, parent, POSTED_COPY,
            (MPI_Comm parent, MPI_Info info, MPI_Comm *made, MPI_Request *request), (parent, info, made, request))
CONSTRUCTOR(MPI_Comm_create_from_group, MPI_COMM_NULL, UNRELATED,
            (MPI_Group group, const char *tag, MPI_Info info, MPI_Errhandler handler, MPI_Comm *made),
            (group, tag, info, handler, made))
#endif

#if HAS_ULFM || defined MPICH_VERSION
CONSTRUCTOR(MPIX_Comm_shrink, parent, SURVIVORS, (MPI_Comm parent, MPI_Comm *made), (parent, made))
#endif

INTERPOSE(MPI_Comm_free, (MPI_Comm *comm), (comm)) { return free_communicator(comm, REAL(MPI_Comm_free)); }

INTERPOSE(MPI_Comm_disconnect, (MPI_Comm *comm), (comm)) { return free_communicator(comm, REAL(MPI_Comm_disconnect)); }
