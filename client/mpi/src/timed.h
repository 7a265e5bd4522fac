/* Tells Muster of the time that this rank spends in calls which MPI itself carries. A delay spreads through them, so
 * without it `muster status` could not tell a late rank from those that it has held up. */
#pragma once

#include "communicator.h"

/* Evaluates `call`, which shows in a trace unless `name` is NULL. */
#define TIMED(name, call)                                                     \
    ({                                                                        \
        muster_foreign_call timed = muster_enter_foreign(joined_world, name); \
        int timed_code = call;                                                \
        muster_leave_foreign(joined_world, timed);                            \
        timed_code;                                                           \
    })
