! Five collectives of two ranks, through one of Fortran's three bindings, which a macro picks.
#ifdef USE_MPI_F08
#define HANDLE(kind) type(kind)
#else
#define HANDLE(kind) integer
#endif
program bindings
    use iso_c_binding
#if defined(USE_MPI_F08)
    use mpi_f08
    implicit none
#elif defined(USE_MPI)
    use mpi
    implicit none
#else
    implicit none
    include 'mpif.h'
#endif
    HANDLE(MPI_Comm) :: comm
    HANDLE(MPI_Request) :: request
    HANDLE(MPI_Op) :: op
    integer :: error, rank, one = 1, counts(2) = [1, 1], starts(2) = [0, 1]
    integer, volatile :: total, all(2)

    call MPI_Init(error)
    call MPI_Comm_dup(MPI_COMM_WORLD, comm, error)
    call MPI_Comm_rank(comm, rank, error)
    total = 1
    call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, comm, error)
    if (total /= 2) error stop 'wrong sum'
    total = 0
    call MPI_Iallreduce(one, total, 1, MPI_INTEGER, MPI_SUM, comm, request, error)
    call MPI_Wait(request, MPI_STATUS_IGNORE, error)
    if (total /= 2) error stop 'wrong non-blocking sum'
    call MPI_Iallgatherv(rank, 1, MPI_INTEGER, all, counts, starts, MPI_INTEGER, comm, request, error)
    call MPI_Wait(request, MPI_STATUS_IGNORE, error)
    if (any(all /= [0, 1])) error stop 'wrong gather'
    call MPI_Op_create(subtract, .false., op, error)
    call MPI_Allreduce(rank, total, 1, MPI_INTEGER, op, comm, error)
    if (total /= -1) error stop 'wrong difference'
    call MPI_Op_free(op, error)
    call MPI_Barrier(comm, error)
    call MPI_Comm_free(comm, error)
    call MPI_Finalize(error)
contains
#ifdef USE_MPI_F08
    subroutine subtract(left_address, right_address, count, datatype)
        type(c_ptr), value :: left_address, right_address
        integer :: count
        type(MPI_Datatype) :: datatype
        integer, pointer :: left(:), right(:)
        call c_f_pointer(left_address, left, [count])
        call c_f_pointer(right_address, right, [count])
#else
    subroutine subtract(left, right, count, datatype)
        integer :: count, datatype, left(count), right(count)
#endif
        right = left - right
    end subroutine
end program
