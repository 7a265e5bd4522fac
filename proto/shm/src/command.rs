//! What a rank can ask of its daemon, and how that is written in a slot.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use muster_api::{GroupId, Received, Signature, Vote};

use crate::{Descriptor, slot::Slot};

const NO_TIMEOUT: u64 = u64::MAX;

/// What a rank asks of its daemon.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Command {
    /// A send, a receive, or collective number `sequence`. The rank has run any that it skips by itself.
    Post {
        group: GroupId,
        sequence: u64,
        signature: Signature,
        timeout: Option<Duration>,
        input: Descriptor,
        output: Descriptor,
    },
    /// Collective number `sequence` is a broadcast that the rank has taken from the broadcast cache.
    Took { group: GroupId, sequence: u64, signature: Signature },
    /// Asks how an operation would run. The answer is a [`Forecast`].
    Forecast { group: GroupId, signature: Signature },
    /// Forms a group. Its members, numbered in the job, are one block of 32-bit words.
    Form { group: GroupId, members: Descriptor },
    /// Gives up the rank's place. The answer is any mismatch that the group has met.
    Free { group: GroupId },
    /// Asks for the [index](crate::Record::index) of the group's record, which is the answer's count.
    Open { group: GroupId },
    /// Collective number `sequence`, which the rank ran by itself, has failed as the group's record says.
    Failed { group: GroupId, sequence: u64 },
    /// The rank has stalled in collective number `sequence` on its direct links. It says so again while that lasts.
    Watch { group: GroupId, sequence: u64, signature: Signature, timeout: Option<Duration> },
    /// It has moved again, and has finished the collectives below `next`.
    Unwatch { group: GroupId, next: u64 },
    /// Is answered once the group's other nodes, or the job's, have seen the rank's operations on this lane.
    Flush { group: Option<GroupId> },
    /// Asks who is left of the group. The answer is a byte for each member, in the one block of `flags`.
    Shrink { group: GroupId, sequence: u64, flags: Descriptor },
    /// Votes in the group's next agreement. The answer counts those before, and `votes` has a word for each member.
    Vote { group: GroupId, vote: Vote, timeout: Option<Duration>, votes: Descriptor },
    /// Fails the group.
    Abort { group: GroupId },
    /// The rank is leaving the job, in good order unless it `crashed`. The answer is as for `Free`, over the lane's groups.
    Leave { crashed: bool },
}

/// How an operation would run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forecast {
    /// Input moves on in multiples of this many bytes, a power of two.
    pub slab: u64,
    /// What the cost model expects the whole to take.
    pub time: Duration,
}

/// A forecast comes back in the words of a slot that otherwise describe a message.
impl From<Forecast> for Received {
    fn from(Forecast { slab, time }: Forecast) -> Self {
        Received { source: slab.trailing_zeros(), tag: 0, count: time.as_nanos().try_into().unwrap_or(u64::MAX) }
    }
}

impl From<Received> for Forecast {
    fn from(Received { source, count, .. }: Received) -> Self {
        Forecast { slab: 1 << source.min(32), time: Duration::from_nanos(count) }
    }
}

impl Slot {
    /// Rank: writes a request, of whose input `input_ready` bytes are there already.
    #[inline]
    pub fn fill(&self, command: &Command, input_ready: u64) {
        let head = |code: u64, group: GroupId, sequence: u64, signature: Option<Signature>| {
            let [a, b, c] = signature.map_or([0; 3], |signature| signature.to_words());
            [code, group.0, a, b, c, sequence]
        };
        let none = Descriptor::default();
        let (head, input, output, timeout) = match *command {
            Command::Post { group, sequence, signature, timeout, input, output } => {
                (head(1, group, sequence, Some(signature)), input, output, timeout)
            }
            Command::Took { group, sequence, signature } => {
                (head(2, group, sequence, Some(signature)), none, none, None)
            }
            Command::Form { group, members } => (head(3, group, 0, None), members, none, None),
            Command::Free { group } => (head(4, group, 0, None), none, none, None),
            Command::Abort { group } => (head(5, group, 0, None), none, none, None),
            Command::Leave { crashed } => (head(6, GroupId(0), crashed.into(), None), none, none, None),
            Command::Open { group } => (head(7, group, 0, None), none, none, None),
            Command::Shrink { group, sequence, flags } => (head(8, group, sequence, None), none, flags, None),
            Command::Vote { group, vote, timeout, votes } => {
                (head(20, group, vote.to_word(), None), none, votes, timeout)
            }
            Command::Forecast { group, signature } => (head(9, group, 0, Some(signature)), none, none, None),
            Command::Failed { group, sequence } => (head(10, group, sequence, None), none, none, None),
            Command::Watch { group, sequence, signature, timeout } => {
                (head(12, group, sequence, Some(signature)), none, none, timeout)
            }
            Command::Unwatch { group, next } => (head(13, group, next, None), none, none, None),
            Command::Flush { group } => (head(11, group.unwrap_or_default(), 0, None), none, none, None),
        };
        let timeout = timeout.and_then(|limit| limit.as_nanos().try_into().ok()).unwrap_or(NO_TIMEOUT);
        for (word, value) in self.words.0.iter().zip(head.into_iter().chain(input.0).chain(output.0).chain([timeout])) {
            word.store(value, Relaxed);
        }
        self.reset(input_ready);
    }

    /// Daemon: a private copy of the request, unless it is garbage.
    #[inline]
    pub fn command(&self) -> Option<Command> {
        let [code, group, a, b, c, sequence, i0, i1, i2, i3, o0, o1, o2, o3, timeout] =
            self.words.0.each_ref().map(|w| w.load(Relaxed));
        let (group, input, output) = (GroupId(group), Descriptor([i0, i1, i2, i3]), Descriptor([o0, o1, o2, o3]));
        let timeout = (timeout != NO_TIMEOUT).then(|| Duration::from_nanos(timeout));
        let signature = || Signature::from_words([a, b, c]);
        Some(match code {
            1 => Command::Post { group, sequence, signature: signature()?, timeout, input, output },
            2 => Command::Took { group, sequence, signature: signature()? },
            3 => Command::Form { group, members: input },
            4 => Command::Free { group },
            5 => Command::Abort { group },
            6 => Command::Leave { crashed: sequence != 0 },
            7 => Command::Open { group },
            8 => Command::Shrink { group, sequence, flags: output },
            9 => Command::Forecast { group, signature: signature()? },
            10 => Command::Failed { group, sequence },
            11 => Command::Flush { group: Some(group).filter(|group| group.0 != 0) },
            12 => Command::Watch { group, sequence, signature: signature()?, timeout },
            13 => Command::Unwatch { group, next: sequence },
            20 => Command::Vote { group, vote: Vote::from_word(sequence)?, timeout, votes: output },
            _ => return None,
        })
    }
}
