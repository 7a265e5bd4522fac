#include "pack.h"

#include <limits.h>
#include <string.h>

#include "interpose.h"
#include "private.h"

/* `size` packed bytes as one element. */
static MPI_Datatype packed_type(MPI_Count size) {
    enum { CHUNK = 1 << 30 };
    MPI_Datatype parts[] = {MPI_DATATYPE_NULL, MPI_PACKED}, whole;
    PMPI_Type_contiguous(CHUNK, MPI_PACKED, &parts[0]);
    PMPI_Type_create_struct(2, (int[]){size / CHUNK, size % CHUNK}, (MPI_Aint[]){0, size - size % CHUNK}, parts,
                            &whole);
    REAL(MPI_Type_free)(&parts[0]);
    PMPI_Type_commit(&whole);
    return whole;
}

/* A message to oneself does what MPI_Pack cannot: an element of over 2 GiB, and in MPICH, MPI_BOTTOM. */
static int copy_by_message(bool packing, void *elements, int count, MPI_Datatype type, char *bytes, MPI_Count size) {
    MPI_Datatype packed = packed_type(size);
    lock_self();
    MPI_Comm self = private_self;
    int code = packing ? REAL(MPI_Sendrecv)(elements, count, type, 0, 0, bytes, 1, packed, 0, 0, self, MPI_STATUS_IGNORE)
                       : REAL(MPI_Sendrecv)(bytes, 1, packed, 0, 0, elements, count, type, 0, 0, self, MPI_STATUS_IGNORE);
    unlock_self();
    REAL(MPI_Type_free)(&packed);
    return code;
}

static int copy(bool packing, const struct piece *piece, char *bytes) {
    MPI_Count size = piece->shape.size;
    if (piece->count == 0 || size == 0) return MPI_SUCCESS;
    if (piece->shape.dense) {
        void *elements = (void *)piece->address;
        memcpy(packing ? bytes : elements, packing ? elements : bytes, piece->count * size);
        return MPI_SUCCESS;
    }
    MPI_Count most = size > INT_MAX ? 1 : INT_MAX / size;
    int code = MPI_SUCCESS;
    for (MPI_Count done = 0; done < piece->count && code == MPI_SUCCESS; done += most) {
        int count = piece->count - done < most ? piece->count - done : most, position = 0;
        void *elements = (void *)(piece->address + done * piece->shape.extent);
        char *packed = bytes + done * size;
        if (size > INT_MAX || elements == MPI_BOTTOM)
            code = copy_by_message(packing, elements, count, piece->type, packed, count * size);
        else if (packing)
            code = PMPI_Pack(elements, count, piece->type, packed, count * size, &position, private_self);
        else
            code = PMPI_Unpack(packed, count * size, &position, elements, count, piece->type, private_self);
    }
    return code;
}

int pack(const struct piece *piece, char *bytes) { return copy(true, piece, bytes); }

int unpack(const struct piece *piece, char *bytes) { return copy(false, piece, bytes); }
