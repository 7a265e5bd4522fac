/* Each rank ends with a broadcast from itself, and looks at no status. With an argument it finalizes. */
#include <muster.h>
#include <stdio.h>

int main(int argc, char **argv) {
    muster_group *world;
    muster_request *request;
    int x = 0;
    (void)argv;
    if (muster_init(&world)) return 0;
    muster_ibroadcast(world, &x, 1, MUSTER_I32, muster_rank(world), &request);
    if (argc > 1) muster_finalize(world);
    puts("the output is not lost");
    return 0;
}
