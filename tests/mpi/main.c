/* Runs the parts that are named, under the preload. */
#include "check.h"

int world_rank, world_size;
atomic_int handled, passed;
_Thread_local char context[200];
char *expected, *actual, *given;
enum form form;

void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "FAILED on rank %d at %s:%d: %s (%s, %s)\n", world_rank, file, line, what, context,
            form == BLOCKING ? "blocking" : form == POSTED ? "posted" : "persistent");
    PMPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

void await_reference(MPI_Request *request) {
    for (int done = 0; PMPI_Test(request, &done, MPI_STATUS_IGNORE), !done;) sched_yield();
}

void scramble(size_t bytes) {
    static uint32_t state;
    CHECK(bytes <= ROOM);
    state += world_rank + 1;
    for (size_t i = 0; i < bytes; i++) {
        state = state * 1664525 + 1013904223;
        expected[i] = actual[i] = state >> 24;
        given[i] = state >> 16;
    }
}

/* Libraries such as PETSc shut down, with collectives, from an attribute of MPI_COMM_SELF. */
static int at_finalize(MPI_Comm comm, int key, void *value, void *state) {
    (void)comm, (void)key, (void)value, (void)state;
    int ranks = 1;
    HANDLED(MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD));
    CHECK(ranks == world_size);
    return MPI_SUCCESS;
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*run)(void);
    } PARTS[] = {{"movement", test_movement}, {"reductions", test_reductions}, {"communicators", test_communicators},
                 {"requests", test_requests}, {"errors", test_errors},         {"spawn", test_spawn},
                 {"folds", test_folds},       {"persistent", test_persistent}, {"pending", test_pending},
                 {"groups", test_groups}};
    int provided, key;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world_size);
    CHECK(provided == MPI_THREAD_MULTIPLE && world_size >= 2 && world_size <= MAX_RANKS && argc > 1);
    expected = malloc(ROOM), actual = malloc(ROOM), given = malloc(ROOM);

    for (int word = 1; word < argc; word++) {
        int part = 0;
        while (part < LENGTH(PARTS) && strcmp(PARTS[part].name, argv[word])) part++;
        CHECK(part < LENGTH(PARTS));
        PARTS[part].run();
    }

    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, at_finalize, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    MPI_Finalize();
    if (world_rank == 0) printf("muster-mpi: handled=%d passed=%d\n", handled, passed);
    return 0;
}
