\name{muster_error}
\alias{muster_error}
\title{Errors and Interrupts}
\description{
  A call ends with the right result or with a condition of class \code{muster_error} and one of these:
  \tabular{ll}{
    \code{muster_invalid_argument} \tab The call was wrong and moved no data. Unless all ranks err alike in a collective, the next one is a mismatch. \cr
    \code{muster_rank_failed} \tab The ranks in \code{$ranks} have died or left. \cr
    \code{muster_mismatch} \tab Ranks disagree about an operation. \cr
    \code{muster_timeout} \tab The ranks in \code{$ranks} had not called by the deadline. \cr
    \code{muster_aborted} \tab A rank aborted the group. \cr
    \code{muster_daemon_lost} \tab This node's daemon has gone. \cr
    \code{muster_no_daemon} \tab No daemon answers at the socket. \cr
    \code{muster_unreachable} \tab The rendezvous daemon does not answer. \cr
    \code{muster_refused} \tab The other side has another key, version or owner. \cr
    \code{muster_limit} \tab A stated limit would be passed. \cr
    \code{muster_system} \tab A system call failed.
  }
}
\details{
  Ctrl-C ends any wait with R's usual \code{interrupt} condition, and \code{\link{setTimeLimit}} applies too. Leaving
  a blocking call that way aborts its group. A calling handler of the interrupt cannot itself call this package.
}
\examples{
tryCatch(
  muster_init("alone", rank = 0, size = 1, socket = "absent.sock"),
  muster_no_daemon = conditionMessage
)
}
