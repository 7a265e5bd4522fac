/* Joining, and forming and freeing groups. A group's handle keeps its world's alive; a world's keeps nothing. */
#include "package.h"

static const char GROUP[] = "muster_group";

static int is_world(SEXP handle) { return R_ExternalPtrProtected(handle) == R_NilValue; }

muster_group *group_of(SEXP handle) {
    muster_group *group = handle_address(handle, GROUP);
    if (!group) refuse("invalid group: it has been closed, or was saved by another process");
    return group;
}

static muster_status release(SEXP handle) {
    muster_group *group = R_ExternalPtrAddr(handle);
    if (!group) return MUSTER_OK;
    R_ClearExternalPtr(handle);
    return is_world(handle) ? muster_finalize(group) : muster_group_free(group);
}

static void finalize(SEXP handle) {
    if (!postpone(handle, finalize)) release(handle);
}

static SEXP new_child(SEXP parent) {
    return new_handle(GROUP, is_world(parent) ? parent : R_ExternalPtrProtected(parent), finalize);
}

/* Puts the group in its handle, which is protected. */
static SEXP adopt(SEXP handle, muster_status status, muster_group *group) {
    R_SetExternalPtrAddr(handle, group);
    check(status);
    UNPROTECT(1);
    return group ? handle : R_NilValue;
}

static const char *text(SEXP string) { return Rf_isNull(string) ? NULL : Rf_translateCharUTF8(STRING_ELT(string, 0)); }

SEXP r_init(SEXP job, SEXP rank, SEXP size, SEXP socket, SEXP rendezvous, SEXP token, SEXP milliseconds) {
    SEXP handle = PROTECT(new_handle(GROUP, R_NilValue, finalize));
    muster_group *world = handle_address(handle, GROUP);
    const char *name = text(job), *address = text(rendezvous), *secret = text(token);
    const char *path = Rf_isNull(socket) ? NULL : Rf_translateChar(STRING_ELT(socket, 0));
    muster_options *options;
    check(name ? muster_options_new(name, Rf_asInteger(rank), Rf_asInteger(size), &options)
               : muster_options_from_env(&options));
    muster_status status = muster_options_set_idle(options, idle, NULL);
    if (!status && path) status = muster_options_set_socket(options, path);
    if (!status && address) status = muster_options_set_rendezvous(options, address);
    if (!status && secret) status = muster_options_set_token(options, secret);
    if (!status && !Rf_isNull(milliseconds))
        status = muster_options_set_timeout_ms(options, (uint64_t)Rf_asReal(milliseconds));
    if (!status) status = muster_init_with(options, &world);
    muster_options_free(options);
    return adopt(handle, status, world);
}

SEXP r_describe(SEXP handle) {
    muster_group *group = group_of(handle);
    const char *names[] = {"rank", "size", "world_ranks", "nodes", ""};
    SEXP facts = PROTECT(Rf_mkNamed(VECSXP, names));
    SET_VECTOR_ELT(facts, 0, Rf_ScalarInteger(muster_rank(group)));
    SET_VECTOR_ELT(facts, 1, Rf_ScalarInteger(muster_size(group)));
    SET_VECTOR_ELT(facts, 2, Rf_allocVector(INTSXP, muster_size(group)));
    SET_VECTOR_ELT(facts, 3, Rf_allocVector(INTSXP, muster_size(group)));
    check(muster_group_world_ranks(group, INTEGER(VECTOR_ELT(facts, 2))));
    check(muster_group_nodes(group, INTEGER(VECTOR_ELT(facts, 3))));
    UNPROTECT(1);
    return facts;
}

SEXP r_subgroup(SEXP parent, SEXP ranks) {
    muster_group *from = group_of(parent), *group;
    SEXP handle = PROTECT(new_child(parent));
    muster_status status = muster_subgroup(from, elements(ranks), Rf_length(ranks), &group);
    return adopt(handle, status, group);
}

SEXP r_split(SEXP parent, SEXP color, SEXP key) {
    muster_group *from = group_of(parent), *group;
    SEXP handle = PROTECT(new_child(parent));
    muster_status status = muster_split(from, Rf_asInteger(color), Rf_asInteger(key), &group);
    return adopt(handle, status, group);
}

SEXP r_shrink(SEXP parent) {
    muster_group *from = group_of(parent), *group;
    SEXP handle = PROTECT(new_child(parent));
    muster_status status = muster_shrink(from, &group);
    return adopt(handle, status, group);
}

SEXP r_abort(SEXP handle) {
    check(muster_abort(group_of(handle)));
    return R_NilValue;
}

SEXP r_count_refusal(SEXP handle) {
    if (TYPEOF(handle) == EXTPTRSXP && R_ExternalPtrTag(handle) == Rf_install(GROUP))
        muster_count_refusal(R_ExternalPtrAddr(handle));
    return R_NilValue;
}

SEXP r_close(SEXP handle) {
    if (handle_address(handle, GROUP)) check(release(handle));
    return R_NilValue;
}
