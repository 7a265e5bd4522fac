/* Mistakes and failures, on three ranks. */
#include <pthread.h>

#include "check.h"

static int rank, idle_calls, idle_limit = -1;

static int idle(void *calls) { return ++*(int *)calls != idle_limit; }

static void a_rank_with_no_daemon_is_told_what_to_start(void) {
    muster_options *options;
    muster_group *world = (muster_group *)&options;
    char text[4];
    REFUSED(muster_options_new(NULL, 0, 1, &options), "job");
    REFUSED(muster_options_new("\xff", 0, 1, &options), "UTF-8");
    REFUSED(muster_options_new("lost", -1, 1, &options), "rank");
    REFUSED(muster_options_set_token(NULL, ""), "options");
    REFUSED(muster_init(NULL), "world");
    REFUSED(muster_init_with(NULL, &world), "options");
    REFUSED(muster_default_socket(text, sizeof text), "capacity");
    OK(muster_options_new("lost", 0, 1, &options));
    REFUSED(muster_options_set_socket(options, NULL), "path");
    OK(muster_options_set_socket(options, "absent.sock"));
    FAILS(muster_init_with(options, &world), MUSTER_ERR_NO_DAEMON, "muster daemon");
    CHECK(!world);
    FAILS(muster_daemon_address("absent.sock", text, sizeof text), MUSTER_ERR_NO_DAEMON, "absent.sock");
    muster_options_free(options);
}

static void *has_no_error(void *unused) {
    CHECK(!muster_last_error()[0] && muster_last_error_ranks(NULL, 0) == 0);
    return unused;
}

static void a_mistake_is_refused_and_has_no_effect(muster_group *world) {
    int x[6] = {0};
    muster_request *request = (muster_request *)x;
    muster_group *made;
    CHECK(muster_rank(NULL) == -1 && muster_size(NULL) == -1);
    REFUSED(muster_barrier(NULL), "group");
    REFUSED(muster_ibarrier(world, NULL), "request");
    REFUSED(muster_allreduce(world, NULL, x, 1, MUSTER_I32, MUSTER_SUM), "input");
    REFUSED(muster_allreduce(world, x, NULL, 1, MUSTER_I32, MUSTER_SUM), "output");
    REFUSED(muster_allreduce(world, x, x + 1, 2, MUSTER_I32, MUSTER_SUM), "overlap");
    REFUSED(muster_allreduce(world, x, x, UINT64_MAX, MUSTER_I32, MUSTER_SUM), "input");
    REFUSED(muster_allreduce(world, x, x, 1, 0, MUSTER_SUM), "dtype");
    REFUSED(muster_allreduce(world, x, x, 1, 256 + MUSTER_I32, MUSTER_SUM), "dtype");
    REFUSED(muster_allreduce(world, x, x, 1, MUSTER_F32, MUSTER_BAND), "reduction");
    REFUSED(muster_iallreduce(world, x, x, 1, MUSTER_I32, -1, &request), "reduction");
    CHECK(!request);
    REFUSED(muster_broadcast(world, x, 1, MUSTER_I32, -1), "root");
    REFUSED(muster_broadcast(world, x, 1, MUSTER_I32, 3), "root");
    REFUSED(muster_allgatherv(world, x, 1, x + 1, NULL, NULL, MUSTER_I32), "counts");
    REFUSED(muster_reduce_scatterv(world, x, x, NULL, MUSTER_I32, MUSTER_SUM), "counts");
    REFUSED(muster_send(world, x, 1, MUSTER_I32, MUSTER_ANY, 0), "dest");
    REFUSED(muster_recv(world, x, 1, MUSTER_I32, 0, -2, NULL), "tag");
    REFUSED(muster_wait(NULL, NULL), "request");
    REFUSED(muster_test(&request, NULL, NULL), "finished");
    REFUSED(muster_subgroup(world, NULL, 1, &made), "ranks");
    REFUSED(muster_subgroup(world, x, -1, &made), "count");
    REFUSED(muster_subgroup(world, x, 2, &made), "twice");
    REFUSED(muster_group_nodes(world, NULL), "nodes");
    REFUSED(muster_group_free(world), "muster_finalize");
    REFUSED(muster_finalize(NULL), "world");
    REFUSED(muster_alloc(world, 1, NULL), "memory");
    REFUSED(muster_free(x), "muster_alloc");
    void *memory;
    CHECK(muster_alloc(world, SIZE_MAX, &memory) == MUSTER_ERR_LIMIT && !memory);
    OK(muster_free(NULL));
    OK(muster_group_free(NULL));
    muster_request_free(NULL);
    muster_options_free(NULL);

    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, has_no_error, NULL) && !pthread_join(thread, NULL));
    OK(muster_allreduce(world, NULL, NULL, 0, MUSTER_I32, MUSTER_SUM));
}

