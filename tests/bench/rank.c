/* A rank of the jobs that `costs` and `takeover` measure.
 *
 *   rank ordinary|arena BYTES...  microseconds for an allreduce of each size, in such buffers
 *   rank join                     waits for a byte on stdin; the instant at which it has joined and passed a barrier
 *   rank wait SECONDS             the last rank is that late for a barrier; the others' share of a core meanwhile
 *   rank steady CALLS             that many 8-byte allreduces
 *   rank survive                  the last rank never calls; the others' errors, and when they came
 *   rank busy BYTES               allreduces until a byte comes on stdin; the longest, or an error and when it came
 *   rank dtypes|roots             two ranks disagree; their errors, when they came, and when the calls began
 *   rank flood                    large allreduces without end
 *   rank probe                    the median microseconds of 8-byte allreduces at intervals
 *
 * It prints lines of WORD RANK NUMBER..., and stays until stdin ends, so that its leaving disturbs no
 * other rank's figure. Instants are on the monotonic clock, which the lab's hosts share.
 */
#include <muster.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { LIFETIME_S = 60, BATCHES = 5, PROBES = 150, FLOOD_COUNT = 8 << 20, MISMATCH_COUNT = 409600 };
static const double BATCH_S = 0.015, PROBE_INTERVAL_S = 0.010, WARM_S = 0.3;

static muster_group *world;
static int rank, size;

static void expect(int right, const char *otherwise) {
    if (right) return;
    fprintf(stderr, "rank %d: %s\n", rank, otherwise);
    _exit(1);
}

static void must(muster_status status) {
    if (status != MUSTER_OK) expect(0, muster_last_error());
}

static double seconds(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static double now(void) { return seconds(CLOCK_MONOTONIC); }

static void sleep_until(double instant) {
    struct timespec t = {(time_t)instant, (long)((instant - (time_t)instant) * 1e9)};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &t, NULL);
}

static double largest(double mine) {
    must(muster_allreduce(world, &mine, &mine, 1, MUSTER_F64, MUSTER_MAX));
    return mine;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double median(double *figures, int n) {
    qsort(figures, n, sizeof *figures, ascending);
    return figures[n / 2];
}

/* Each call's first element differs from the last call's, so that a stale result shows. */
static void stamped_allreduce(float *in, float *out, size_t count) {
    static unsigned calls;
    in[0] = ++calls % 1024;
    must(muster_allreduce(world, in, out, count, MUSTER_F32, MUSTER_SUM));
    expect(out[0] == in[0] * size, "WRONG RESULT");
}

/* The slowest rank's seconds for `calls` allreduces. */
static double batch(float *in, float *out, size_t count, long calls) {
    must(muster_barrier(world));
    double start = now();
    for (long i = 0; i < calls; i++) stamped_allreduce(in, out, count);
    return largest(now() - start);
}

static float *buffer(size_t bytes, int arena) {
    void *memory = NULL;
    if (arena)
        must(muster_alloc(world, bytes, &memory));
    else
        memory = malloc(bytes);
    expect(memory != NULL, "out of memory");
    return memory;
}

static void time_allreduce(size_t bytes, int arena) {
    size_t count = bytes / sizeof(float);
    expect(count > 0, "a size must be at least 4 bytes");
    float *in = buffer(bytes, arena), *out = buffer(bytes, arena);
    for (size_t i = 0; i < count; i++) in[i] = i % 251 + rank, out[i] = -1;
    batch(in, out, count, 1); /* opens links and touches staging memory */
    long calls = 1;
    /* Twice, so that one stall cannot leave the batches short. */
    while (batch(in, out, count, calls) < BATCH_S || batch(in, out, count, calls) < BATCH_S) calls *= 2;
    double batches[BATCHES];
    for (int b = 0; b < BATCHES; b++) batches[b] = batch(in, out, count, calls) / calls;
    for (size_t i = 1; i < count; i++) expect(out[i] == i % 251 * size + size * (size - 1) / 2, "WRONG RESULT");
    printf("time%zu %d %f\n", bytes, rank, median(batches, BATCHES) * 1e6);
    if (arena)
        must(muster_free(in)), must(muster_free(out));
    else
        free(in), free(out);
}

static void say_ready(void) {
    must(muster_barrier(world));
    printf("ready %d\n", rank);
}

static void wait_for_last(double late) {
    say_ready();
    double start = now(), used = seconds(CLOCK_PROCESS_CPUTIME_ID);
    if (rank == size - 1) sleep_until(start + late);
    must(muster_barrier(world));
    printf("share %d %f\n", rank, (seconds(CLOCK_PROCESS_CPUTIME_ID) - used) / (now() - start));
}

static void survive(void) {
    float data[2] = {0};
    say_ready();
    if (rank == size - 1) return;
    muster_status status = muster_allreduce(world, data, data, 2, MUSTER_F32, MUSTER_SUM);
    printf("error %d %d %f\n", rank, status, now());
}

/* The second element says whether rank 0 has been told to stop. */
static void stay_busy(size_t count) {
    float *in = calloc(count, sizeof *in), *out = calloc(count, sizeof *out);
    expect(count >= 2 && in && out, "a size must be at least 8 bytes, and fit in memory");
    for (double warm = now() + WARM_S; largest(now() < warm);) stamped_allreduce(in, out, count);
    say_ready();
    double longest = 0;
    for (unsigned calls = 0; !out[1]; calls++) {
        in[0] = calls % 1024;
        in[1] = rank == 0 && poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, 0) > 0;
        double start = now();
        muster_status status = muster_allreduce(world, in, out, count, MUSTER_F32, MUSTER_SUM);
        double end = now();
        if (status != MUSTER_OK) {
            printf("error %d %d %f\n", rank, status, end);
            return;
        }
        expect(out[0] == in[0] * size, "WRONG RESULT");
        if (end - start > longest) longest = end - start;
    }
    printf("longest %d %f\n", rank, longest);
}

