/* MPI_Wait, MPI_Test and their relatives, on any mix of our requests and MPI's.
 *
 * Each settles ours and then asks MPI, which also keeps MPI moving for a program that polls. A
 * failed request of ours is reported alone; the others stay for the next call. */
#include "interpose.h"
#include "persistent.h"
#include "progress.h"
#include "request.h"
#include "timed.h"
#include "version.h"

/* MPI_Request_get_status and its relatives leave their requests be. */
enum { KEEP, CONSUME };

static int fail_one(const MPI_Request *handle, bool consume) {
    MPI_Comm comm;
    int code = request_error((MPI_Request *)handle, consume, &comm);
    return raise_error(comm, code);
}

static int fail_any(const MPI_Request handles[], int failed, bool consume, int *index, int *flag) {
    *index = failed;
    *flag = true;
    return fail_one(&handles[failed], consume);
}

static int fail_in_status(const MPI_Request *handle, bool consume, MPI_Status statuses[], int place) {
    MPI_Comm comm;
    int code = request_error((MPI_Request *)handle, consume, &comm);
    if (statuses != MPI_STATUSES_IGNORE) statuses[place].MPI_ERROR = code;
    raise_error(comm, code);
    return MPI_ERR_IN_STATUS;
}

static int fail_some(const MPI_Request handles[], int failed, bool consume, int *completed, int indices[],
                     MPI_Status statuses[]) {
    *completed = 1;
    indices[0] = failed;
    return fail_in_status(&handles[failed], consume, statuses, 0);
}

static int fail_all(int count, const MPI_Request handles[], int failed, bool consume, int *flag,
                    MPI_Status statuses[]) {
    *flag = true;
    for (int index = 0; index < count; index++) {
        bool is_left = index != failed && handles[index] != MPI_REQUEST_NULL;
        if (statuses != MPI_STATUSES_IGNORE) statuses[index].MPI_ERROR = is_left ? MPI_ERR_PENDING : MPI_SUCCESS;
        if (is_left) *flag = false;
    }
    return fail_in_status(&handles[failed], consume, statuses, failed);
}

static int count_live(int count, const MPI_Request handles[]) {
    int live = 0;
    for (int index = 0; handles && index < count; index++) live += handles[index] != MPI_REQUEST_NULL;
    return live;
}

/* A program may call the others so often that they would fill a trace. */
#define IS_WAIT(name) (name[sizeof "MPI"] == 'W')

/* Starts the definition of a function on `count` handles. In its body, each persistent collective's handle is that
 * of the run which is under way. */
