/* Two ranks agree, and take in a newcomer that rank 0 starts. */
#define _POSIX_C_SOURCE 200809L
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static void all_take_part(const muster_group *group, int size) {
    int sum = muster_rank(group) + 1;
    OK(muster_allreduce(group, &sum, &sum, 1, MUSTER_I32, MUSTER_SUM));
    CHECK(muster_size(group) == size && sum == size * (size + 1) / 2);
}

static void be_a_newcomer(void) {
    muster_options *options;
    muster_group *world;
    OK(muster_options_from_env(&options));
    OK(muster_options_set_newcomer(options, 1));
    OK(muster_init_with(options, &world));
    muster_options_free(options);
    CHECK(muster_rank(world) == 2);
    all_take_part(world, 3);
    OK(muster_finalize(world));
}

int main(int argc, char **argv) {
    muster_group *world, *same, *grown, *again;
    int agreed, status;
    pid_t newcomer = 0;
    if (argc > 1) return be_a_newcomer(), 0;
    OK(muster_init(&world));
    int rank = muster_rank(world);
    OK(muster_agree(world, 7, &agreed));
    CHECK(agreed == 1);
    OK(muster_agree(world, rank, &agreed));
    CHECK(agreed == 0);
    FAILS(muster_agree(world, 1, NULL), MUSTER_ERR_INVALID_ARGUMENT, "agreed");
    FAILS(muster_grow(world, -1, &grown), MUSTER_ERR_INVALID_ARGUMENT, "at_least");

    /* With nobody to let in, either handle outlives the other. */
    OK(muster_grow(world, 0, &same));
    OK(muster_group_free(same));
    all_take_part(world, 2);

    if (rank == 0 && (newcomer = fork()) == 0) execl(argv[0], argv[0], "newcomer", (char *)NULL), _exit(1);
    OK(muster_grow(world, 1, &grown));
    CHECK(muster_rank(grown) == rank);
    all_take_part(grown, 3);
    FAILS(muster_grow(grown, 0, &again), MUSTER_ERR_RANK_FAILED, "rank 2");
    OK(muster_shrink(grown, &same));
    OK(muster_grow(same, 0, &again));
    OK(muster_group_free(same));
    all_take_part(again, 2);

    OK(muster_finalize(world));
    FAILS(muster_barrier(again), MUSTER_ERR_INVALID_ARGUMENT, "left the job");
    OK(muster_group_free(again));
    OK(muster_group_free(grown));
    CHECK(rank || (waitpid(newcomer, &status, 0) == newcomer && status == 0));
    return 0;
}
