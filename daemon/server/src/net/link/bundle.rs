//! One link: the subflows to a daemon, and how its frames are dealt to them.
//!
//! The first subflow is always there, and carries all urgent frames. An end that has bulk data to send opens more, if
//! there are several routes or one flow is the limit. Each outlives its connections, so none of its records is ever
//! sent on another: when its route fails, the subflow itself moves.

use std::{
    rc::Rc,
    task::Waker,
    time::{Duration, Instant},
};

use muster_api::{Error, Result, link::hello::Answer, v1::LinkStatus};
use muster_engine::Pool;
use muster_wire::{Flows, MOST_SUBFLOWS, Striper};

use super::{
    dialer::Dialer,
    event::{Event, unreachable},
    frame::Frame,
    hello::{Greeting, Step},
    subflow::Subflow,
};
use crate::net::transport::{PeerId, Stream};

/// After this many bytes the lane's other work gets its turn.
const QUOTA: u64 = 512 << 10;

pub(super) struct Link {
    /// It also holds the link's queue of bulk frames, and puts together those that arrive.
    pub(super) first: Subflow,
    further: Vec<Subflow>,
    /// How many subflows this end has dialled, and whether it has had a reason to.
    dialled: usize,
    has_had_bulk: bool,
    flows: Flows,
    striper: Striper,
    is_reported_silent: bool,
}

impl Link {
    pub(super) fn new(now: Instant, dialer: Dialer, lane: &Waker) -> Link {
        Link {
            first: Subflow::first(now, dialer, lane),
            further: Vec::new(),
            dialled: 1,
            has_had_bulk: false,
            flows: Flows::new(1, Duration::ZERO),
            striper: Striper::default(),
            is_reported_silent: false,
        }
    }

    #[inline]
    pub(super) fn peer(&self) -> PeerId {
        self.first.dialer.peer
    }

    #[inline]
    fn all(&self) -> impl Iterator<Item = &Subflow> {
        [&self.first].into_iter().chain(&self.further)
    }

    #[inline]
    fn all_mut(&mut self) -> impl Iterator<Item = &mut Subflow> {
        [&mut self.first].into_iter().chain(&mut self.further)
    }

    #[inline]
    fn subflow(&self, number: usize) -> &Subflow {
        number.checked_sub(1).map_or(&self.first, |index| &self.further[index])
    }

    /// A further subflow, which is made if it is new.
    fn further(&mut self, now: Instant, number: usize) -> &mut Subflow {
        while self.further.len() < number {
            self.further.push(self.first.another(now, self.further.len() + 1));
        }
        &mut self.further[number - 1]
    }

    /// The other daemon calls.
    pub(super) fn greeted(&mut self, now: Instant, greeting: Greeting, stream: Stream) {
        match greeting.hello.subflow as usize {
            0 => self.first.greeted(greeting, stream),
            number if number < MOST_SUBFLOWS && self.first.dialer.is_paired_as(greeting.hello.first) => {
                self.further(now, number).greeted(greeting, stream);
            }
            _ => self.first.dialer.turn_down(stream, Answer::Unknown),
        }
    }

    /// Whether news of the task with this number still matters.
    pub(super) fn is_served_by(&self, task: u64) -> bool {
        self.all().any(|subflow| subflow.dialer.is_served_by(task))
    }

    /// Takes news of one of its tasks. Returns whether that has brought its first connection.
    pub(super) fn step(&mut self, now: Instant, task: u64, step: Step) -> Result<bool> {
        if let Some(subflow) = self.further.iter_mut().find(|subflow| subflow.dialer.is_served_by(task)) {
            return subflow.step(now, step).map(drop).or_else(|error| subflow.do_without(error)).map(|()| false);
        }
        let has_opened = self.first.step(now, step)?;
        if has_opened {
            let (routes, round_trip) = (self.first.dialer.routes, self.first.round_trip().unwrap_or_default());
            (self.flows, self.striper) = (Flows::new(routes, round_trip), Striper::new(routes, round_trip));
        }
        Ok(has_opened)
    }

    #[inline]
    pub(super) fn push(&mut self, frame: Frame, urgent: bool) {
        self.has_had_bulk |= !urgent && frame.header.payload_len() > 0;
        self.first.push(frame, urgent);
    }

    #[inline]
    pub(super) fn sent(&self) -> u64 {
        self.further.iter().fold(self.first.sent(), |sum, subflow| sum + subflow.sent())
    }

    /// Reads a bounded amount, and returns whether there was anything. An error ends the link.
    #[inline]
    pub(super) fn read(&mut self, now: Instant, pool: &Rc<Pool>, mut deliver: impl FnMut(Event)) -> Result<bool> {
        let mut heard = self.first.read(now, None, pool, &mut deliver)?;
        for subflow in &mut self.further {
            heard |= subflow.read(now, Some(&mut self.first.channel), pool, &mut deliver)?;
        }
        Ok(heard)
    }

