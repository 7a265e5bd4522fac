#include "buffer.h"

#include <string.h>

#include "held.h"
#include "memory.h"
#include "pair.h"

_Static_assert(sizeof(MPI_Aint) == sizeof(MPI_Count), "wide counts and displacements are read alike");

struct scratch {
    void *bytes;
    const struct predefined *pair; /* If set, the one piece holds pairs of this type. */
    bool holds_types;
    int count;
    struct piece pieces[]; /* Their bytes lie back to back. */
};

static struct scratch *add_scratch(struct buffer *buffer, uint64_t bytes, int pieces) {
    struct scratch *scratch = allocate(sizeof *scratch + pieces * sizeof(struct piece));
    *scratch = (struct scratch){.bytes = allocate(bytes), .count = pieces};
    buffer->data = scratch->bytes;
    buffer->span = bytes;
    return buffer->scratch = scratch;
}

static uint64_t bytes_in(const struct piece *piece) { return piece->count * piece->shape.size; }

static bool needs_type(const struct piece *piece) { return bytes_in(piece) > 0 && !piece->shape.dense; }

/* Finds the shape of a piece that is not empty, and says whether MPI would accept it. */
static inline bool measure(struct piece *piece) {
    if (piece->count == 0) return true;
    if (piece->count < 0 || piece->type == MPI_DATATYPE_NULL || !piece->type) return false;
    piece->shape = shape_of(piece->type);
    MPI_Count bytes;
    if (__builtin_mul_overflow(piece->count, piece->shape.size, &bytes)) return false;
    return piece->address || !piece->shape.dense || bytes == 0;
}

/* Gives an input its bytes, or keeps the datatypes of a posted output. */
static int fill(struct scratch *scratch, enum role role) {
    char *bytes = scratch->bytes;
    scratch->holds_types = role == POSTED_OUTPUT;
    for (struct piece *piece = scratch->pieces; piece < scratch->pieces + scratch->count; piece++) {
        int code = role == INPUT ? pack(piece, bytes) : MPI_SUCCESS;
        if (code != MPI_SUCCESS) return code;
        bytes += bytes_in(piece);
        if (scratch->holds_types && needs_type(piece)) hold_type(piece->type);
    }
    return MPI_SUCCESS;
}

int open_even(struct buffer *buffer, const struct side *side, int blocks, enum role role) {
    struct piece all = {.address = (uintptr_t)side->base, .type = side->type};
    if (side->base == MPI_IN_PLACE || __builtin_mul_overflow(side->count, blocks, &all.count)) return PASS_ON;
    /* Open MPI lets the type of a root's many blocks go uncommitted. */
    if (blocks == 1 && all.count > 0 && !find_predefined(all.type) && !is_usable(all.type)) return PASS_ON;
    if (!measure(&all)) return PASS_ON;
    buffer->data = (void *)side->base;
    buffer->count = side->count * all.shape.size;
    buffer->span = bytes_in(&all);
    if (!needs_type(&all)) return MPI_SUCCESS;
    add_scratch(buffer, bytes_in(&all), 1)->pieces[0] = all;
    return fill(buffer->scratch, role);
}

int open_prefixes(struct buffer *buffer, const struct side *side, int blocks, uint64_t bytes, enum role role) {
    struct piece prefix = {.type = side->type, .shape = shape_of(side->type)};
    MPI_Count stride = side->count * prefix.shape.extent;
    if (prefix.shape.dense) prefix.shape = shape_of(prefix.type = MPI_BYTE);
    if (bytes % prefix.shape.size) return MPI_ERR_TYPE;
    prefix.count = bytes / prefix.shape.size;
    struct scratch *scratch = add_scratch(buffer, blocks * bytes, blocks);
    for (int index = 0; index < blocks; index++) {
        prefix.address = (uintptr_t)side->base + index * stride;
        scratch->pieces[index] = prefix;
    }
    buffer->count = bytes;
    return fill(scratch, role);
}

struct range {
    uint64_t start, end;
};

static int by_start(const void *a, const void *b) {
    uint64_t a_start = ((const struct range *)a)->start, b_start = ((const struct range *)b)->start;
    return (a_start > b_start) - (a_start < b_start);
}

static bool blocks_overlap(const uint64_t *starts, const uint64_t *lengths, int blocks) {
    struct range *ranges = allocate(blocks * sizeof *ranges);
    int count = 0, index = 1;
    for (int block = 0; block < blocks; block++)
        if (lengths[block] > 0) ranges[count++] = (struct range){starts[block], starts[block] + lengths[block]};
    qsort(ranges, count, sizeof *ranges, by_start);
    while (index < count && ranges[index - 1].end <= ranges[index].start) index++;
    free(ranges);
    return index < count;
}

