//! What the checker can find wrong.

use muster_api::{Node, Rank};

/// A fault, and where it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("node {node}{}: {fault}", .step.map(|step| format!(", step {step}")).unwrap_or_default())]
pub struct Flaw {
    /// Whose schedule has it.
    pub node: Node,
    /// The step at fault, unless one is missing.
    pub step: Option<usize>,
    /// What is wrong.
    pub fault: Fault,
}

/// A way in which schedules can be wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Fault {
    #[error("there must be one schedule for each node")]
    ScheduleCount,
    #[error("it uses a value that no earlier step yields")]
    NoSuchValue,
    #[error("its part is not one of the parts")]
    NoSuchPart,
    #[error("its peer is not another node of the group")]
    NoSuchPeer,
    #[error("rank {0} is not on this node")]
    ForeignRank(Rank),
    #[error("rank {0} has no block {1}")]
    NoSuchBlock(Rank, u32),
    #[error("the messages between two nodes must be numbered from 0, each once")]
    MessageNumber,
    #[error("nothing receives this message")]
    NeverReceived,
    #[error("nothing sends this message")]
    NeverSent,
    #[error("it takes one part for another")]
    WrongPart,
    #[error("it waits for itself")]
    Deadlock,
    #[error("nothing uses its value")]
    Unused,
    #[error("it reads what another step reads, or cuts the block differently")]
    ReadTwice,
    #[error("it writes what another step writes, or cuts the block differently")]
    WrittenTwice,
    #[error("some of block {1} of rank {0} is never written")]
    NeverWritten(Rank, u32),
    #[error("it takes one block for another")]
    WrongBlock,
    #[error("it counts rank {0} twice")]
    Doubled(Rank),
    #[error("it lacks rank {0}")]
    Missing(Rank),
    #[error("it holds rank {0}, which does not belong")]
    Stray(Rank),
    #[error("it has nothing to combine")]
    NeedlessCombine,
    #[error("its terms are not the number of ranks that contribute to a reduction")]
    WrongTerms,
    #[error("no combine has completed this result")]
    Incomplete,
    #[error("it combines a completed result")]
    CombinedAfterCompletion,
    #[error("another rank's result is grouped differently, so its bits may differ")]
    DifferentBits,
    #[error("it rounds f16 or bf16 too often")]
    RoundedTooOften,
    #[error("it is not a left fold in rank order")]
    OutOfOrder,
}
