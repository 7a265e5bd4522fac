# Joining a job, and its groups.

new_group <- function(handle, plain = FALSE) {
  if (!is.null(handle)) structure(c(.Call(C_describe, handle), plain = plain, handle = handle), class = "muster_group")
}

# Without its class, `$` does not look for a method.
open_group <- function(group) {
  if (!inherits(group, "muster_group")) refuse("group", "it must come from muster_init() or from another group")
  unclass(group)
}

# As `open_group`, in a collective. If the calling function ends in an error, it may have taken no place in the group's
# order, so the library is told: ranks that do not all fail alike then get a mismatch, and not each other's old data.
open_collective <- function(group) {
  group <- open_group(group)
  count <- as.call(list(count_if_failed, quote(returnValue(NO_VALUE)), group$handle))
  do.call(on.exit, list(count, TRUE), envir = parent.frame())
  group
}

NO_VALUE <- new.env()

count_if_failed <- function(value, handle) if (identical(value, NO_VALUE)) .Call(C_count_refusal, handle)

muster_init <- function(job = NULL, rank = NULL, size = NULL, socket = NULL, rendezvous = NULL, token = NULL,
                        timeout = NULL) {
  if (!is.null(optional_text(job, "job"))) {
    whole(rank, "rank", most = whole(size, "size", least = 1L) - 1L)
  } else if (!is.null(rank) || !is.null(size)) {
    refuse("job", "it must be given along with rank and size")
  }
  if (!is.null(optional_text(socket, "socket"))) socket <- path.expand(socket)
  if (inherits(timeout, "difftime")) timeout <- as.double(timeout, units = "secs")
  if (!is.null(timeout)) {
    if (!is.numeric(timeout) || !isTRUE(timeout > 0)) refuse("timeout", "it must be a positive number of seconds")
    timeout <- if (timeout > 1e12) 0 else ceiling(timeout * 1000)
  }
  optional_text(rendezvous, "rendezvous")
  new_group(.Call(C_init, job, rank, size, socket, rendezvous, optional_text(token, "token"), timeout))
}

muster_subgroup <- function(group, ranks) {
  group <- open_group(group)
  if (!length(ranks) || !are_whole(ranks, 0L, group$size - 1L)) {
    refuse("ranks", "they must be whole numbers from 0 to ", group$size - 1L)
  }
  new_group(.Call(C_subgroup, group$handle, as.integer(ranks)), group$plain)
}

muster_duplicate <- function(group) muster_subgroup(group, seq_len(open_group(group)$size) - 1L)

muster_split <- function(group, color, key = 0L) {
  group <- open_collective(group)
  if (is.logical(color) || is.factor(color)) color <- as.integer(color)
  color <- if (is.null(color) || is.atomic(color) && isTRUE(is.na(color))) -1L else whole(color, "color")
  new_group(.Call(C_split, group$handle, color, whole(key, "key", least = -.Machine$integer.max)), group$plain)
}

muster_shrink <- function(group) {
  group <- open_group(group)
  new_group(.Call(C_shrink, group$handle), group$plain)
}

muster_plain <- function(group) new_group(open_group(group)$handle, plain = TRUE)

muster_abort <- function(group) invisible(.Call(C_abort, open_group(group)$handle))

muster_close <- function(group) invisible(.Call(C_close, open_group(group)$handle))

print.muster_group <- function(x, ...) {
  nodes <- length(unique(x$nodes))
  cat(sprintf(
    "<%sMuster group: rank %d of %d, on %d %s>\n", if (x$plain) "plain " else "", x$rank, x$size, nodes,
    ngettext(nodes, "node", "nodes")
  ))
  invisible(x)
}