    /// Writes a bounded amount. Returns how much, and whether the lane should come back at once. `rivals` is the number
    /// of the lane's links that have data waiting.
    #[inline]
    pub(super) fn write(&mut self, now: Instant, rivals: usize, mut deliver: impl FnMut(Event)) -> (u64, bool) {
        let (before, wanted) = (self.sent(), self.flows.wanted());
        if self.dialled < wanted && self.has_had_bulk {
            self.dial(now, wanted);
        }
        let count = wanted.min(self.dialled);
        self.first.set_striped(count > 1);
        let mut busy = self.all_mut().fold(false, |busy, subflow| subflow.write(&mut deliver) | busy);
        if self.first.channel.writer.has_bulk() || count > 1 && self.striper.is_busy() {
            busy |= self.stripe(count, rivals, &mut deliver);
        }
        (self.sent() - before, busy)
    }

    #[cold]
    fn dial(&mut self, now: Instant, wanted: usize) {
        for number in std::mem::replace(&mut self.dialled, wanted)..wanted {
            self.further(now, number).open();
        }
    }

    /// Times the first `count` subflows. If they are several, it deals them bulk records until the one whose turn it is
    /// has no room.
    fn stripe(&mut self, count: usize, rivals: usize, deliver: &mut impl FnMut(Event)) -> bool {
        let (now, mut striper, mut dealt) = (Instant::now(), std::mem::take(&mut self.striper), 0);
        let served = striper.observe(now, count, |number| self.subflow(number).load());
        while count > 1 && dealt < QUOTA && self.first.channel.writer.has_bulk() {
            let (number, piece) = striper.pick(now, 0, |number| self.subflow(number).is_full());
            if self.subflow(number).is_full() {
                break;
            }
            let mut other = number.checked_sub(1).map(|index| &mut self.further[index]);
            let bytes = self.first.channel.deal(other.as_mut().map(|it| &mut it.channel), piece, &mut *deliver);
            self.first.flush(&mut *deliver);
            if let Some(other) = other {
                other.flush(&mut *deliver);
            }
            if bytes == 0 {
                break;
            }
            striper.gave(now, number, bytes);
            dealt += bytes;
        }
        self.striper = striper;
        if let Some(served) = served.filter(|_| rivals <= Flows::MOST_RIVALS) {
            self.flows.note(served, self.first.has_backlog());
        }
        dealt > 0
    }

    /// Does what its subflows' silence calls for. An error ends the link.
    pub(super) fn tick(&mut self, now: Instant, is_shared: bool) -> Result<()> {
        self.report_silence(now);
        self.all_mut().try_for_each(|subflow| subflow.tick(now, is_shared))
    }

    fn report_silence(&mut self, now: Instant) {
        let (address, lane, silence) = (self.peer(), self.first.dialer.connector.lane, self.silence(now));
        match (std::mem::replace(&mut self.is_reported_silent, silence.is_some()), silence) {
            (false, Some(silence)) => tracing::warn!(%address, lane, "{silence}"),
            (true, None) => tracing::info!(%address, lane, "a silent daemon answers again"),
            _ => {}
        }
    }

    /// What to tell of the daemon, if it is silent.
    pub(super) fn silence(&self, now: Instant) -> Option<Error> {
        self.first.monitor.silence(now)?;
        Some(if self.first.monitor.does_kernel_answer(now) {
            unreachable(self.peer(), "is silent, but its host answers: it is stopped or slow, and is waited for")
        } else {
            let timeout = self.first.dialer.connector.timeout;
            unreachable(self.peer(), format_args!("is silent: it counts as failed if that lasts for {timeout:?}"))
        })
    }

    pub(super) fn trim(&mut self) {
        self.all_mut().for_each(|subflow| subflow.channel.trim());
    }

    /// A link that has never been open is shown only once it is silent.
    pub(super) fn status(&self, now: Instant) -> Option<LinkStatus> {
        let ((transport, connections), silence) = (self.first.connections, self.first.monitor.silence(now));
        (connections > 0 || silence.is_some()).then(|| LinkStatus {
            peer: self.peer().to_string(),
            transport: transport.into(),
            lane: self.first.dialer.connector.lane,
            sent_bytes: self.sent(),
            received_bytes: self.all().map(|subflow| subflow.channel.received()).sum(),
            silent_ms: silence.map_or(0, |silence| silence.as_millis() as u64),
            host_answers: silence.is_some() && self.first.monitor.does_kernel_answer(now),
            resumed: self.all().map(|subflow| subflow.connections.1.saturating_sub(1)).sum(),
        })
    }

    #[cfg(test)]
    pub(super) fn reset(&mut self) {
        self.all_mut().for_each(|subflow| subflow.break_off(&std::io::ErrorKind::ConnectionReset.into()));
    }
}
