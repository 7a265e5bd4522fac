# A delta call under way: giving its input, and taking its output, in parts.

# A step of R costs about sixteen of the library's, and the best increment grows with the root of that cost.
INCREMENT_FACTOR <- 4

# The types whose every value a type can hold.
HOLDS <- list(
  double = c("double", "integer", "logical"), integer = c("integer", "logical"), logical = "logical", raw = "raw"
)

# `values` and `flags` are the handles of its operations. With a `header` it has none, and has finished.
new_request <- function(kind, shape, gives, gets, values = NULL, flags = NULL, rule = NULL, header = NULL) {
  increment <- max(1, if (is.null(values)) shape$length else INCREMENT_FACTOR * .Call(C_increment, values))
  state <- list2env(parent = emptyenv(), list(
    kind = kind, shape = shape, gets = gets, values = values, flags = flags, rule = rule, header = header,
    owed = if (gives) shape$length else 0, marked = 0, open_flags = as.raw(0L)
  ))
  structure(list(type = shape$type, length = shape$length, increment = increment, state = state),
    class = "muster_request"
  )
}

state_of <- function(request) {
  if (!inherits(request, "muster_request")) refuse("request", "it must come from a delta call")
  .subset2(request, "state")
}

muster_increments <- function(request, size = request$increment) {
  n <- state_of(request)$shape$length
  size <- as.double(whole(size, "size", least = 1L, most = 2^52))
  lapply((seq_len(ceiling(n / size)) - 1) * size, function(done) (done + 1):min(n, done + size))
}

# A byte of flags is marked once all its elements are. Until then it is kept as `open_flags`.
ready_flags <- function(state, x) {
  skip <- state$marked %% FLAGS_PER_BYTE
  flags <- flags_of(x, state$rule, skip)
  if (skip) flags[1L] <- flags[1L] | state$open_flags
  if (length(x) < state$owed && (skip + length(x)) %% FLAGS_PER_BYTE) {
    state$open_flags <- flags[length(flags)]
    flags <- flags[-length(flags)]
  }
  .Call(C_ready, state$flags, flags, state$marked %/% FLAGS_PER_BYTE)
}

muster_ready <- function(request, x) {
  state <- state_of(request)
  type <- state$shape$type
  if (!typeof(buffer(x, "x")) %in% HOLDS[[type]]) refuse("x", "it is of type ", typeof(x), ", and the call of ", type)
  x <- as.vector(unclass(x), type)
  if (length(x) > state$owed) {
    refuse("x", length(x), " elements go past the end: this rank has ", state$owed, " left to give")
  }
  if (!length(x)) return(invisible())
  values <- if (is.null(state$rule)) x else encode(x, state$rule)
  suspendInterrupts({
    .Call(C_ready, state$values, values, state$marked)
    if (!is.null(state$flags)) ready_flags(state, x)
    state$marked <- state$marked + length(x)
    state$owed <- state$owed - length(x)
  })
  invisible()
}

check_all_given <- function(state) {
  if (state$owed) refuse("request", "this rank has ", state$owed, " elements left to give with muster_ready()")
}

# The `count` elements of the result that follow the first `offset`.
output_part <- function(state, offset, count) {
  values <- .Call(C_wait_for, state$values, offset, count)
  if (is.null(state$rule)) return(values)
  skip <- offset %% FLAGS_PER_BYTE
  flags <- if (!is.null(state$flags)) {
    .Call(C_wait_for, state$flags, offset %/% FLAGS_PER_BYTE, ceiling((skip + count) / FLAGS_PER_BYTE))
  }
  decode(values, flags, state$rule, skip)
}

muster_wait_for <- function(request, i) {
  state <- state_of(request)
  n <- state$shape$length
  are_indices <- if (is.integer(i)) !anyNA(i) && min(i, 1L) == 1L && max(i, 0L) <= n else are_whole(i, 1L, n)
  if (!are_indices) refuse("i", "it must be whole numbers from 1 to ", n)
  if (!state$gets) return(invisible())
  if (!is.null(state$header)) return(unname(unclass(state$header[["value"]])[as.vector(i)]))
  check_all_given(state)
  if (!length(i)) return(output_part(state, 0, 0))
  offset <- min(i) - 1
  part <- output_part(state, offset, max(i) - offset)
  if (length(i) == length(part) && !is.unsorted(i, strictly = TRUE)) part else part[as.vector(i) - offset]
}

muster_wait <- function(request, envelope = FALSE) {
  state <- state_of(request)
  if (one_flag(envelope, "envelope") && state$kind != "recv") refuse("envelope", "only a receive has one")
  check_all_given(state)
  message <- state$header
  if (is.null(message)) {
    message <- .Call(C_wait, state$values, state$kind)
    flags <- if (!is.null(state$flags)) .Call(C_wait, state$flags, state$kind)$value
    if (!state$gets && state$kind != "broadcast") return(invisible())
    value <- if (is.null(state$rule)) message$value else decode(message$value, flags, state$rule)
    message$value <- shaped(value, state$shape)
  }
  if (envelope) message else message[["value"]]
}

print.muster_request <- function(x, ...) {
  state <- state_of(x)
  cat(sprintf("<Muster delta %s: %.0f x %s, %.0f left to give>\n", state$kind, x$length, x$type, state$owed))
  invisible(x)
}