#define COMPLETION(name, count, handles, parameters, arguments)               \
    static int own_##name parameters;                                         \
    INTERPOSE(name, parameters, arguments) {                                  \
        struct persistent *swapped = swap_in(count, (MPI_Request *)handles);  \
        int live = count_live(count, handles);                                \
        int code = TIMED(IS_WAIT(#name) ? #name : NULL, own_##name arguments); \
        if ((live -= count_live(count, handles)) > 0) remove_work(live);      \
        swap_out(swapped);                                                    \
        return code;                                                          \
    }                                                                         \
    static int own_##name parameters

COMPLETION(MPI_Wait, 1, handle, (MPI_Request *handle, MPI_Status *status), (handle, status)) {
    return settle_requests(1, handle, true).failed < 0 ? REAL(MPI_Wait)(handle, status) : fail_one(handle, CONSUME);
}

COMPLETION(MPI_Test, 1, handle, (MPI_Request *handle, int *flag, MPI_Status *status), (handle, flag, status)) {
    if (settle_requests(1, handle, false).failed < 0) return REAL(MPI_Test)(handle, flag, status);
    *flag = true;
    return fail_one(handle, CONSUME);
}

COMPLETION(MPI_Waitall, count, handles, (int count, MPI_Request handles[], MPI_Status statuses[]),
           (count, handles, statuses)) {
    int failed = settle_requests(count, handles, true).failed, flag;
    return failed < 0 ? REAL(MPI_Waitall)(count, handles, statuses)
                      : fail_all(count, handles, failed, CONSUME, &flag, statuses);
}

COMPLETION(MPI_Testall, count, handles, (int count, MPI_Request handles[], int *flag, MPI_Status statuses[]),
           (count, handles, flag, statuses)) {
    int failed = settle_requests(count, handles, false).failed;
    return failed < 0 ? REAL(MPI_Testall)(count, handles, flag, statuses)
                      : fail_all(count, handles, failed, CONSUME, flag, statuses);
}

COMPLETION(MPI_Testany, count, handles, (int count, MPI_Request handles[], int *index, int *flag, MPI_Status *status),
           (count, handles, index, flag, status)) {
    int failed = settle_requests(count, handles, false).failed;
    return failed < 0 ? REAL(MPI_Testany)(count, handles, index, flag, status)
                      : fail_any(handles, failed, CONSUME, index, flag);
}

COMPLETION(MPI_Testsome, count, handles,
           (int count, MPI_Request handles[], int *completed, int indices[], MPI_Status statuses[]),
           (count, handles, completed, indices, statuses)) {
    int failed = settle_requests(count, handles, false).failed;
    return failed < 0 ? REAL(MPI_Testsome)(count, handles, completed, indices, statuses)
                      : fail_some(handles, failed, CONSUME, completed, indices, statuses);
}

/* Neither library can sleep for the other's requests, so while any of ours is pending these two look at both in turn. */

COMPLETION(MPI_Waitany, count, handles, (int count, MPI_Request handles[], int *index, MPI_Status *status),
           (count, handles, index, status)) {
    begin_pausing();
    for (int flag;; pause_wait()) {
        struct settled settled = settle_requests(count, handles, false);
        if (settled.failed >= 0) return fail_any(handles, settled.failed, CONSUME, index, &flag);
        if (!settled.pending) return REAL(MPI_Waitany)(count, handles, index, status);
        int code = REAL(MPI_Testany)(count, handles, index, &flag, status);
        if (code != MPI_SUCCESS || flag) return code;
    }
}

COMPLETION(MPI_Waitsome, count, handles,
           (int count, MPI_Request handles[], int *completed, int indices[], MPI_Status statuses[]),
           (count, handles, completed, indices, statuses)) {
    for (begin_pausing();; pause_wait()) {
        struct settled settled = settle_requests(count, handles, false);
        if (settled.failed >= 0) return fail_some(handles, settled.failed, CONSUME, completed, indices, statuses);
        if (!settled.pending) return REAL(MPI_Waitsome)(count, handles, completed, indices, statuses);
        int code = REAL(MPI_Testsome)(count, handles, completed, indices, statuses);
        if (code != MPI_SUCCESS || *completed != 0) return code;
    }
}

INTERPOSE(MPI_Request_free, (MPI_Request *handle), (handle)) {
    if (free_persistent(handle)) return MPI_SUCCESS;
    int code = orphan_request(handle) ? MPI_SUCCESS : REAL(MPI_Request_free)(handle);
    remove_work(1);
    return code;
}

INTERPOSE(MPI_Request_get_status, (MPI_Request handle, int *flag, MPI_Status *status), (handle, flag, status)) {
    handle = current_run(handle);
    if (settle_requests(1, &handle, false).failed < 0) return REAL(MPI_Request_get_status)(handle, flag, status);
    *flag = true;
    return fail_one(&handle, KEEP);
}

#if HAS_MPI_4_1
COMPLETION(MPI_Request_get_status_all, count, handles,
           (int count, const MPI_Request handles[], int *flag, MPI_Status statuses[]),
           (count, handles, flag, statuses)) {
    int failed = settle_requests(count, handles, false).failed;
    return failed < 0 ? REAL(MPI_Request_get_status_all)(count, handles, flag, statuses)
                      : fail_all(count, handles, failed, KEEP, flag, statuses);
}

COMPLETION(MPI_Request_get_status_any, count, handles,
           (int count, const MPI_Request handles[], int *index, int *flag, MPI_Status *status),
           (count, handles, index, flag, status)) {
    int failed = settle_requests(count, handles, false).failed;
    return failed < 0 ? REAL(MPI_Request_get_status_any)(count, handles, index, flag, status)
                      : fail_any(handles, failed, KEEP, index, flag);
}

COMPLETION(MPI_Request_get_status_some, count, handles,
           (int count, const MPI_Request handles[], int *completed, int indices[], MPI_Status statuses[]),
           (count, handles, completed, indices, statuses)) {
    int failed = settle_requests(count, handles, false).failed;
    return failed < 0 ? REAL(MPI_Request_get_status_some)(count, handles, completed, indices, statuses)
                      : fail_some(handles, failed, KEEP, completed, indices, statuses);
}
#endif
