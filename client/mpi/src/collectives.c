/* MPI's collective functions: each one's blocking, non-blocking and persistent forms, with int
 * counts and with large ones, from one description. */
#include "call.h"
#include "interpose.h"
#include "persistent.h"
#include "progress.h"
#include "timed.h"
#include "version.h"

#define SPREAD(...) __VA_ARGS__
#define PASTE(a, b, c) a##b##c
#define NAME(prefix, name, suffix) PASTE(prefix, name, suffix)

#define EVEN(buffer, elements, datatype) (&(struct side){.base = buffer, .count = elements, .type = datatype})
#define LISTED(buffer, elements, starts, ...)                  \
    (&(struct side){.base = buffer,                            \
                    .is_listed = true,                         \
                    .is_wide = sizeof *elements > sizeof(int), \
                    .counts = elements,                        \
                    .displacements = starts,                   \
                    __VA_ARGS__})

/* Expands the function's name first, since the macros of interpose.h would paste it as it is. */
#define DEFINE(form, ...) form(__VA_ARGS__)

#define BLOCKING(name, parameters, arguments, ...)                                \
    INTERPOSE_COLLECTIVE(name, parameters, arguments) {                           \
        int code = offer(#name, &(struct call){.kind = __VA_ARGS__}, comm, NULL); \
        return code == PASS_ON ? TIMED(#name, REAL(name) arguments) : code;       \
    }

/* `offer_it` is offer or offer_persistent. */
#define WITH_REQUEST(name, offer_it, parameters, arguments, ...)                                            \
    INTERPOSE_COLLECTIVE(name, parameters, arguments) {                                                     \
        int code = request ? offer_it(#name, &(struct call){.kind = __VA_ARGS__}, comm, request) : PASS_ON; \
        return code == PASS_ON ? REAL(name) arguments : code;                                               \
    }

/* A function that MPI always runs. */
#define PASSED(name, has_request, parameters, arguments) \
    INTERPOSE_COLLECTIVE(name, parameters, arguments) {  \
        count_passed(#name, NEIGHBOURHOOD);              \
        if (has_request) add_work();                     \
        return TIMED(#name, REAL(name) arguments);       \
    }

#if HAS_MPI_4_0
#define PERSISTENT_NAME(name) NAME(MPI_, name##_init, SUFFIX)
#elif HAS_MPIX_PERSISTENT
#define PERSISTENT_NAME(name) NAME(MPIX_, name##_init, SUFFIX)
#endif

#ifdef PERSISTENT_NAME
#define PERSISTENT_FORM(form, name, detail, parameters, arguments, ...)                                   \
    DEFINE(form, PERSISTENT_NAME(name), detail, (SPREAD parameters, MPI_Info info, MPI_Request *request), \
           (SPREAD arguments, info, request), ##__VA_ARGS__)
#else
#define PERSISTENT_FORM(...)
#endif

/* The arguments after `arguments` fill a struct call. */
#define COLLECTIVE(name, posting, parameters, arguments, ...)                                           \
    DEFINE(BLOCKING, NAME(MPI_, name, SUFFIX), parameters, arguments, __VA_ARGS__)                      \
    DEFINE(WITH_REQUEST, NAME(MPI_, posting, SUFFIX), offer, (SPREAD parameters, MPI_Request *request), \
           (SPREAD arguments, request), __VA_ARGS__)                                                    \
    PERSISTENT_FORM(WITH_REQUEST, name, offer_persistent, parameters, arguments, __VA_ARGS__)

#define NEIGHBOURLY(name, posting, parameters, arguments)                                        \
    DEFINE(PASSED, NAME(MPI_, name, SUFFIX), false, parameters, arguments)                       \
    DEFINE(PASSED, NAME(MPI_, posting, SUFFIX), true, (SPREAD parameters, MPI_Request *request), \
           (SPREAD arguments, request))                                                          \
    PERSISTENT_FORM(PASSED, name, true, parameters, arguments)

#define SUFFIX
#define COUNT int
#define DISPLACEMENT int
COLLECTIVE(Barrier, Ibarrier, (MPI_Comm comm), (comm), BARRIER)
#include "collectives.inc"

#if HAS_LARGE_COUNTS
#undef SUFFIX
#undef COUNT
#undef DISPLACEMENT
#define SUFFIX _c
#define COUNT MPI_Count
#define DISPLACEMENT MPI_Aint
#include "collectives.inc"
#endif
