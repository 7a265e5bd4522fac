# Starting delta calls. Each makes the same operations as its ordinary form, so the two match each other.

# `peer` and `detail` are as in src/delta.c.
delta_move <- function(group, kind, shape, peer, detail, gives) {
  values <- .Call(C_delta, group$handle, kind, shape$type, shape$length, NULL, peer, detail)
  new_request(kind, shape, gives = gives, gets = !gives, values = values)
}

shape_to_give <- function(like) {
  if (isS4(buffer(like, "like"))) refuse("like", "an S4 object cannot be given in parts")
  shape_of(like)
}

# An ordinary call may have put the whole value in its header.
delta_take <- function(group, kind, header, peer, detail) {
  if (has_body(header)) return(delta_move(group, kind, header, peer, detail, gives = FALSE))
  shape <- list(type = typeof(header[["value"]]), length = length(header[["value"]]))
  new_request(kind, shape, gives = FALSE, gets = TRUE, header = header)
}

muster_delta_send <- function(group, like, dest, tag = 0L) {
  group <- open_group(group)
  one_rank(group, dest, "dest")
  whole(tag, "tag")
  shape <- shape_to_give(like)
  indivisibly(group, {
    if (!group$plain) send_header(group, shape, dest, tag)
    delta_move(group, "send", shape, dest, tag, gives = TRUE)
  })
}

muster_delta_recv <- function(group, source = NULL, tag = NULL, like = NULL) {
  group <- open_group(group)
  from <- list(source = source_or_any(group, source), tag = tag_or_any(tag))
  expected <- if (group$plain) c(expected_shape(like), from)
  indivisibly(group, {
    header <- if (group$plain) expected else recv_header(group, from$source, from$tag)
    delta_take(group, "recv", header, header$source, header$tag)
  })
}

muster_delta_broadcast <- function(group, like = NULL, root = 0L) {
  group <- open_collective(group)
  is_root <- one_rank(group, root, "root") == group$rank
  header <- if (is_root) shape_to_give(like) else if (group$plain) expected_shape(like)
  indivisibly(group, {
    if (!group$plain) header <- broadcast_header(group, header, root)
    if (is_root) {
      delta_move(group, "broadcast", header, root, 0L, gives = TRUE)
    } else {
      delta_take(group, "broadcast", header, root, 0L)
    }
  })
}

delta_combine <- function(group, kind, like, op, root) {
  shape_to_give(like)
  rule <- rule_for(group, like, op)
  shape <- result_shape(like, rule)
  post <- function(type, length, rule) .Call(C_delta, group$handle, kind, type, length, rule$dtype, root, rule$reduction)
  indivisibly(group, {
    values <- post(switch(rule$wire, f64 = "double", i32 = "integer", "raw"), shape$length, rule)
    flags <- if (rule$has_flags) post("raw", ceiling(shape$length / FLAGS_PER_BYTE), FLAGS_RULE)
    gets <- kind == "allreduce" || root == group$rank
    new_request(kind, shape, gives = TRUE, gets = gets, values = values, flags = flags, rule = rule)
  })
}

muster_delta_reduce <- function(group, like, op = "sum", root = 0L) {
  group <- open_collective(group)
  one_rank(group, root, "root")
  delta_combine(group, "reduce", like, op, root)
}

muster_delta_allreduce <- function(group, like, op = "sum") {
  group <- open_collective(group)
  delta_combine(group, "allreduce", like, op, 0L)
}
