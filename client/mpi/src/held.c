#include "held.h"

#include "handle.h"
#include "interpose.h"
#include "memory.h"

struct held {
    struct entry entry;
    size_t holders;
    bool is_freed;
};

/* No datatype has the same handle as an operator. Here the lock guards what the table holds too. */
static struct table table = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void hold(uintptr_t handle) {
    pthread_mutex_lock(&table.lock);
    struct entry **link = table_link(&table, handle);
    struct held *held = (struct held *)*link;
    if (!held) {
        held = allocate(sizeof *held);
        *held = (struct held){.entry.key = handle};
        *link = &held->entry;
    }
    held->holders++;
    pthread_mutex_unlock(&table.lock);
}

/* Returns whether the object is now to be freed. */
static bool release(uintptr_t handle) {
    pthread_mutex_lock(&table.lock);
    struct entry **link = table_link(&table, handle);
    struct held *held = (struct held *)*link;
    bool is_last = --held->holders == 0, is_due = is_last && held->is_freed;
    if (is_last) *link = held->entry.next;
    pthread_mutex_unlock(&table.lock);
    if (is_last) free(held);
    return is_due;
}

/* Returns whether the object is held, and so will be freed later. */
static bool put_off(uintptr_t handle) {
    pthread_mutex_lock(&table.lock);
    struct held *held = (struct held *)*table_link(&table, handle);
    if (held) held->is_freed = true;
    pthread_mutex_unlock(&table.lock);
    return held;
}

void hold_type(MPI_Datatype type) { hold((uintptr_t)type); }

void release_type(MPI_Datatype type) {
    if (release((uintptr_t)type)) REAL(MPI_Type_free)(&type);
}

void hold_op(MPI_Op op) { hold((uintptr_t)op); }

void release_op(MPI_Op op) {
    if (release((uintptr_t)op)) REAL(MPI_Op_free)(&op);
}

INTERPOSE(MPI_Type_free, (MPI_Datatype *type), (type)) {
    if (!type || !put_off((uintptr_t)*type)) return REAL(MPI_Type_free)(type);
    *type = MPI_DATATYPE_NULL;
    return MPI_SUCCESS;
}

INTERPOSE(MPI_Op_free, (MPI_Op *op), (op)) {
    if (!op || !put_off((uintptr_t)*op)) return REAL(MPI_Op_free)(op);
    *op = MPI_OP_NULL;
    return MPI_SUCCESS;
}
