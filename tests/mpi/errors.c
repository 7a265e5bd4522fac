/* Errors reach the handler of the communicator on which they arose. */
#include "check.h"

static int heard, heard_class;
static MPI_Comm heard_on;

static void listen(MPI_Comm *comm, int *code, ...) {
    MPI_Error_class(*code, &heard_class);
    heard++, heard_on = *comm;
}

static MPI_Comm listened_to(void) {
    MPI_Comm comm;
    MPI_Errhandler handler;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_create_errhandler(listen, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    MPI_Errhandler_free(&handler);
    heard = 0;
    return comm;
}

/* What the handler heard, since MPICH 5 returns success once a handler has returned. */
#define CLASS_HEARD(call) (call, heard_class)

static void ranks_that_disagree_all_get_an_error(void) {
    for (int way = 0; way < 4; way++) {
        snprintf(context, sizeof context, "mismatch %d", way);
        MPI_Comm comm = listened_to();
        MPI_Request requests[2] = {MPI_REQUEST_NULL};
        MPI_Status statuses[2];
        int data[2] = {0}, count = world_rank == 1 ? 2 : 1, index = -1;
        if (way == 0) {
            handled++;
            CHECK(MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_INT, MPI_SUM, comm) == MPI_ERR_OTHER);
        } else {
            HANDLED(MPI_Iallreduce(MPI_IN_PLACE, data, count, MPI_INT, MPI_SUM, comm, &requests[1]));
            if (way == 1) CHECK(MPI_Wait(&requests[1], statuses) == MPI_ERR_OTHER);
            if (way == 2) CHECK(MPI_Waitany(2, requests, &index, statuses) == MPI_ERR_OTHER && index == 1);
            if (way == 3)
                CHECK(MPI_Waitall(2, requests, statuses) == MPI_ERR_IN_STATUS && statuses[0].MPI_ERROR == MPI_SUCCESS &&
                      statuses[1].MPI_ERROR == MPI_ERR_OTHER);
            CHECK(requests[1] == MPI_REQUEST_NULL);
        }
        CHECK(heard == 1 && heard_on == comm);
        MPI_Comm_free(&comm);
        CHECK(heard == 1);
    }
}

static void mpi_itself_refuses_invalid_arguments(void) {
    snprintf(context, sizeof context, "invalid arguments");
    MPI_Comm comm = listened_to();
    int data[MAX_RANKS] = {0};
    float real = 0;
    CHECK(CLASS_HEARD(MPI_Bcast(data, 1, MPI_INT, world_size, comm)) == MPI_ERR_ROOT);
    CHECK(CLASS_HEARD(MPI_Bcast(data, -1, MPI_INT, 0, comm)) == MPI_ERR_COUNT);
    CHECK(CLASS_HEARD(MPI_Bcast(data, 1, MPI_DATATYPE_NULL, 0, comm)) == MPI_ERR_TYPE);
    CHECK(CLASS_HEARD(MPI_Allreduce(MPI_IN_PLACE, data, 1, MPI_INT, MPI_OP_NULL, comm)) == MPI_ERR_OP);
    CHECK(CLASS_HEARD(MPI_Allreduce(MPI_IN_PLACE, &real, 1, MPI_FLOAT, MPI_BAND, comm)) == MPI_ERR_OP);
    passed += 5;
    handled++;
    CHECK(MPI_Allgather(&world_rank, 1, MPI_INT, data, 1, MPI_SHORT, comm) == MPI_ERR_TRUNCATE);
    MPI_Datatype uncommitted;
    MPI_Type_contiguous(2, MPI_INT, &uncommitted);
    passed++;
    CHECK(CLASS_HEARD(MPI_Bcast(data, 1, uncommitted, 0, comm)) == MPI_ERR_TYPE);
    MPI_Type_free(&uncommitted);
    CHECK(heard == 7);
    HANDLED(MPI_Barrier(comm));
    MPI_Comm_free(&comm);
}

/* The others' first call has returned, and their data waits. It must not end up in the root's second. */
static void a_call_that_is_invalid_on_one_rank_keeps_its_place(void) {
    for (int way = 0; way < 4; way++) {
        snprintf(context, sizeof context, "invalid on one rank %d", way);
        MPI_Comm comm = listened_to();
        MPI_Request request;
        int all[MAX_RANKS] = {0}, first = 1, second = 2;
        if (world_rank > 0) MPI_Gather(&first, 1, MPI_INT, NULL, 0, MPI_INT, 0, comm);
        if (world_rank == 0) {
            if (way == 0) MPI_Gather(&first, 1, MPI_INT, all, -1, MPI_INT, 0, comm);
            if (way == 1) MPI_Gather(&first, 1, MPI_INT, all, 1, MPI_INT, -7, comm);
            if (way == 2) MPI_Igather(&first, 1, MPI_DATATYPE_NULL, all, 1, MPI_INT, 0, comm, &request);
            if (way == 3) MPI_Reduce(&first, all, 1, MPI_INT, MPI_OP_NULL, 0, comm);
            CHECK(heard == 1);
        }
        passed++;
        handled++;
        int code = MPI_Gather(&second, 1, MPI_INT, all, 1, MPI_INT, 0, comm);
        CHECK(world_rank > 0 || code == MPI_ERR_OTHER);
        HANDLED(MPI_Barrier(MPI_COMM_WORLD));
        MPI_Comm_free(&comm);
    }
}

static void a_constructor_that_fails_on_one_rank_changes_nothing(void) {
    snprintf(context, sizeof context, "invalid constructor");
    MPI_Comm comm = listened_to(), made;
    if (world_rank == 1) MPI_Comm_dup(comm, NULL), CHECK(heard == 1);
    if (world_rank == 1) MPI_Cart_create(comm, -1, (int[]){1}, (int[]){0}, 0, &made), CHECK(heard == 2);
    MPI_Comm_dup(comm, &made);
    HANDLED(MPI_Barrier(made));
    MPI_Comm_free(&made), MPI_Comm_free(&comm);
}

/* MPICH turns to the world's handler only while the program has set none on MPI_COMM_SELF. Open MPI 5 never does. */
static void an_error_without_a_communicator_reaches_the_handler_that_it_would(void) {
#if OMPI_MAJOR_VERSION < 5
    snprintf(context, sizeof context, "no communicator");
    MPI_Datatype type;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    CHECK(MPI_Type_contiguous(-1, MPI_INT, &type) != MPI_SUCCESS);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
#endif
}

void test_errors(void) {
    an_error_without_a_communicator_reaches_the_handler_that_it_would();
    a_call_that_is_invalid_on_one_rank_keeps_its_place();
    a_constructor_that_fails_on_one_rank_changes_nothing();
    ranks_that_disagree_all_get_an_error();
    mpi_itself_refuses_invalid_arguments();
}
