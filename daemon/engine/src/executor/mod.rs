//! Runs one node's [`Schedule`](muster_schedule::Schedule) over its ranks' buffers.
//!
//! Each step is a stream of slabs with a watermark. A step handles slab `k` when the values that it uses have
//! reached `k`, and runs only a few slabs ahead of the steps that use its own. So scratch memory is bounded, and
//! whatever does not depend on a local rank goes ahead without it.
//!
//! The executor reads, combines and writes. It hands each send and receive that may be able to move to its owner,
//! and knows nothing of how their slabs travel.

mod caller;
mod program;
mod run;
#[cfg(test)]
mod tests;

pub(crate) use caller::Caller;
pub(crate) use program::{Program, Work};
pub(crate) use run::{CountMismatch, Executor, Workspace};
