//! A group's agreements, each of which is single-decree Paxos among the group's nodes on a list of its members' votes.
//!
//! A node promises only once each of its members has voted or has gone, and its promise carries their votes. A
//! proposer waits for every node that it can reach, so a slow rank is never left out. Quorums overlap, so all who get
//! an answer get the same one, whoever dies meanwhile. A node takes part in an agreement only once it knows how the one
//! before has ended, so at most one of them replaces the group.

mod callers;
mod paxos;
mod survivors;
mod voters;

pub(crate) use self::{callers::Caller, paxos::Agreement, voters::Voters};
