/* Puts the preload's functions in place of MPI's.
 *
 * The preload sits below MPI's profiling interface: it defines PMPI_X as well as MPI_X. So it sees the calls of
 * profilers, which wrap MPI_X and call PMPI_X, and those of the Fortran bindings, most of which call PMPI_X too. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

/* The value of `lookup`, which is never zero, worked out on first use. Another library's constructor may call MPI
 * before one of ours would have run. */
#define ONCE(type, lookup)                                                                  \
    ({                                                                                      \
        static _Atomic(type) kept;                                                          \
        type value = atomic_load_explicit(&kept, memory_order_relaxed);                     \
        if (__builtin_expect(!value, 0))                                                    \
            atomic_store_explicit(&kept, value = (type)(lookup), memory_order_relaxed);     \
        value;                                                                              \
    })

/* MPI's own function. Within the preload, PMPI_X may be called by name only if the preload does not define it. */
#define REAL(name) ONCE(typeof(&name), find_real("P" #name))

/* Defines MPI_X, which calls a profiler that was loaded after the preload, or else `own`. */
#define ENTRY(name, own, parameters, arguments) \
    int name parameters { return ONCE(typeof(&name), find_later_profiler(#name) ?: (void *)own) arguments; }

/* Starts the definition of a function that all callers reach, by either name. */
#define INTERPOSE(name, parameters, arguments) \
    ENTRY(name, P##name, parameters, arguments) \
    int P##name parameters

/* Starts the definition of a collective. A program that calls PMPI_X itself means to get MPI's, and so does MPI. */
#define INTERPOSE_COLLECTIVE(name, parameters, arguments)                                              \
    static int own_##name parameters;                                                                  \
    ENTRY(name, own_##name, parameters, arguments)                                                     \
    int P##name parameters {                                                                           \
        enum caller caller = classify_caller(__builtin_return_address(0));                             \
        bool is_ours = caller == FORTRAN_BINDING || (caller == PROGRAM && ONCE(int, 1 + is_profiled(#name)) == 2); \
        return (is_ours ? own_##name : REAL(name)) arguments;                                          \
    }                                                                                                  \
    static int own_##name parameters

void *find_real(const char *name);
void *find_later_profiler(const char *name);
/* Whether a profiler wraps the function. Its call cannot be told by the return address, since it may be a tail call. */
bool is_profiled(const char *name);

enum caller { PROGRAM = 1, FORTRAN_BINDING, MPI_ITSELF };
enum caller classify_caller(const void *address);

/* Ends the process, naming the cause, if it has loaded another MPI than the one that the preload was built for. */
void refuse_other_mpi(void);
