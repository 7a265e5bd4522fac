//! Opens direct links, hands them out, and notices when their connections fail.

use std::{
    io::{self, Read, Write},
    mem,
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use muster_api::{Error, GroupId, Result, v1::FetchLink};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};

use super::{
    open::{Delivery, Open, Phase},
    repair::Repair,
    table::{End, Group, Key, State, Table},
};
use crate::net::{
    task::Task,
    transport::{DirectStream, Network, PeerId, Reading, accept_direct, dial_direct, is_failing, is_stalled},
};

/// How long, and for how many links, a call waits for this node's leader to ask for it. The dialer then tries again.
const OFFERED_FOR: Duration = Duration::from_secs(10);
const MOST_OFFERS: usize = 256;
/// A leader that waits tells of a reset at once. This finds one that only the other's end has seen, and an outage.
const SWEEP: Duration = Duration::from_secs(1);
/// Where there is another route to take, an outage is worth finding soon.
const QUICK_SWEEP: Duration = Duration::from_millis(200);
const SAMPLE_EVERY: Duration = Duration::from_millis(100);

/// All of a daemon's direct links.
pub(crate) struct DirectLinks {
    network: Arc<Network>,
    table: Table,
    /// Calls that no leader has asked for yet.
    offers: Mutex<Vec<(Instant, Key, DirectStream)>>,
    registered: Notify,
}

/// Keeps a group's links open.
pub(crate) struct Registration(Table, Group);

impl Drop for Registration {
    fn drop(&mut self) {
        let ends = self.0.0.lock().remove(&self.1);
        drop(ends);
    }
}

fn confirm(stream: DirectStream) -> State {
    match (&stream.socket).write_all(&[1]) {
        Ok(()) => State::Open(Open::new(stream)),
        Err(_) => State::Awaited,
    }
}

impl DirectLinks {
    /// Also starts taking other daemons' calls, on this runtime.
    pub(crate) fn start(network: Arc<Network>) -> Arc<DirectLinks> {
        let (table, offers, registered) = Default::default();
        let links = Arc::new(DirectLinks { network, table, offers, registered });
        tokio::spawn(links.clone().accept());
        tokio::spawn(links.clone().sweep());
        links
    }

    fn repair(&self, key: Key, dials: bool) -> Repair {
        Repair { network: self.network.clone(), table: self.table.clone(), key, dials }
    }

    async fn accept(self: Arc<Self>) {
        loop {
            let called = timeout(OFFERED_FOR, accept_direct(&self.network)).await;
            self.offers.lock().retain(|(since, ..)| since.elapsed() < OFFERED_FOR);
            let Some(((key, generation), stream)) = called.ok().and_then(|it| Some((Key::of(&it)?, it))) else {
                continue;
            };
            let mut stream = Some(stream);
            self.table.with(key, |end| stream.take().map(|stream| self.take_call(key, end, stream, generation)));
            let mut offers = self.offers.lock();
            if let Some(stream) = stream.filter(|_| generation == 0 && offers.len() < MOST_OFFERS) {
                offers.push((Instant::now(), key, stream));
            }
        }
    }

    fn take_call(&self, key: Key, End { state, dials, .. }: &mut End, stream: DirectStream, generation: u64) {
        let cause = "the other daemon has found it broken";
        match state {
            State::Awaited if generation == 0 => *state = confirm(stream),
            // The confirmation was lost.
            State::Open(open) if generation == 0 && !open.is_handed_out() => *state = confirm(stream),
            State::Open(open) if !*dials && generation > open.latest => {
                open.latest = generation;
                self.repair(key, false).start(open, cause, Some((stream, generation)));
            }
            State::Open(open) if *dials && generation > open.generation && !matches!(open.phase, Phase::Broken) => {
                open.route = stream.route;
                self.repair(key, true).start(open, cause, None);
            }
            _ => {}
        }
    }

    async fn sweep(self: Arc<Self>) {
        let mut period = SWEEP;
        loop {
            if self.table.0.lock().is_empty() {
                self.registered.notified().await;
            }
            let end = Instant::now() + period;
            while Instant::now() < end {
                self.sample();
                tokio::time::sleep(SAMPLE_EVERY).await;
            }
            period = SWEEP;
            for (&group, ends) in self.table.0.lock().iter_mut() {
                for (&(peer, subflow), end) in ends {
                    self.examine(Key { group, peer, subflow }, end);
                    period = if end.routes > 1 { QUICK_SWEEP } else { period };
                }
            }
        }
    }

