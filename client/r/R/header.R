# How a value reaches a rank that does not know what to expect.
#
# First comes a header: a serialized list that holds either the `value`, or the `type`, `length` and `attributes` of a
# vector whose elements follow in an operation of their own, and so are never serialized. A header of more than
# HEADER_BYTES is announced by one that holds its length, as `next_header`.

HEADER_BYTES <- 1024L
# A vector of up to this many elements goes in its header.
INLINE_LENGTH <- 64L

pack <- function(x) serialize(x, NULL, xdr = FALSE)

unpack <- function(bytes) {
  if (length(bytes) < 2L || bytes[1L] != 0x42 || bytes[2L] != 0x0a) {
    fail(3L, "the peer sent no R value: use muster_plain() with ranks in other languages, and on all ranks or none")
  }
  unserialize(bytes)
}

# length() may have a method that counts something else.
count_of <- function(x) .Call(C_length, x)

shape_of <- function(x) list(type = typeof(x), length = count_of(x), attributes = attributes(x))

header_for <- function(x) {
  if (is_buffer(x) && !isS4(x) && count_of(x) > INLINE_LENGTH) shape_of(x) else list(value = x)
}

has_body <- function(header) !is.null(header[["type"]])

# The raw vectors that carry a header.
header_messages <- function(header) {
  bytes <- pack(header)
  if (length(bytes) <= HEADER_BYTES) list(bytes) else list(pack(list(next_header = length(bytes))), bytes)
}

# `take(n)` gets the next raw vector, of at most n bytes.
read_header <- function(take) {
  header <- unpack(take(HEADER_BYTES))
  if (is.null(header[["next_header"]])) header else unpack(take(header[["next_header"]]))
}

# Gives back the root's header on every rank.
broadcast_header <- function(group, header, root) {
  if (group$rank != root) return(read_header(function(n) .Call(C_broadcast, group$handle, NULL, "raw", n, root)))
  messages <- header_messages(header)
  length(messages[[1L]]) <- HEADER_BYTES
  for (message in messages) .Call(C_broadcast, group$handle, message, NULL, NULL, root)
  header
}

send_header <- function(group, header, dest, tag) {
  for (message in header_messages(header)) .Call(C_send, group$handle, message, dest, tag)
}

# Adds the `source` and `tag` under which the rest will come.
recv_header <- function(group, source, tag) {
  header <- read_header(function(n) {
    message <- .Call(C_recv, group$handle, "raw", n, source, tag)
    source <<- message$source
    tag <<- message$tag
    message$value
  })
  c(header, source = source, tag = tag)
}

# The shape that a plain group's rank is told to expect.
expected_shape <- function(like) {
  if (is.null(like)) refuse("like", "in a plain group it must give the type and length to expect")
  shape_of(buffer(like, "like"))
}

shaped <- function(elements, shape) {
  if (!is.null(shape$attributes) && length(elements) == shape$length) attributes(elements) <- shape$attributes
  elements
}
