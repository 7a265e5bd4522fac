/* What the tests of the preload share. Each counts the calls that Muster should handle and pass
 * on, and rank 0 prints the report that it expects. */
#pragma once

#include <mpi.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
#define INIT(name) MPI_##name##_init
#else
#include <mpi-ext.h>
#define INIT(name) MPIX_##name##_init
#endif
#define MPI_Alltoallv_c_init MPI_Alltoallv_init_c
#define MPI_Bcast_c_init MPI_Bcast_init_c
#define MPI_Reduce_scatter_c_init MPI_Reduce_scatter_init_c

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

enum { MAX_RANKS = 8 };

extern int world_rank, world_size;
extern atomic_int handled, passed;
/* Printed with a failure. */
extern _Thread_local char context[200];

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
void fail(const char *file, int line, const char *what);

#define HANDLED(call) CHECK(((void)++handled, call) == MPI_SUCCESS)
#define PASSED(call) CHECK(((void)++passed, call) == MPI_SUCCESS)

/* Waits for one of MPI's own requests without hogging a core. */
void await_reference(MPI_Request *request);

/* A buffer that MPI fills through PMPI, and its twin that Muster fills. */
extern char *expected, *actual, *given;
enum { ROOM = 8 << 20 };

/* Gives the first `bytes` of the twins one fresh pattern, and those of `given` another. */
void scramble(size_t bytes);

enum form { BLOCKING, POSTED, PERSISTENT, FORMS };
extern enum form form;

/* Runs a collective in MPI and then in Muster, with `out` standing for each one's buffer. All
 * `bytes` must agree, so that a write into a gap shows too. */
#define COMPARE(bytes, name, posting, ...)                                    \
    do {                                                                      \
        RUN_BOTH(name, posting, __VA_ARGS__);                                 \
        if (memcmp(expected, actual, bytes)) fail(__FILE__, __LINE__, #name); \
    } while (0)

#define RUN_BOTH(name, posting, ...)               \
    do {                                           \
        MPI_Request reference;                     \
        char *out = expected;                      \
        PMPI_##posting(__VA_ARGS__, &reference);   \
        await_reference(&reference);               \
        out = actual;                              \
        RUN_IN_MUSTER(name, posting, __VA_ARGS__); \
    } while (0)

#define RUN_IN_MUSTER(name, posting, ...)                                                                \
    do {                                                                                                 \
        MPI_Request request = MPI_REQUEST_NULL;                                                          \
        if (form == BLOCKING) HANDLED(MPI_##name(__VA_ARGS__));                                          \
        if (form == POSTED) HANDLED(MPI_##posting(__VA_ARGS__, &request));                               \
        if (form == PERSISTENT) INIT(name)(__VA_ARGS__, MPI_INFO_NULL, &request), HANDLED(MPI_Start(&request)); \
        MPI_Wait(&request, MPI_STATUS_IGNORE);                                                           \
        if (form == PERSISTENT) MPI_Request_free(&request);                                              \
    } while (0)

void test_movement(void);
void test_reductions(void);
void test_communicators(void);
void test_requests(void);
void test_folds(void);
void test_persistent(void);
void test_pending(void);
void test_groups(void);
void test_errors(void);
void test_spawn(void);