    fn examine(&self, key: Key, End { state, dials, routes, returning, backoff, .. }: &mut End) {
        let State::Open(open) = state else { return };
        if !open.is_connected() {
            return;
        }
        let is_stalled = *routes > 1 && is_stalled(open.socket.as_fd());
        let is_away = open.route % *routes != key.subflow % *routes;
        if is_stalled || is_failing(open.socket.as_fd()) {
            open.route += usize::from(is_stalled);
            self.repair(key, *dials).start(open, "it has ended or stalled", None);
        } else if *dials && is_away && returning.as_ref().is_none_or(Task::is_finished) {
            let delay = backoff.next(Instant::now());
            *returning = Some(Task::spawn(self.repair(key, true).return_after(delay)));
        }
    }

    /// Meters the links, and keeps the queues of busy ones short while several jobs have links.
    fn sample(&self) {
        let (mut groups, now) = (self.table.0.lock(), Instant::now());
        let is_shared = groups.keys().next().is_some_and(|first| groups.keys().any(|(job, _)| *job != first.0));
        for ((peer, _), End { state, throttle, .. }) in groups.values_mut().flatten() {
            if let State::Open(open) = state {
                throttle.adjust(open.socket.as_fd(), now, is_shared);
                self.network.meters.note(peer.address, Reading::of_tcp(open.socket.as_fd()));
            }
        }
    }

    /// Lets a group have links, for as long as the result is kept.
    pub(crate) fn register(&self, job: GroupId, group: GroupId) -> Registration {
        self.table.0.lock().entry((job, group)).or_default();
        self.registered.notify_one();
        Registration(self.table.clone(), (job, group))
    }

    /// A leader asks for its group's link to `peer`, or for that link's next connection. `reserve` is called for a
    /// new link, with the number that the group has, and gives what is to be kept with it.
    pub(crate) fn ask(
        self: &Arc<Self>,
        job: GroupId,
        (peer, dials): (PeerId, bool),
        FetchLink { group, holds, broke_off, subflow, .. }: FetchLink,
        reserve: impl FnOnce(usize) -> Result<Box<dyn Send>>,
    ) -> Result<Delivery> {
        let subflow = subflow as usize;
        let (key, mut groups) = (Key { group: (job, GroupId(group)), peer, subflow }, self.table.0.lock());
        let ends = groups.get_mut(&key.group).ok_or_else(|| Error::invalid("group", "it has no stage"))?;
        let mut calls = false;
        if !ends.contains_key(&(peer, subflow)) {
            let (_reserved, mut offers) = (reserve(ends.len())?, self.offers.lock());
            let offer = offers.extract_if(.., |offer| offer.1 == key).last();
            let state = offer.map_or(State::Awaited, |offer| confirm(offer.2));
            let (routes, (throttle, returning, backoff)) =
                (self.network.routes(peer, peer.address).len(), Default::default());
            ends.insert((peer, subflow), End { state, dials, throttle, routes, returning, backoff, _reserved });
            calls = dials;
        }
        let Some(End { state, routes, .. }) = ends.get_mut(&(peer, subflow)) else { return Ok(Delivery::default()) };
        *state = match mem::replace(state, State::Awaited) {
            State::Unconfirmed(stream) => match (&stream.socket).read(&mut [0]) {
                Ok(1) => State::Open(Open::new(stream)),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => State::Unconfirmed(stream),
                _ => {
                    calls = true;
                    State::Awaited
                }
            },
            // The group has its link, and its leader asks for further subflows ever more seldom.
            State::Failed(_) if subflow > 0 => {
                calls = true;
                State::Awaited
            }
            other => other,
        };
        if calls {
            tokio::spawn(self.clone().dial(key));
        }
        match state {
            State::Open(open) => {
                if open.is_connected() && holds == Some(open.generation) && !broke_off.is_empty() {
                    self.repair(key, dials).start(open, &broke_off.chars().take(200).collect::<String>(), None);
                }
                open.deliver(holds, *routes).inspect(|_| self.repair(key, dials).keep_replaying(open))
            }
            State::Failed(error) => Err(error.clone()),
            _ => Ok(Delivery::default()),
        }
    }

    async fn dial(self: Arc<Self>, key: Key) {
        let state = match dial_direct(&self.network, key.peer, key.label(0), key.subflow).await {
            Ok(stream) => State::Unconfirmed(stream),
            Err(failure) => {
                let error = failure.into_error(key.peer.address);
                tracing::info!(peer = %key.peer, "a group goes without a direct link: {error}");
                State::Failed(error)
            }
        };
        self.table.with(key, |end| end.state = state);
    }
}