/* The names in the library's messages come from the Rust enums that the header's numbers stand for. */
static void the_headers_numbers_are_the_librarys(muster_group *world) {
#define NAMED(dtype, reduction, words) REFUSED(muster_allreduce(world, NULL, NULL, 0, dtype, reduction), words)
    NAMED(MUSTER_BOOL, MUSTER_AVG, "avg needs numbers, not bool");
    NAMED(MUSTER_F16, MUSTER_LAND, "land needs integers or bool, not f16");
    NAMED(MUSTER_BF16, MUSTER_LXOR, "lxor needs integers or bool, not bf16");
    NAMED(MUSTER_F64, MUSTER_BXOR, "bxor needs integers or bool, not f64");
    NAMED(MUSTER_COMPLEX_F32, MUSTER_MINLOC, "minloc needs values that have an order, not complex_f32");
    NAMED(MUSTER_COMPLEX_F64, MUSTER_MAX, "max needs values that have an order, not complex_f64");
}

static void a_wait_can_be_stopped_and_taken_up_again(muster_group *world) {
    muster_group *side;
    muster_request *request;
    int finished = 1;
    OK(muster_duplicate(world, &side));
    if (rank == 0) {
        OK(muster_ibarrier(side, &request));
        OK(muster_wait_timeout(&request, 5, &finished, NULL));
        CHECK(!finished && request);
        idle_limit = idle_calls + 3;
        FAILS(muster_wait(&request, NULL), MUSTER_ERR_INTERRUPTED, "goes on");
        CHECK(request && idle_calls == idle_limit);
    }
    OK(muster_barrier(world));
    if (rank != 0) OK(muster_ibarrier(side, &request));
    REFUSED(muster_finalize(side), "muster_group_free");
    OK(muster_group_free(side));
    OK(muster_wait(&request, NULL));
}

static void an_abort_or_a_mismatch_fails_only_its_group(muster_group *world) {
    muster_group *aborted, *confused;
    int x[3] = {0};
    OK(muster_duplicate(world, &aborted));
    OK(muster_duplicate(world, &confused));
    if (rank == 1) OK(muster_abort(aborted));
    CHECK(muster_barrier(aborted) == MUSTER_ERR_ABORTED);
    FAILS(muster_allreduce(confused, x, x, 1 + rank, MUSTER_I32, MUSTER_SUM), MUSTER_ERR_MISMATCH, "x i32");
    OK(muster_barrier(world));
    OK(muster_group_free(aborted));
    CHECK(muster_group_free(confused) == MUSTER_ERR_MISMATCH);
}

static void a_collective_that_one_rank_alone_had_refused_fails_the_next(muster_group *world) {
    muster_group *shifted;
    int x = 1;
    OK(muster_duplicate(world, &shifted));
    if (rank == 0) REFUSED(muster_allreduce(shifted, &x, &x, 1, 0, MUSTER_SUM), "dtype");
    FAILS(muster_allreduce(shifted, &x, &x, 1, MUSTER_I32, MUSTER_SUM), MUSTER_ERR_MISMATCH, "refused");
    OK(muster_barrier(world));
    muster_group_free(shifted);

    muster_group *part;
    OK(muster_duplicate(world, &shifted));
    if (rank == 0) REFUSED(muster_split(shifted, 0, 0, NULL), "group");
    FAILS(muster_split(shifted, 0, 0, &part), MUSTER_ERR_MISMATCH, "refused");
    OK(muster_barrier(world));
    muster_group_free(shifted);
}

