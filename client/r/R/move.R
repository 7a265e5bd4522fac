# The calls that move values without combining them.

muster_barrier <- function(group) invisible(.Call(C_barrier, open_group(group)$handle))

muster_broadcast <- function(group, x = NULL, root = 0L, like = x) {
  group <- open_collective(group)
  is_root <- one_rank(group, root, "root") == group$rank
  elements <- function(shape) {
    if (is_root) return(.Call(C_broadcast, group$handle, x, NULL, NULL, root))
    shaped(.Call(C_broadcast, group$handle, NULL, shape$type, shape$length, root), shape)
  }
  if (group$plain) {
    shape <- if (is_root) shape_of(buffer(x, "x")) else expected_shape(like)
    return(elements(shape))
  }
  header <- if (is_root) header_for(x)
  indivisibly(group, {
    header <- broadcast_header(group, header, root)
    if (has_body(header)) elements(header) else header[["value"]]
  })
}

muster_send <- function(group, x, dest, tag = 0L) {
  group <- open_group(group)
  one_rank(group, dest, "dest")
  whole(tag, "tag")
  if (group$plain) return(invisible(.Call(C_send, group$handle, buffer(x, "x"), dest, tag)))
  header <- header_for(x)
  indivisibly(group, {
    send_header(group, header, dest, tag)
    if (has_body(header)) .Call(C_send, group$handle, x, dest, tag)
  })
  invisible()
}

ANY <- -1L

source_or_any <- function(group, source) if (is.null(source)) ANY else one_rank(group, source, "source")

tag_or_any <- function(tag) if (is.null(tag)) ANY else whole(tag, "tag")

muster_recv <- function(group, source = NULL, tag = NULL, like = NULL, envelope = FALSE) {
  group <- open_group(group)
  from <- list(source = source_or_any(group, source), tag = tag_or_any(tag))
  one_flag(envelope, "envelope")
  elements <- function(header) {
    message <- .Call(C_recv, group$handle, header$type, header$length, header$source, header$tag)
    message$value <- shaped(message$value, header)
    message
  }
  message <- if (group$plain) {
    elements(c(expected_shape(like), from))
  } else {
    indivisibly(group, {
      header <- recv_header(group, from$source, from$tag)
      if (has_body(header)) elements(header) else header
    })
  }
  if (envelope) message else message[["value"]]
}

sizes_of <- function(vectors) vapply(vectors, count_of, 0, USE.NAMES = FALSE)

unpack_all <- function(bytes, sizes) lapply(.Call(C_pieces, bytes, sizes), unpack)

even_pieces <- function(group, x) .Call(C_pieces, x, rep(length(x) / group$size, group$size))

one_for_each_rank <- function(group, x) {
  if (!(is.list(x) || is.atomic(x)) || length(x) != group$size) {
    refuse("x", "it must be a list with an element for each of the ", group$size, " ranks")
  }
  as.list(x)
}

# The blocks of a plain group's scatter or alltoall, back to back.
even_blocks <- function(group, x) {
  x <- lapply(one_for_each_rank(group, x), function(block) as.vector(unclass(buffer(block, "x"))))
  if (length(unique(lengths(x))) > 1L || length(unique(vapply(x, typeof, ""))) > 1L) {
    refuse("x", "in a plain group its elements must have one type and one length")
  }
  unlist(x, use.names = FALSE)
}

muster_gather <- function(group, x, root = 0L) {
  group <- open_collective(group)
  is_root <- one_rank(group, root, "root") == group$rank
  if (group$plain) {
    all <- .Call(C_gather, group$handle, buffer(x, "x"), NULL, root)
    return(if (is_root) even_pieces(group, all) else invisible())
  }
  bytes <- pack(x)
  indivisibly(group, {
    sizes <- .Call(C_gather, group$handle, count_of(bytes), NULL, root)
    bytes <- .Call(C_gather, group$handle, bytes, as.double(sizes), root)
  })
  if (is_root) unpack_all(bytes, sizes) else invisible()
}

muster_allgather <- function(group, x) {
  group <- open_collective(group)
  if (group$plain) return(even_pieces(group, .Call(C_allgather, group$handle, buffer(x, "x"), NULL)))
  bytes <- pack(x)
  indivisibly(group, {
    sizes <- .Call(C_allgather, group$handle, count_of(bytes), NULL)
    bytes <- .Call(C_allgather, group$handle, bytes, sizes)
  })
  unpack_all(bytes, sizes)
}

muster_scatter <- function(group, x = NULL, root = 0L, like = NULL) {
  group <- open_collective(group)
  is_root <- one_rank(group, root, "root") == group$rank
  if (group$plain) {
    all <- if (is_root) even_blocks(group, x)
    shape <- if (is_root) shape_of(as.list(x)[[root + 1L]]) else expected_shape(like)
    return(shaped(.Call(C_scatter, group$handle, all, NULL, shape$type, shape$length, root), shape))
  }
  packed <- if (is_root) lapply(one_for_each_rank(group, x), pack)
  sizes <- sizes_of(packed)
  all <- unlist(packed, use.names = FALSE)
  unpack(indivisibly(group, {
    size <- .Call(C_scatter, group$handle, sizes, NULL, "double", 1, root)
    .Call(C_scatter, group$handle, all, sizes, "raw", size, root)
  }))
}

muster_alltoall <- function(group, x) {
  group <- open_collective(group)
  if (group$plain) return(even_pieces(group, .Call(C_alltoall, group$handle, even_blocks(group, x), NULL, NULL)))
  packed <- lapply(one_for_each_rank(group, x), pack)
  given <- sizes_of(packed)
  bytes <- unlist(packed, use.names = FALSE)
  indivisibly(group, {
    taken <- .Call(C_alltoall, group$handle, given, NULL, NULL)
    bytes <- .Call(C_alltoall, group$handle, bytes, given, taken)
  })
  unpack_all(bytes, taken)
}
