/* A rank of the jobs that `recovery` measures. It makes 8-byte allreduces until one fails, shrinks, and prints the
 * instant at which its next has finished. Then it times `agree`, and a `grow` that finds nobody.
 *
 * It prints lines of WORD RANK NUMBER..., and stays until stdin ends. Instants are on the monotonic clock.
 */
#include <muster.h>
#include <poll.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { LIFETIME_S = 60, WARM_CALLS = 200, TIMED_CALLS = 20 };

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static void expect(int right, const char *otherwise) {
    if (right) return;
    fprintf(stderr, "%s\n", otherwise);
    _exit(1);
}

static void must(muster_status status) { expect(status == MUSTER_OK, muster_last_error()); }

static muster_status count_ranks(const muster_group *group) {
    double ranks = 1;
    muster_status status = muster_allreduce(group, &ranks, &ranks, 1, MUSTER_F64, MUSTER_SUM);
    expect(status != MUSTER_OK || ranks == muster_size(group), "WRONG RESULT");
    return status;
}

int main(void) {
    muster_group *group, *same;
    muster_status status;
    int agreed;
    alarm(LIFETIME_S);
    setvbuf(stdout, NULL, _IOLBF, 0);
    must(muster_init(&group));
    int rank = muster_rank(group);
    for (int call = 0; (status = count_ranks(group)) == MUSTER_OK; call++)
        if (call == WARM_CALLS) printf("ready %d\n", rank);
    /* The rank whose daemon was killed has no more to say. */
    if (status == MUSTER_ERR_DAEMON_LOST) return 0;
    while (status == MUSTER_ERR_RANK_FAILED) {
        must(muster_shrink(group, &group));
        status = count_ranks(group);
    }
    must(status);
    double recovered = now();

    must(muster_barrier(group));
    double start = now();
    for (int call = 0; call < TIMED_CALLS; call++) must(muster_agree(group, 1, &agreed));
    double middle = now();
    for (int call = 0; call < TIMED_CALLS; call++) must(muster_grow(group, 0, &same)), must(muster_group_free(same));
    printf("recovered %d %f %d %f %f\n", rank, recovered, muster_size(group), (middle - start) / TIMED_CALLS,
           (now() - middle) / TIMED_CALLS);
    struct pollfd input = {.fd = STDIN_FILENO};
    poll(&input, 1, -1);
    return 0;
}
