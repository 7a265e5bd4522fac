# Mistakes, failures and interrupts, on three ranks.
source("check.R")

# Mistakes that all ranks make alike have no effect.
refused(muster_allreduce(list(), 1), "group")
refused(muster_allreduce(world, "1"), "not of type character")
refused(muster_allreduce(world, factor("a")), "factor")
refused(muster_allreduce(world, 1, sum), "op")
refused(muster_allreduce(world, 1, "band"), "does not apply")
refused(muster_allreduce(world, as.raw(1)), "does not apply")
for (root in list(-1, 3, 0.5, NA, 0:1, "0")) refused(muster_reduce(world, 1, root = root), "root")
refused(muster_reduce_scatter(world, 1:4), "do not divide")
refused(muster_reduce_scatter(world, 1:4, counts = c(1, 1, 1)), "add up to 4")
refused(muster_scatter(world, list(1, 2), root = rank), "each of the 3 ranks")
refused(muster_send(world, 1, 1, tag = -1), "tag")
refused(muster_recv(muster_plain(world)), "like")
refused(muster_allreduce(muster_plain(world), NA, "any"), "NA")
refused(muster_alltoall(muster_plain(world), list(1, 2, 3:4)), "one length")
refused(muster_subgroup(world, c(0, 0)), "ranks")
same(tryCatch(muster_broadcast(world, stop("mine"), root = rank), error = conditionMessage), "mine")
same(conditionCall(refused(muster_send(world, 1, 9), "dest")), quote(muster_send(world, 1, 9)))
refused(muster_barrier(unserialize(serialize(world, NULL))), "another process")
same(muster_allreduce(world, 1L), 3L)

# A collective that fails on one rank alone does not pair its next with the others' last.
shifted <- muster_duplicate(world)
if (rank == 0) refused(muster_allreduce(shifted, "1"), "not of type character")
fails(muster_allreduce(shifted, 1L), "muster_mismatch", "refused")

closed <- muster_duplicate(world)
muster_close(closed)
muster_close(closed)
refused(muster_barrier(closed), "closed")

# A forked child cannot use its parent's groups, and its finalizers leave them alone.
child <- parallel::mcparallel({
  error <- tryCatch(muster_barrier(world), error = conditionMessage)
  rm(world)
  gc()
  error
})
stopifnot(grepl("forked child", parallel::mccollect(child)[[1]]))
same(muster_allreduce(world, 1L), 3L)

fails(muster_allreduce(muster_duplicate(world), numeric(200 + 9 * rank)), "muster_mismatch", "x f64 (sum)")
fails(muster_allreduce(muster_duplicate(world), if (rank == 0) 1L else as.raw(1), "bor"), "muster_mismatch")
muster_send(muster_plain(world), as.raw(1:9), rank)
fails(muster_recv(world, rank), "muster_mismatch", "muster_plain")

# An interrupt ends a blocking call and aborts its group, and no other. Its handler runs inside the wait, so it is kept
# out of the library, and so are the finalizers of its garbage.
press_ctrl_c <- keyboard()
garbage <- muster_duplicate(world)
group <- muster_duplicate(world)
if (rank == 0) {
  stopifnot(interrupted(withCallingHandlers(muster_allreduce(group, 1), interrupt = function(condition) {
    refused(muster_close(group), "handler")
    garbage <<- NULL
    gc()
  })))
  muster_close(closed)
} else {
  # This matches the first of the call's two operations, so rank 0 is then inside the call.
  muster_allreduce(muster_plain(group), 1)
  muster_barrier(muster_subgroup(world, 1:2))
  if (rank == 1) press_ctrl_c(at = 0)
  # The finalizer has run after all.
  fails(muster_recv(garbage, 0), "muster_rank_failed")
}
muster_barrier(world)
fails(muster_barrier(group), "muster_aborted")

# A rank that never calls is named.
hasty <- muster_init(paste0(Sys.getenv("MUSTER_JOB"), "-hasty"), rank, size, timeout = 3)
if (rank == 0) same(fails(muster_barrier(hasty), "muster_timeout")$ranks, 1:2)
muster_barrier(world)

# The others go on without a rank that leaves.
if (rank == 1) quit()
same(fails(muster_allreduce(world, 1), "muster_rank_failed")$ranks, 1L)
same(muster_allgather(muster_shrink(world), rank), list(0L, 2L))
