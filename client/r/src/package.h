/* What the package's C files share. The R code checks arguments before they get here. */
#pragma once

#include <R.h>
#include <Rinternals.h>
#include <muster.h>

/* ---- condition.c ---- */

void prepare_conditions(void);
/* The muster_idle of every job: it lets R handle an interrupt. */
int idle(void *unused);
/* Whether R code is running inside a wait, where the library must not be entered again. */
int is_waiting(void);
/* Goes on with an interrupt that ended the wait, or signals the error, or returns. */
void check(muster_status status);
void NORET refuse(const char *message);

/* ---- handle.c ---- */

/* An empty external pointer, which keeps `kept` alive. It is made before the thing that it will own, so that running
 * out of memory leaks nothing. */
SEXP new_handle(const char *tag, SEXP kept, R_CFinalizer_t finalizer);
/* What the handle owns, or NULL. */
void *handle_address(SEXP handle, const char *tag);
/* For a finalizer: if true, it must return, and is called again after the wait. */
int postpone(SEXP handle, R_CFinalizer_t finalizer);
void run_postponed(void);

/* ---- group.c ---- */

muster_group *group_of(SEXP handle);
SEXP r_init(SEXP job, SEXP rank, SEXP size, SEXP socket, SEXP rendezvous, SEXP token, SEXP milliseconds);
SEXP r_describe(SEXP handle);
SEXP r_subgroup(SEXP parent, SEXP ranks);
SEXP r_split(SEXP parent, SEXP color, SEXP key);
SEXP r_shrink(SEXP parent);
SEXP r_abort(SEXP handle);
SEXP r_count_refusal(SEXP handle);
SEXP r_close(SEXP handle);

/* ---- vector.c ---- */

muster_dtype dtype_of(SEXP x);
size_t width_of(SEXP x);
const void *elements(SEXP x);
/* Only for a vector that R code has not seen. Both give NULL for NULL or an empty vector. */
void *fresh_elements(SEXP x);
SEXP fresh_vector(SEXP type, R_xlen_t length);
int is(SEXP string, const char *text);
R_xlen_t as_length(SEXP number);
/* A list for the library, or NULL for NULL. It lasts until the .Call returns. */
const uint64_t *as_counts(SEXP counts);
R_xlen_t total_of(SEXP counts);
SEXP slice(SEXP x, R_xlen_t offset, R_xlen_t length);
SEXP r_pieces(SEXP x, SEXP counts);
SEXP r_length(SEXP x);

/* ---- flags.c ---- */

SEXP r_flags(SEXP x, SEXP skip);
SEXP r_flagged_na(SEXP flags, SEXP skip, SEXP length);

/* ---- operations.c ---- */

/* The list of `value`, `source` and `tag`. The value is `data`, or a copy of its start if the message was shorter. */
SEXP message_of(SEXP data, muster_received received);
SEXP r_barrier(SEXP handle);
SEXP r_broadcast(SEXP handle, SEXP x, SEXP type, SEXP length, SEXP root);
SEXP r_gather(SEXP handle, SEXP x, SEXP counts, SEXP root);
SEXP r_allgather(SEXP handle, SEXP x, SEXP counts);
SEXP r_scatter(SEXP handle, SEXP x, SEXP counts, SEXP type, SEXP length, SEXP root);
SEXP r_alltoall(SEXP handle, SEXP x, SEXP input_counts, SEXP output_counts);
SEXP r_send(SEXP handle, SEXP x, SEXP dest, SEXP tag);
SEXP r_recv(SEXP handle, SEXP type, SEXP length, SEXP source, SEXP tag);

/* ---- reduce.c ---- */

SEXP r_reduce(SEXP handle, SEXP kind, SEXP root, SEXP values, SEXP flags);

/* ---- delta.c ---- */

SEXP r_delta(SEXP group_handle, SEXP kind, SEXP type, SEXP length, SEXP dtype, SEXP peer, SEXP detail);
SEXP r_increment(SEXP handle);
SEXP r_ready(SEXP handle, SEXP x, SEXP offset);
SEXP r_wait_for(SEXP handle, SEXP offset, SEXP length);
SEXP r_wait(SEXP handle, SEXP kind);
