/* Times what an unchanged MPI program does, for `preload`. It runs the same with and without the preload.
 *
 *   preload CASE...
 *
 * Rank 0 prints one line a case: its name, and the median over some batches of the microseconds for one step. Exits 1 on
 * a wrong result. */
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

enum { BATCHES = 11, SENDS = 4, SEND_BYTES = 256 << 10, HALO = 128, LARGE = 1 << 17, MOST_RANKS = 64 };
static const double MOST_SECONDS_ALONE = 0.02;

static int rank, size, ones[MOST_RANKS], starts[MOST_RANKS];
static double given[LARGE], taken[LARGE];
static MPI_Win window;
static MPI_Request persistent;

static void expect(bool is_right) {
    if (is_right) return;
    fprintf(stderr, "rank %d got a wrong result\n", rank);
    MPI_Abort(WORLD, 1);
}

static void allreduce(int step) {
    double sum = step;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, WORLD);
    expect(sum == (double)step * size);
}

static void large_allreduce(int step) {
    given[LARGE - 1] = step;
    MPI_Allreduce(given, taken, LARGE, MPI_DOUBLE, MPI_SUM, WORLD);
    expect(taken[LARGE - 1] == (double)step * size);
}

static void posted_allreduce(int step) {
    MPI_Request request;
    given[0] = step;
    MPI_Iallreduce(given, taken, 1, MPI_DOUBLE, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    expect(taken[0] == (double)step * size);
}

static void persistent_allreduce(int step) {
    if (persistent == MPI_REQUEST_NULL)
        MPI_Allreduce_init(given, taken, 1, MPI_DOUBLE, MPI_SUM, WORLD, MPI_INFO_NULL, &persistent);
    given[0] = step;
    MPI_Start(&persistent);
    MPI_Wait(&persistent, MPI_STATUS_IGNORE);
    expect(taken[0] == (double)step * size);
}

/* The root changes, so that each step waits for the last. */
static void broadcast(int step) {
    int word = rank == step % size ? step : -1;
    MPI_Bcast(&word, 1, MPI_INT, step % size, WORLD);
    expect(word == step);
}

static void reduce(int step) {
    int sum = -1;
    MPI_Reduce(&step, &sum, 1, MPI_INT, MPI_SUM, step % size, WORLD);
    expect(rank != step % size || sum == step * size);
}

static void allgatherv(int step) {
    int all[MOST_RANKS];
    MPI_Allgatherv(&step, 1, MPI_INT, all, ones, starts, MPI_INT, WORLD);
    expect(all[size - 1] == step);
}

static void halo(int step) {
    MPI_Request request;
    given[0] = step;
    MPI_Irecv(taken, HALO, MPI_DOUBLE, (rank + size - 1) % size, 0, WORLD, &request);
    MPI_Send(given, HALO, MPI_DOUBLE, (rank + 1) % size, 0, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    expect(taken[0] == step);
}

/* A fixed amount of arithmetic, so that time which a daemon takes from the rank's core shows. */
static void compute(int step) {
    volatile double sum = step;
    for (int term = 0; term < 50000; term++) sum += 1;
}

static void mixed(int step) { halo(step), compute(step), allreduce(step), reduce(step * size), broadcast(step * size); }

/* No call of this step waits for all ranks. */
static void rooted(int step) { halo(step), compute(step), reduce(step * size), broadcast(step * size); }

/* As in a pipelined solver, the reduction is under way during the step's other work. */
static void pipelined(int step) {
    MPI_Request request;
    double sum = step;
    MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, WORLD, &request);
    halo(step), compute(step);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    expect(sum == (double)step * size);
}

/* The steps below are rank 1's alone, while the others wait in a barrier. */

static void read_window(int step) {
    (void)step;
    int word = -1;
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    MPI_Get(&word, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
    MPI_Win_unlock(0, window);
    expect(word == 1);
}

static void receive_sends(int step) {
    (void)step;
    for (int tag = 0; tag < SENDS; tag++) MPI_Recv(taken, SEND_BYTES, MPI_BYTE, 0, tag, WORLD, MPI_STATUS_IGNORE);
}

/* Rank 0 has posted no receives yet, so MPI's queues fill unless it is served. */
static void send_early(int step) { MPI_Send(&step, 1, MPI_INT, 0, 0, WORLD); }

static void rest(int step) { (void)step; }

static const struct bench {
    const char *name;
    void (*step)(int);
    int steps;
    int late_microseconds; /* If set, rank 1 alone does the steps, after so long. */
} BENCHES[] = {
    {"allreduce", allreduce, 500, 0},
    {"allreduce-1MiB", large_allreduce, 20, 0},
    {"iallreduce", posted_allreduce, 200, 0},
    {"persistent", persistent_allreduce, 200, 0},
    {"broadcast", broadcast, 200, 0},
    {"reduce", reduce, 200, 0},
    {"allgatherv", allgatherv, 200, 0},
    {"halo", halo, 500, 0},
    {"mixed", mixed, 50, 0},
    {"rooted", rooted, 500, 0},
    {"pipelined", pipelined, 500, 0},
    {"reads", read_window, 1000, 20000},
    {"lone-read", read_window, 1, 20000},
    {"sends", receive_sends, 1, 100},
    {"late-sends", receive_sends, 1, 20000},
    {"early-sends", send_early, 5000, 20000},
    {"idle", rest, 1, 100000}, /* Gives the processor time that rank 0 spends on the wait. */
};

static double time_batch(const struct bench *bench) {
    MPI_Request sends[SENDS];
    bool is_sender = bench->step == receive_sends && rank == 0;
    MPI_Barrier(WORLD);
    for (int tag = 0; is_sender && tag < SENDS; tag++) MPI_Isend(given, SEND_BYTES, MPI_BYTE, 1, tag, WORLD, &sends[tag]);
    bool takes_part = !bench->late_microseconds || rank == 1;
    if (bench->late_microseconds && takes_part) usleep(bench->late_microseconds);
    double start = MPI_Wtime();
    int steps = 0;
    while (takes_part && steps < bench->steps) {
        bench->step(steps++);
        if (bench->late_microseconds && MPI_Wtime() - start > MOST_SECONDS_ALONE) break;
    }
    double seconds = takes_part ? (MPI_Wtime() - start) / steps : 0;
    clock_t before = clock();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    if (bench->step == rest) seconds = (double)(clock() - before) / CLOCKS_PER_SEC;
    MPI_Bcast(&steps, 1, MPI_INT, 1, WORLD);
    for (int tag = 0; is_sender && tag < SENDS; tag++) MPI_Wait(&sends[tag], MPI_STATUS_IGNORE);
    for (int step = 0; bench->step == send_early && rank == 0 && step < steps; step++)
        MPI_Recv(taken, 1, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
    return seconds;
}

static int rising(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static void run(const struct bench *bench) {
    double seconds[BATCHES];
    bool has_window = bench->step == read_window || bench->step == rest;
    if (has_window) MPI_Win_create(ones, sizeof ones, sizeof *ones, MPI_INFO_NULL, WORLD, &window);
    for (int batch = 0; batch < BATCHES; batch++) seconds[batch] = time_batch(bench);
    if (has_window) MPI_Win_free(&window);
    if (persistent != MPI_REQUEST_NULL) MPI_Request_free(&persistent);
    qsort(seconds, BATCHES, sizeof *seconds, rising);
    if (rank == 0) printf("%s %.3f\n", bench->name, seconds[BATCHES / 2] * 1e6);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    expect(size >= 2 && size <= MOST_RANKS);
    persistent = MPI_REQUEST_NULL;
    for (int other = 0; other < size; other++) ones[other] = 1, starts[other] = other;
    for (int word = 1; word < argc; word++)
        for (size_t index = 0; index < sizeof BENCHES / sizeof *BENCHES; index++)
            if (!strcmp(argv[word], BENCHES[index].name)) run(&BENCHES[index]);
    MPI_Finalize();
}