static void freeing_memory_under_a_receive_is_put_off(muster_group *world) {
    enum { BYTES = 4096 };
    char *old, *fresh, sent[BYTES];
    muster_request *request;
    OK(muster_alloc(world, BYTES, (void **)&old));
    OK(muster_irecv(world, old, BYTES, MUSTER_U8, rank, 0, &request));
    muster_request_free(request);
    OK(muster_free(old));
    OK(muster_alloc(world, BYTES, (void **)&fresh));
    OK(muster_send(world, memset(sent, 7, BYTES), BYTES, MUSTER_U8, rank, 0));
    OK(muster_send(world, sent, 1, MUSTER_U8, rank, 1));
    OK(muster_recv(world, sent, 1, MUSTER_U8, rank, 1, NULL));
    CHECK(fresh != old && !memchr(fresh, 7, BYTES));
    OK(muster_free(fresh));
}

static void a_deadline_names_the_missing_rank(muster_group *world) {
    muster_options *options;
    muster_group *hasty;
    char job[200];
    int missing[2] = {-1, -1};
    snprintf(job, sizeof job, "%s-hasty", getenv("MUSTER_JOB"));
    OK(muster_options_new(job, rank, 3, &options));
    OK(muster_options_set_timeout_ms(options, 2000));
    OK(muster_options_set_token(options, "secret"));
    OK(muster_options_set_algorithm(options, ""));
    OK(muster_options_set_reproducible(options, 1));
    OK(muster_options_set_arena_size(options, 64 << 20));
    OK(muster_init_with(options, &hasty));
    muster_options_free(options);
    void *memory;
    CHECK(muster_alloc(hasty, 128 << 20, &memory) == MUSTER_ERR_LIMIT);
    if (rank != 1) {
        CHECK(muster_barrier(hasty) == MUSTER_ERR_TIMEOUT);
        CHECK(muster_last_error_ranks(missing, 2) == 1 && missing[0] == 1 && missing[1] == -1);
    }
    OK(muster_barrier(world));
    muster_finalize(hasty);
}

/* Rank 2 exits at once and never finalises. Its broadcast must still arrive, and the others go on. */
static void exiting_leaves_in_good_order(muster_group *world) {
    muster_request *request;
    int news = rank == 2 ? 77 : 0, failed;
    muster_group *side;
    OK(muster_duplicate(world, &side));
    if (rank == 2) {
        OK(muster_ibroadcast(world, &news, 1, MUSTER_I32, 2, &request));
        exit(0);
    }
    FAILS(muster_barrier(side), MUSTER_ERR_RANK_FAILED, "left");
    CHECK(muster_last_error_ranks(&failed, 1) >= 1);
    OK(muster_broadcast(world, &news, 1, MUSTER_I32, 2));
    CHECK(news == 77);

    muster_group *survivors;
    OK(muster_shrink(side, &survivors));
    OK(muster_allreduce(survivors, &news, &news, 1, MUSTER_I32, MUSTER_SUM));
    CHECK(muster_size(survivors) == 2 && news == 2 * 77);
}

int main(void) {
    muster_options *options;
    muster_group *world;
    CHECK(strchr(muster_version(), '.'));
    a_rank_with_no_daemon_is_told_what_to_start();
    OK(muster_options_from_env(&options));
    OK(muster_options_set_idle(options, idle, &idle_calls));
    OK(muster_init_with(options, &world));
    muster_options_free(options);
    rank = muster_rank(world);
    CHECK(muster_size(world) == 3);

    a_mistake_is_refused_and_has_no_effect(world);
    the_headers_numbers_are_the_librarys(world);
    a_wait_can_be_stopped_and_taken_up_again(world);
    an_abort_or_a_mismatch_fails_only_its_group(world);
    a_collective_that_one_rank_alone_had_refused_fails_the_next(world);
    freeing_memory_under_a_receive_is_put_off(world);
    a_deadline_names_the_missing_rank(world);
    exiting_leaves_in_good_order(world);
    return 0;
}