/* Block `index` of a listed side. `shape` is that of the side's one type, if it has only one. */
static bool find_block(const struct side *side, int index, const struct shape *shape, struct piece *piece) {
    *piece = (struct piece){.count = list_entry(side, side->counts, index)};
    if (piece->count <= 0) return piece->count == 0;
    MPI_Count displacement = list_entry(side, side->displacements, index), bytes;
    if (side->types) {
        piece->address = (uintptr_t)side->base + displacement;
        piece->type = side->types[index];
        return measure(piece);
    }
    if (!shape || (!side->base && shape->dense && shape->size > 0 && displacement == 0)) return false;
    piece->address = (uintptr_t)side->base + (uint64_t)displacement * shape->extent;
    piece->type = side->type;
    piece->shape = *shape;
    return !__builtin_mul_overflow(piece->count, shape->size, &bytes);
}

int open_listed(struct buffer *buffer, const struct side *side, int blocks, enum role role, uint64_t *lists) {
    if (side->base == MPI_IN_PLACE || !side->counts || !side->displacements) return PASS_ON;
    bool has_one_type = !side->types && side->type != MPI_DATATYPE_NULL && side->type;
    const struct shape common = has_one_type ? shape_of(side->type) : (struct shape){0};
    const struct shape *shape = has_one_type ? &common : NULL;

    uint64_t *counts = lists, *displacements = lists + blocks, total = 0;
    uintptr_t lowest = UINTPTR_MAX, highest = 0;
    bool dense = true, ascending = true;
    for (int index = 0; index < blocks; index++) {
        struct piece piece;
        if (!find_block(side, index, shape, &piece)) return PASS_ON;
        total += counts[index] = bytes_in(&piece);
        displacements[index] = piece.address;
        dense &= !needs_type(&piece);
        if (counts[index] == 0) continue;
        ascending &= piece.address >= highest;
        if (piece.address < lowest) lowest = piece.address;
        if (piece.address + counts[index] > highest) highest = piece.address + counts[index];
    }
    buffer->counts = counts;
    if (total == 0) return MPI_SUCCESS;
    /* Output blocks that overlap are received apart, and then written in the order of their ranks. */
    if (dense && (role == INPUT || ascending || !blocks_overlap(displacements, counts, blocks))) {
        /* MPI's displacements may be negative, so Muster's are measured from the lowest block. */
        for (uint64_t index = 0, end = 0; index < (uint64_t)blocks; index++) {
            displacements[index] = counts[index] > 0 ? displacements[index] - lowest : end;
            end = displacements[index] + counts[index];
        }
        buffer->data = (void *)lowest;
        buffer->span = highest - lowest;
        buffer->displacements = displacements;
        return MPI_SUCCESS;
    }
    struct scratch *scratch = add_scratch(buffer, total, blocks);
    for (int index = 0; index < blocks; index++) find_block(side, index, shape, &scratch->pieces[index]);
    return fill(scratch, role);
}

void open_pairs(struct buffer *buffer, const void *pairs, uint64_t count, const struct predefined *type,
                enum role role) {
    struct scratch *scratch = add_scratch(buffer, count * sizeof(struct located), 1);
    scratch->pair = type;
    scratch->pieces[0] = (struct piece){.address = (uintptr_t)pairs, .count = count};
    if (role == INPUT) widen_pairs(type, pairs, scratch->bytes, count);
}

void open_discarded(struct buffer *buffer, int blocks, uint64_t bytes) {
    add_scratch(buffer, blocks * bytes, 0);
    buffer->count = bytes;
}

void copy_input(struct buffer *input, int blocks) {
    const struct buffer former = *input;
    if (!former.displacements) {
        memcpy(add_scratch(input, former.span, 0)->bytes, former.data, former.span);
        return;
    }
    uint64_t total = 0;
    for (int index = 0; index < blocks; index++) total += former.counts[index];
    char *bytes = add_scratch(input, total, 0)->bytes;
    for (int index = 0; index < blocks; bytes += former.counts[index++])
        memcpy(bytes, (char *)former.data + former.displacements[index], former.counts[index]);
    input->displacements = NULL;
}

struct side block_of(const struct side *side, int index) {
    MPI_Count count = side->is_listed ? list_entry(side, side->counts, index) : side->count;
    MPI_Count start = side->is_listed ? list_entry(side, side->displacements, index) : count * index;
    uintptr_t address = (uintptr_t)side->base + (count > 0 ? start * shape_of(side->type).extent : 0);
    return (struct side){.base = (void *)address, .count = count, .type = side->type};
}

int close_scratch(struct scratch *scratch, bool deliver) {
    int code = MPI_SUCCESS;
    char *bytes = scratch->bytes;
    for (struct piece *piece = scratch->pieces; piece < scratch->pieces + scratch->count; piece++) {
        if (deliver && scratch->pair)
            narrow_pairs(scratch->pair, (char *)piece->address, scratch->bytes, piece->count);
        else if (deliver && code == MPI_SUCCESS)
            code = unpack(piece, bytes);
        bytes += bytes_in(piece);
        if (scratch->holds_types && needs_type(piece)) release_type(piece->type);
    }
    free(scratch->bytes);
    free(scratch);
    return code;
}
