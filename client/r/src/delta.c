/* Delta calls. A request's handle keeps its group, its input and its output alive. R code sees only copies of parts
 * before the operation has finished, so the library never writes into a value that R may share.
 *
 * The input is in shared memory, where the daemon uses it. A vector for each call would be copied once more, and would
 * have R collect garbage and touch new pages while the pipeline waits. */
#include <string.h>

#include "package.h"

static const char REQUEST[] = "muster_request";

/* What the handle keeps. EMPTY is a vector of the call's type, and INPUT an external pointer. OUTCOME is NULL until the
 * operation has succeeded. */
enum { GROUP, EMPTY, COUNT, INPUT, OUTPUT, OUTCOME, KEPT };

static SEXP kept(SEXP handle, int place) { return VECTOR_ELT(R_ExternalPtrProtected(handle), place); }

static void free_input(SEXP handle) {
    muster_free(R_ExternalPtrAddr(kept(handle, INPUT)));
    R_ClearExternalPtr(kept(handle, INPUT));
}

static void finalize(SEXP handle) {
    if (postpone(handle, finalize)) return;
    muster_request_free(R_ExternalPtrAddr(handle));
    R_ClearExternalPtr(handle);
    free_input(handle);
}

/* NULL once the operation has succeeded. */
static muster_request *request_of(SEXP handle) {
    muster_request *request = handle_address(handle, REQUEST);
    if (!request && Rf_isNull(kept(handle, OUTCOME)))
        refuse("invalid request: it has failed already, or was saved by another process");
    return request;
}

/* `peer` is the root, the destination or the source, and `detail` the reduction or the tag. */
SEXP r_delta(SEXP group_handle, SEXP kind, SEXP type, SEXP length, SEXP dtype, SEXP peer, SEXP detail) {
    muster_group *group = group_of(group_handle);
    int other = Rf_asInteger(peer), how = Rf_asInteger(detail), is_root = muster_rank(group) == other;
    int gives = is(kind, "broadcast") ? is_root : !is(kind, "recv");
    int gets = is(kind, "broadcast") ? !is_root : is(kind, "reduce") ? is_root : !is(kind, "send");
    R_xlen_t count = as_length(length);
    SEXP list = PROTECT(Rf_allocVector(VECSXP, KEPT));
    SET_VECTOR_ELT(list, GROUP, group_handle);
    SET_VECTOR_ELT(list, COUNT, length);
    SET_VECTOR_ELT(list, INPUT, R_MakeExternalPtr(NULL, R_NilValue, R_NilValue));
    SEXP empty = SET_VECTOR_ELT(list, EMPTY, fresh_vector(type, 0));
    void *output = gets ? fresh_elements(SET_VECTOR_ELT(list, OUTPUT, fresh_vector(type, count))) : NULL;
    muster_dtype wire = Rf_isNull(dtype) ? dtype_of(empty) : Rf_asInteger(dtype);
    SEXP handle = PROTECT(new_handle(REQUEST, list, finalize));
    uint64_t n = (uint64_t)count;
    void *input = NULL;
    if (gives) check(muster_alloc(group, n * width_of(empty), &input));
    R_SetExternalPtrAddr(kept(handle, INPUT), input);
    muster_request *request;
    check(is(kind, "send")        ? muster_delta_send(group, input, n, wire, other, how, &request)
          : is(kind, "recv")      ? muster_delta_recv(group, output, n, wire, other, how, &request)
          : is(kind, "broadcast") ? muster_delta_broadcast(group, gives ? input : output, n, wire, other, &request)
          : is(kind, "reduce")    ? muster_delta_reduce(group, input, output, n, wire, how, other, &request)
                                  : muster_delta_allreduce(group, input, output, n, wire, how, &request));
    R_SetExternalPtrAddr(handle, request);
    UNPROTECT(2);
    return handle;
}

SEXP r_increment(SEXP handle) { return Rf_ScalarReal((double)muster_increment(request_of(handle))); }

/* Puts `x` in the input at `offset`, which is the last mark, and marks it. */
SEXP r_ready(SEXP handle, SEXP x, SEXP offset) {
    muster_request *request = request_of(handle);
    char *input = R_ExternalPtrAddr(kept(handle, INPUT));
    R_xlen_t start = as_length(offset), length = Rf_xlength(x);
    if (!length) return R_NilValue;
    if (!input || TYPEOF(x) != TYPEOF(kept(handle, EMPTY)) || start < 0 ||
        length > as_length(kept(handle, COUNT)) - start)
        refuse("the values do not fit the request's input");
    size_t width = width_of(x);
    memcpy(input + (size_t)start * width, elements(x), (size_t)length * width);
    check(muster_ready(request, (uint64_t)(start + length)));
    return R_NilValue;
}

/* A copy of `length` elements of the output, once they have arrived. */
SEXP r_wait_for(SEXP handle, SEXP offset, SEXP length) {
    muster_request *request = request_of(handle);
    R_xlen_t start = as_length(offset), count = as_length(length);
    if (request) check(muster_wait_for(request, (uint64_t)(start + count), NULL));
    return slice(request ? kept(handle, OUTPUT) : VECTOR_ELT(kept(handle, OUTCOME), 0), start, count);
}

/* Gives the output, or at a broadcast's root the input, as a message. Only a receive's has a source and a tag, or may
 * be short. */
SEXP r_wait(SEXP handle, SEXP kind) {
    muster_request *request = request_of(handle);
    if (!request) return kept(handle, OUTCOME);
    if (is(kind, "broadcast") && Rf_isNull(kept(handle, OUTPUT))) {
        SEXP copy = Rf_allocVector((SEXPTYPE)TYPEOF(kept(handle, EMPTY)), as_length(kept(handle, COUNT)));
        size_t bytes = (size_t)XLENGTH(copy) * width_of(copy);
        if (bytes) memcpy(fresh_elements(copy), R_ExternalPtrAddr(kept(handle, INPUT)), bytes);
        SET_VECTOR_ELT(R_ExternalPtrProtected(handle), OUTPUT, copy);
    }
    muster_received received;
    muster_status status = muster_wait(&request, &received);
    R_SetExternalPtrAddr(handle, request);
    if (!request) free_input(handle);
    if (status == MUSTER_OK) {
        SEXP data = kept(handle, Rf_isNull(kept(handle, OUTPUT)) ? EMPTY : OUTPUT);
        if (!is(kind, "recv")) received.count = (uint64_t)XLENGTH(data);
        SET_VECTOR_ELT(R_ExternalPtrProtected(handle), OUTCOME, message_of(data, received));
    }
    check(status);
    return kept(handle, OUTCOME);
}