static void disagree(int about_roots) {
    static float data[MISMATCH_COUNT];
    /* Long enough for both to have left this call, which the mismatch must not fail. */
    sleep_until(largest(now()) + 0.050);
    double start = now();
    muster_status status =
        about_roots ? muster_broadcast(world, data, MISMATCH_COUNT, MUSTER_F32, !rank)
                    : muster_allreduce(world, data, data, MISMATCH_COUNT, rank ? MUSTER_I32 : MUSTER_F32, MUSTER_SUM);
    printf("error %d %d %f %f\n", rank, status, now(), start);
}

static void flood(void) {
    float *in = calloc(FLOOD_COUNT, sizeof *in), *out = calloc(FLOOD_COUNT, sizeof *out);
    expect(in && out, "out of memory");
    say_ready();
    for (;;) stamped_allreduce(in, out, FLOOD_COUNT);
}

/* At intervals, since calls made back to back would crowd into the moments when the link is free. */
static void probe(void) {
    float in[2] = {0}, out[2];
    double times[PROBES], first = largest(now());
    for (int i = 0; i < PROBES; i++) {
        sleep_until(first + (i + 1) * PROBE_INTERVAL_S);
        double start = now();
        stamped_allreduce(in, out, 2);
        times[i] = now() - start;
    }
    must(muster_allreduce(world, times, times, PROBES, MUSTER_F64, MUSTER_MAX));
    printf("median %d %f\n", rank, median(times, PROBES) * 1e6);
}

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    char byte;
    alarm(LIFETIME_S);
    /* The ranks share one pipe, so each line must be one write. */
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (!strcmp(mode, "join")) {
        const char *number = getenv("MUSTER_RANK");
        printf("started %s\n", number ? number : "0");
        expect(read(STDIN_FILENO, &byte, 1) == 1, "stdin ended before the start");
    }
    must(muster_init(&world));
    rank = muster_rank(world), size = muster_size(world);

    if (!strcmp(mode, "ordinary") || !strcmp(mode, "arena")) {
        for (int a = 2; a < argc; a++) time_allreduce(atol(argv[a]), !strcmp(mode, "arena"));
    } else if (!strcmp(mode, "join")) {
        must(muster_barrier(world));
        printf("passed %d %f\n", rank, now());
    } else if (!strcmp(mode, "wait") && argc == 3) {
        wait_for_last(atof(argv[2]));
    } else if (!strcmp(mode, "steady") && argc == 3) {
        float in[2] = {0}, out[2];
        batch(in, out, 2, atol(argv[2]));
    } else if (!strcmp(mode, "survive")) {
        survive();
    } else if (!strcmp(mode, "busy") && argc == 3) {
        stay_busy(atol(argv[2]) / sizeof(float));
    } else if (!strcmp(mode, "dtypes") || !strcmp(mode, "roots")) {
        disagree(!strcmp(mode, "roots"));
    } else if (!strcmp(mode, "flood")) {
        flood();
    } else if (!strcmp(mode, "probe")) {
        probe();
    } else {
        expect(0, "usage: rank MODE [NUMBER...] (see rank.c)");
    }
    /* Not by reading, which could take the byte that starts another rank. */
    struct pollfd input = {.fd = STDIN_FILENO};
    if (strcmp(mode, "steady")) poll(&input, 1, -1);
    return 0;
}
