/* The preload's own threads, which never call MPI. */
#pragma once

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>

/* Signals stay with the program's threads. */
static inline bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, former;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &former);
    bool started = pthread_create(thread, NULL, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &former, NULL);
    return started;
}
