/* Tables that are keyed by MPI's handles, which are integers in MPICH and pointers in Open MPI. */
#pragma once

#include <pthread.h>
#include <stdint.h>

/* The handle's place in a table of 2^bits, by Fibonacci hashing. */
#define HANDLE_SLOT(handle, bits) ((unsigned)((uint64_t)(uintptr_t)(handle) * 0x9e3779b97f4a7c15u >> (64 - (bits))))

/* The first member of whatever a table holds. */
struct entry {
    uintptr_t key;
    struct entry *next;
};

enum { BUCKET_BITS = 12 };
struct table {
    pthread_mutex_t lock; /* Guards the chains, and not what they hold. */
    struct entry *buckets[1 << BUCKET_BITS];
};

/* The pointer to the key's entry, or the NULL that ends its chain. The caller holds the lock. */
static inline struct entry **table_link(struct table *table, uintptr_t key) {
    struct entry **link = &table->buckets[HANDLE_SLOT(key, BUCKET_BITS)];
    while (*link && (*link)->key != key) link = &(*link)->next;
    return link;
}

static inline void table_add(struct table *table, uintptr_t key, struct entry *entry) {
    struct entry **bucket = &table->buckets[HANDLE_SLOT(key, BUCKET_BITS)];
    pthread_mutex_lock(&table->lock);
    *entry = (struct entry){key, *bucket};
    *bucket = entry;
    pthread_mutex_unlock(&table->lock);
}

static inline void *table_find(struct table *table, uintptr_t key) {
    pthread_mutex_lock(&table->lock);
    struct entry *entry = *table_link(table, key);
    pthread_mutex_unlock(&table->lock);
    return entry;
}

/* Returns what it has removed, or NULL. */
static inline void *table_remove(struct table *table, uintptr_t key) {
    pthread_mutex_lock(&table->lock);
    struct entry **link = table_link(table, key), *entry = *link;
    if (entry) *link = entry->next;
    pthread_mutex_unlock(&table->lock);
    return entry;
}
