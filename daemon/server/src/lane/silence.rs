//! When a job's ranks are told that one of its nodes is silent.
//!
//! Most ranks that it holds up are on nodes with no link to it. So each lane passes the news on, once, over the links
//! that it has.

use std::time::{Duration, Instant};

use muster_api::{Error, ErrorKind, Node, link::Silence, name_ranks};

use super::queue::CommandQueues;
use crate::job::Job;

/// A rank that begins to wait this long after the last sign of a silence is not told of it.
const STANDS_FOR: Duration = Duration::from_secs(1);
/// A sign within this time of the last belongs to the same silence. A link that is dialled anew takes less to show it.
const SAME_WITHIN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Warnings {
    /// What another node has passed on since the last tick.
    pub(super) heard: Option<Silence>,
    last_sign: Option<Instant>,
}

impl Warnings {
    /// `seen` is a silence on one of this lane's own links. Returns what is news, and so is to be passed on.
    pub(super) fn tick(
        &mut self,
        now: Instant,
        seen: Option<Silence>,
        job: &Job,
        queues: &CommandQueues,
    ) -> Option<Silence> {
        let Some(silence) = seen.or(self.heard.take()) else {
            if self.last_sign.is_some_and(|last| now >= last + STANDS_FOR) {
                queues.warn(None);
            }
            self.last_sign.take_if(|last| now >= *last + SAME_WITHIN);
            return None;
        };
        if self.last_sign.replace(now).is_some() {
            return None;
        }
        let ranks = (0..).zip(&job.nodes).filter(|&(_, &node)| node == Node(silence.node));
        let ranks: Vec<u32> = ranks.map(|(rank, _)| rank).collect();
        let text = silence.text.replace(char::is_control, " ");
        let warning = format!("still waiting, perhaps for {}: {text}", name_ranks(&ranks));
        queues.warn(Some(&Error::new(ErrorKind::Unreachable, warning)));
        Some(silence)
    }
}
