# Errors as conditions, and the checks on arguments that raise most of them.

# In the order of muster_status.
ERROR_CLASSES <- paste0("muster_", c(
  "invalid_argument", "rank_failed", "mismatch", "timeout", "daemon_lost", "aborted", "no_daemon", "unreachable",
  "refused", "limit", "system"
))

# The call by which the program entered the package.
entry_call <- function() {
  for (frame in seq_len(sys.nframe())) {
    if (identical(environment(sys.function(frame)), environment(entry_call))) return(sys.call(frame))
  }
}

# The C code calls this too.
fail <- function(status, message, ranks = integer()) {
  class <- c(ERROR_CLASSES[status[status <= length(ERROR_CLASSES)]], "muster_error")
  stop(errorCondition(message, ranks = ranks, class = class, call = entry_call()))
}

refuse <- function(argument, ...) {
  reason <- vapply(list(...), format, "", scientific = FALSE)
  fail(1L, paste0("invalid ", argument, ": ", paste(reason, collapse = "")))
}

are_whole <- function(x, least, most) is.numeric(x) && !anyNA(x) && all(x >= least & x <= most & x == trunc(x))

whole <- function(x, argument, least = 0L, most = .Machine$integer.max) {
  if (length(x) != 1L || !are_whole(x, least, most)) {
    refuse(argument, "it must be one whole number from ", least, " to ", most)
  }
  x
}

one_rank <- function(group, x, argument) whole(x, argument, most = group$size - 1L)

optional_text <- function(x, argument) {
  if (!is.null(x) && !(is.character(x) && length(x) == 1L && !is.na(x))) refuse(argument, "it must be one string")
  x
}

one_flag <- function(x, argument) {
  if (!isTRUE(x) && !isFALSE(x)) refuse(argument, "it must be TRUE or FALSE")
  x
}

is_buffer <- function(x) is.double(x) || is.logical(x) || is.raw(x) || typeof(x) == "integer"

buffer <- function(x, argument) {
  if (!is_buffer(x)) refuse(argument, "it must be a numeric, integer, logical or raw vector, not of type ", typeof(x))
  x
}

# Evaluates the several operations of one call. If it were left halfway, the peers would take the next call's first
# operation for this one's last, so the group is aborted. The library's own errors are counted or have told
# the peers, except those that say that this rank has run out of something.
indivisibly <- function(group, operations) {
  torn <- TRUE
  on.exit(if (torn) tryCatch(.Call(C_abort, group$handle), muster_error = function(error) NULL))
  result <- withCallingHandlers(operations, muster_error = function(error) {
    torn <<- inherits(error, c("muster_limit", "muster_system"))
  })
  torn <- FALSE
  result
}
