# The reductions.

# `flags` and the counts are those of a reduce-scatter; other kinds have one block.
combine <- function(group, kind, x, rule, root = 0L, flags = flags_of(x, rule), counts = NULL, flag_counts = NULL) {
  values <- list(encode(x, rule), rule$dtype, rule$reduction, counts)
  flags <- if (rule$has_flags) list(flags, FLAGS_RULE$dtype, FLAGS_RULE$reduction, flag_counts)
  results <- indivisibly(group, .Call(C_reduce, group$handle, kind, root, values, flags))
  if (!is.null(results$values)) decode(results$values, results$flags, rule)
}

combine_whole <- function(group, kind, x, op, root = 0L) {
  rule <- rule_for(group, x, op)
  result <- combine(group, kind, x, rule, root)
  if (is.null(result)) invisible() else shaped(result, result_shape(x, rule))
}

muster_reduce <- function(group, x, op = "sum", root = 0L) {
  group <- open_collective(group)
  one_rank(group, root, "root")
  combine_whole(group, "reduce", x, op, root)
}

muster_allreduce <- function(group, x, op = "sum") {
  group <- open_collective(group)
  combine_whole(group, "allreduce", x, op)
}

muster_scan <- function(group, x, op = "sum") {
  group <- open_collective(group)
  combine_whole(group, "scan", x, op)
}

muster_reduce_scatter <- function(group, x, op = "sum", counts = NULL) {
  group <- open_collective(group)
  rule <- rule_for(group, x, op)
  n <- count_of(x)
  if (is.null(counts)) {
    if (n %% group$size != 0) refuse("x", n, " elements do not divide among ", group$size, " ranks: give counts")
  } else if (length(counts) != group$size || !are_whole(counts, 0, n) || sum(as.double(counts)) != n) {
    refuse("counts", "they must be ", group$size, " whole numbers that add up to ", n)
  } else {
    counts <- as.double(counts)
  }
  blocks <- if (is.null(counts)) rep(n / group$size, group$size) else counts
  result <- combine(group, "reduce_scatter", x, rule,
    flags = unlist(lapply(.Call(C_pieces, x, blocks), flags_of, rule)),
    counts = counts, flag_counts = if (!is.null(counts)) ceiling(counts / FLAGS_PER_BYTE)
  )
  if (!is.null(names(x))) names(result) <- names(x)[sum(blocks[seq_len(group$rank)]) + seq_along(result)]
  result
}
