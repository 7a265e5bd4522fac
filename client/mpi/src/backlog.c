#include "backlog.h"

#include <string.h>

#include "progress.h"
#include "submit.h"
#include "thread.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void run_backlog(struct communicator *on) {
    for (struct deferred *deferred = on->backlog, *next; deferred; deferred = next) {
        deferred->status = submit(deferred->operation, NULL);
        deferred->message = deferred->status == MUSTER_OK ? NULL : strdup(muster_last_error());
        pthread_mutex_lock(&lock);
        on->backlog = next = deferred->next;
        pthread_mutex_unlock(&lock);
        deferred->is_done = true;
    }
}

static void *work(void *on) {
    waiting.avoids_mpi = true;
    run_backlog(on);
    return NULL;
}

void defer(struct deferred *deferred, const struct operation *operation) {
    struct communicator *on = operation->on;
    *deferred = (struct deferred){.operation = operation};
    pthread_mutex_lock(&lock);
    bool is_first = !on->backlog;
    if (is_first)
        on->backlog = deferred;
    else
        on->last_deferred->next = deferred;
    on->last_deferred = deferred;
    pthread_mutex_unlock(&lock);
    if (!is_first) return;
    pthread_t thread;
    if (start_thread(&thread, work, on)) {
        pthread_detach(thread);
        return;
    }
    /* Without a thread, waiting is the lesser evil. */
    begin_wait(comm_of(on));
    run_backlog(on);
}

void await_backlog(struct communicator *on) {
    for (begin_pausing(); has_backlog(on); pause_wait()) check_not_revoked(on);
}
