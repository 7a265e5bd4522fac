/* Registers the routines. R code knows r_name as C_name. */
#include <R_ext/Rdynload.h>
#include <R_ext/Visibility.h>

#include "package.h"

#define ROUTINE(name, arguments) {#name, (DL_FUNC)(void (*)(void))r_##name, arguments}

static const R_CallMethodDef ROUTINES[] = {
    ROUTINE(init, 7),      ROUTINE(describe, 1),  ROUTINE(subgroup, 2), ROUTINE(split, 3),      ROUTINE(shrink, 1),
    ROUTINE(abort, 1),     ROUTINE(close, 1),     ROUTINE(pieces, 2),   ROUTINE(length, 1),     ROUTINE(flags, 2),
    ROUTINE(barrier, 1),   ROUTINE(broadcast, 5), ROUTINE(gather, 4),   ROUTINE(allgather, 3),  ROUTINE(scatter, 6),
    ROUTINE(alltoall, 4),  ROUTINE(send, 4),      ROUTINE(recv, 5),     ROUTINE(flagged_na, 3), ROUTINE(reduce, 5),
    ROUTINE(delta, 7),     ROUTINE(increment, 1), ROUTINE(ready, 3),    ROUTINE(wait_for, 3),   ROUTINE(wait, 2),
    ROUTINE(count_refusal, 1),
    {NULL, NULL, 0},
};

attribute_visible void R_init_muster(DllInfo *library) {
    R_registerRoutines(library, NULL, ROUTINES, NULL, NULL);
    R_useDynamicSymbols(library, FALSE);
    R_forceSymbols(library, TRUE);
    prepare_conditions();
}
