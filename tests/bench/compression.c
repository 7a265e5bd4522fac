/* A rank of the jobs that `compression` measures.
 *
 *   compression blocking|posted BYTES ROUNDS
 *
 * In each round it makes an allreduce in each form. Rank 0 prints the slowest rank's seconds for each, and the
 * greatest error as a share of the terms' greatest possible sum.
 */
#include <math.h>
#include <muster.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define EXPECT(right, otherwise) ((right) ? (void)0 : (fprintf(stderr, "%s\n", otherwise), exit(1)))
#define MUST(call) EXPECT((call) == MUSTER_OK, muster_last_error())

/* The terms repeat after this many elements. */
enum { PERIOD = 4099 };

static double now(void) {
    struct timespec t;
    timespec_get(&t, TIME_UTC);
    return t.tv_sec + t.tv_nsec / 1e9;
}

/* From -1 to 1. */
static float term(size_t index, int rank, int round) {
    return (index % PERIOD * 1237 + rank * 701 + round) % PERIOD * 2.0 / PERIOD - 1;
}

int main(int argc, char **argv) {
    EXPECT(argc == 4, "usage: compression blocking|posted BYTES ROUNDS");
    muster_group *world;
    MUST(muster_init(&world));
    int rank = muster_rank(world), size = muster_size(world), posted = !strcmp(argv[1], "posted");
    size_t count = atol(argv[2]) / sizeof(float);
    float *x = malloc(count * sizeof *x);
    EXPECT(x, "out of memory");
    for (int round = 0; round < atoi(argv[3]); round++) {
        double exact[PERIOD] = {0};
        for (int other = 0; other < size; other++)
            for (size_t i = 0; i < PERIOD; i++) exact[i] += term(i, other, round);
        for (muster_compression form = MUSTER_COMPRESS_NONE; form <= MUSTER_COMPRESS_INT8; form++) {
            for (size_t i = 0; i < count; i++) x[i] = term(i, rank, round);
            MUST(muster_barrier(world));
            double began = now(), error = 0;
            muster_request *request = NULL;
            MUST(posted ? muster_iallreduce_compressed(world, x, x, count, MUSTER_F32, MUSTER_SUM, form, &request)
                        : muster_allreduce_compressed(world, x, x, count, MUSTER_F32, MUSTER_SUM, form));
            MUST(muster_wait(&request, NULL));
            double seconds = now() - began;
            MUST(muster_allreduce(world, &seconds, &seconds, 1, MUSTER_F64, MUSTER_MAX));
            for (size_t i = 0; i < count; i++) {
                double off = fabs(x[i] - exact[i % PERIOD]) / size;
                EXPECT(off <= (form ? 1.0 / 83 : 0) + size / 8e6, "WRONG RESULT");
                if (off > error) error = off;
            }
            if (!rank) printf("%.6f %.6f\n", seconds, error);
        }
    }
    MUST(muster_finalize(world));
    return 0;
}
