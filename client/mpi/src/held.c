#include "held.h"

#include <pthread.h>

#include "handle.h"
#include "interpose.h"
#include "memory.h"

struct held {
    uintptr_t handle;
    size_t holders;
    bool is_freed;
    struct held *next;
};

/* No datatype has the same handle as an operator. */
enum { BUCKET_BITS = 8 };
static struct held *buckets[1 << BUCKET_BITS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct held **link_to(uintptr_t handle) {
    struct held **link = &buckets[HANDLE_SLOT(handle, BUCKET_BITS)];
    while (*link && (*link)->handle != handle) link = &(*link)->next;
    return link;
}

static void hold(uintptr_t handle) {
    pthread_mutex_lock(&lock);
    struct held **link = link_to(handle);
    if (!*link) *(*link = allocate(sizeof **link)) = (struct held){.handle = handle};
    (*link)->holders++;
    pthread_mutex_unlock(&lock);
}

/* Returns whether the object is now to be freed. */
static bool release(uintptr_t handle) {
    pthread_mutex_lock(&lock);
    struct held **link = link_to(handle), *held = *link;
    bool is_last = --held->holders == 0, is_due = is_last && held->is_freed;
    if (is_last) *link = held->next;
    pthread_mutex_unlock(&lock);
    if (is_last) free(held);
    return is_due;
}

/* Returns whether the object is held, and so will be freed later. */
static bool put_off(uintptr_t handle) {
    pthread_mutex_lock(&lock);
    struct held *held = *link_to(handle);
    if (held) held->is_freed = true;
    pthread_mutex_unlock(&lock);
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
