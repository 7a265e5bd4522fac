//! All the jobs on one lane. This does no I/O and reads no clock, so the simulated cluster runs it as it is.

use std::time::Instant;

use muster_api::{
    GroupId,
    link::{Notice, Unknown, control::Message, notice::News},
};
use muster_engine::FrameKind;
use rustc_hash::FxHashMap;

use super::job::LaneJob;
use crate::net::{
    link::{Event, Outbox},
    transport::PeerId,
};

#[derive(Default)]
pub(super) struct Jobs {
    pub(super) running: FxHashMap<GroupId, LaneJob>,
    /// The answers to probes for jobs that are not here, with who sent them.
    strays: Vec<(PeerId, Notice)>,
}

impl Jobs {
    #[inline]
    pub(super) fn get(&mut self, now: Instant, id: GroupId) -> Option<&mut LaneJob> {
        let job = self.running.get_mut(&id)?;
        job.set_time(now);
        Some(job)
    }

    pub(super) fn each(&mut self, act: impl FnMut(&mut LaneJob)) {
        self.running.values_mut().for_each(act);
    }

    /// Takes what a link has brought, and gives back a message that is for no job.
    #[inline]
    pub(super) fn deliver(&mut self, now: Instant, from: PeerId, event: Event) -> Option<Message> {
        let id = match &event {
            Event::Frame(header, _) => header.job,
            Event::Sent(job, _) | Event::Control(Message::Notice(Notice { job, .. })) => *job,
            Event::Control(Message::Silence(silence)) => silence.job,
            Event::Control(_) => 0,
        };
        match (event, self.get(now, GroupId(id))) {
            (Event::Frame(header, payload), Some(LaneJob { groups, .. })) => {
                groups.engine.handle_frame(groups.now, &header, payload)
            }
            (Event::Sent(_, receipt), Some(job)) => job.groups.engine.handle_sent(receipt),
            (Event::Control(Message::Notice(notice)), Some(job)) => job.groups.engine.handle_notice(notice),
            (Event::Control(Message::Silence(silence)), Some(job)) => job.warnings.heard = Some(silence),
            (Event::Control(message), _) => return Some(message),
            (Event::Frame(header, _), None) if header.kind() == Some(FrameKind::Probe) => {
                let news = Some(News::Unknown(Unknown::default()));
                self.strays.push((from, Notice { job: header.job, node: header.message, group: 0, news }));
            }
            (Event::Frame(..) | Event::Sent(..), None) => {}
        }
        None
    }

    /// Does a bounded amount of each job's work, and returns whether there was any.
    #[inline]
    pub(super) fn poll(&mut self, now: Instant, links: &mut impl Outbox) -> bool {
        self.strays.drain(..).for_each(|(to, notice)| links.tell(to, Message::Notice(notice)));
        self.running.values_mut().fold(false, |busy, job| busy | job.poll(now, links))
    }

    /// Returns whether any had ended.
    #[inline]
    pub(super) fn remove_ended(&mut self) -> bool {
        self.running.extract_if(|_, job| job.is_over()).count() > 0
    }
}
