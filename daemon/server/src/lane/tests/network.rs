//! Links that are real from their frames down to their bytes, on connections and hosts that are simulated.
//!
//! The records, the replay rings and the heartbeat monitors are the daemon's own. A handshake is one step here.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{IoSlice, Read},
    rc::Rc,
    task::Poll,
    time::{Duration, Instant},
};

use muster_api::link::control::Message;
use muster_engine::Pool;
use muster_shm::Clock;
use muster_wire::Keys;
use rand::{prelude::*, rngs::SmallRng};

use super::link::Queued;
use crate::net::link::{Channel, Event, Frame, HeartbeatMonitor, Verdict};

pub const FAILURE_TIMEOUT: Duration = Duration::from_secs(3);
/// After this, whatever found its way barred tries again.
const RETRY: Duration = Duration::from_millis(100);

/// What the first node does on its link with the second.
#[derive(Clone, Copy, Debug)]
pub enum Act {
    Write,
    Read,
    Dial,
}

/// What the network has for the cluster.
#[allow(clippy::large_enum_variant)] // Most are the large one.
pub enum Output {
    Later(Duration, Act, usize, usize),
    Deliver(usize, usize, Event),
    Lose(usize, usize, &'static str),
}

/// Until when each of these is so.
#[derive(Clone, Copy, Default)]
pub struct Host {
    pub stopped: Duration,
    pub unplugged: Duration,
    /// A successor is taking the port over, and calls wait for it.
    pub handing_over: Duration,
    pub is_dead: bool,
    clock: Clock,
    last_tick: Duration,
}

struct End {
    channel: Channel,
    monitor: HeartbeatMonitor,
    is_connected: bool,
    /// The bytes on their way to it, or `None` once the connection carries no more.
    arriving: Option<VecDeque<u8>>,
    /// Which of its acts are on the calendar.
    planned: [bool; 3],
    drops_next_record: bool,
}

pub struct Network {
    start: Instant,
    pub now: Duration,
    pub hosts: Vec<Host>,
    ends: BTreeMap<(usize, usize), End>,
    pub output: Vec<Output>,
    random: SmallRng,
    pool: Rc<Pool>,
    is_sealed: bool,
    /// Makes each resume faulty: it leaves out the first record that it should send again.
    drops_records: bool,
    pub writes: u32,
    pub resumes_with_replay: u32,
    pub dropped_records: u32,
}

impl Network {
    pub fn new(start: Instant, hosts: usize, drops_records: bool, random: &mut SmallRng, pool: Rc<Pool>) -> Network {
        Network {
            start,
            now: Duration::ZERO,
            hosts: vec![Host::default(); hosts],
            ends: BTreeMap::new(),
            output: Vec::new(),
            is_sealed: random.random_bool(0.2),
            random: SmallRng::from_rng(random),
            pool,
            drops_records,
            writes: 0,
            resumes_with_replay: 0,
            dropped_records: 0,
        }
    }

    /// The time on a node's lane.
    pub fn time(&mut self, node: usize) -> Instant {
        let Host { clock, last_tick, .. } = &mut self.hosts[node];
        clock.read(self.start + self.now, self.start + *last_tick + muster_engine::TICK)
    }

    /// Whether every living node has found out about the dead that it has links with.
    pub fn is_settled(&self) -> bool {
        self.ends.keys().all(|&(_, other)| !self.hosts[other].is_dead)
    }

    fn plan(&mut self, after: Duration, act: Act, node: usize, other: usize) {
        if self.ends.get_mut(&(node, other)).is_some_and(|end| !std::mem::replace(&mut end.planned[act as usize], true))
        {
            let jitter = Duration::from_micros(self.random.random_range(0..100));
            self.output.push(Output::Later(after + jitter, act, node, other));
        }
    }

    fn end(&mut self, node: usize, other: usize) -> &mut End {
        let (now, is_sealed) = (self.time(node), self.is_sealed);
        self.ends.entry((node, other)).or_insert_with(|| {
            let (mut channel, secret) = (Channel::default(), |from, to| [(16 * from + to) as u8; 32]);
            if is_sealed {
                channel.set_keys(Keys { send: secret(node, other), receive: secret(other, node) });
            }
            let monitor = HeartbeatMonitor::new(now, FAILURE_TIMEOUT);
            End { channel, monitor, is_connected: false, arriving: None, planned: [false; 3], drops_next_record: false }
        })
    }

    pub fn send(&mut self, from: usize, to: usize, item: Queued, urgent: bool) {
        let frame = match item {
            Queued::Frame(header, payload) => Frame::new(header, payload),
            Queued::Notice(notice) => Frame::control(Message::Notice(notice)).unwrap(),
        };
        let end = self.end(from, to);
        end.channel.push(frame, urgent);
        let act = if end.is_connected { Act::Write } else { Act::Dial };
        self.plan(Duration::ZERO, act, from, to);
    }

    pub fn recall(&mut self, node: usize, job: u64) {
        self.ends.range_mut((node, 0)..(node + 1, 0)).for_each(|(_, end)| end.channel.recall(job, &self.pool));
    }

    /// Resets each of a node's connections, with all that is on its way. The other end may not hear of it.
    pub fn reset(&mut self, node: usize) {
        for other in 0..self.hosts.len() {
            let is_told = self.random.random_bool(0.7);
            self.break_off(node, other, true);
            self.break_off(other, node, is_told);
        }
    }

    fn break_off(&mut self, node: usize, other: usize, is_told: bool) {
        let Some(end) = self.ends.get_mut(&(node, other)) else { return };
        end.arriving = None;
        if is_told {
            end.is_connected = false;
            self.plan(Duration::ZERO, Act::Dial, node, other);
        }
    }

    /// The daemon dies. If its host goes too, nobody is told.
    pub fn kill(&mut self, node: usize, with_host: bool) {
        self.hosts[node].is_dead = true;
        self.ends.retain(|&(own, _), _| own != node);
        if with_host {
            self.hosts[node].unplugged = Duration::MAX;
        }
        (0..self.hosts.len()).for_each(|other| self.break_off(other, node, !with_host));
    }

    fn lose(&mut self, node: usize, other: usize, why: &'static str) {
        self.ends.remove(&(node, other));
        self.output.push(Output::Lose(node, other, why));
    }

    pub fn tick(&mut self, node: usize) {
        let now = self.time(node);
        self.hosts[node].last_tick = now - self.start;
        for other in 0..self.hosts.len() {
            let Some(end) = self.ends.get_mut(&(node, other)) else { continue };
            match end.monitor.check(now) {
                Verdict::Wait => {}
                Verdict::Ask => {
                    end.channel.ask();
                    self.plan(Duration::ZERO, Act::Write, node, other);
                }
                Verdict::Redial => self.plan(Duration::ZERO, Act::Dial, node, other),
                Verdict::Dead => self.lose(node, other, "it is silent"),
            }
        }
    }

    pub fn act(&mut self, act: Act, node: usize, other: usize) {
        let Some(end) = self.ends.get_mut(&(node, other)) else { return };
        end.planned[act as usize] = false;
        let is_parted = [node, other].iter().any(|&host| self.now < self.hosts[host].unplugged);
        match act {
            _ if self.now < self.hosts[node].stopped => self.plan(RETRY, act, node, other),
            Act::Write => self.write(node, other),
            Act::Read | Act::Dial if is_parted => self.plan(RETRY, act, node, other),
            Act::Read => self.read(node, other),
            Act::Dial => self.dial(node, other),
        }
    }

    fn write(&mut self, node: usize, other: usize) {
        let most = *[100, 5000, 300_000].choose(&mut self.random).unwrap();
        let (end, mut bytes) = (self.ends.get_mut(&(node, other)).unwrap(), Vec::new());
        if !end.is_connected {
            return;
        }
        let room = if end.drops_next_record { usize::MAX } else { self.random.random_range(1..most) };
        let output = |slices: &[IoSlice<'_>]| match slices[0].len().min(room - bytes.len()) {
            0 => Poll::Pending,
            count => {
                bytes.extend_from_slice(&slices[0][..count]);
                Poll::Ready(Ok(count))
            }
        };
        end.channel.write(output, |event| self.output.push(Output::Deliver(node, other, event))).unwrap();
        if std::mem::take(&mut end.drops_next_record) {
            bytes.drain(..32 + (u32::from_le_bytes([bytes[0], bytes[1], bytes[2], 0]) as usize));
            self.dropped_records += 1;
        }
        if !end.channel.is_flushed() {
            self.plan(Duration::ZERO, Act::Write, node, other);
        }
        if let Some(End { arriving: Some(arriving), .. }) =
            self.ends.get_mut(&(other, node)).filter(|_| !bytes.is_empty())
        {
            arriving.extend(&bytes);
            self.writes += 1;
            self.plan(Duration::ZERO, Act::Read, other, node);
        }
    }

    fn read(&mut self, node: usize, other: usize) {
        let now = self.time(node);
        let End { channel, monitor, arriving: Some(arriving), .. } = self.ends.get_mut(&(node, other)).unwrap() else {
            return;
        };
        let before = channel.received();
        let input = |space: &mut [u8]| match arriving.read(space).unwrap() {
            0 => Poll::Pending,
            count => Poll::Ready(count),
        };
        let outcome =
            channel.read(None, input, &self.pool, |event| self.output.push(Output::Deliver(node, other, event)));
        if channel.received() > before {
            monitor.note_heard(now);
        }
        match outcome {
            Ok(true) => self.plan(Duration::ZERO, Act::Read, node, other),
            Ok(false) => {}
            Err(_) => {
                self.lose(node, other, "its link is corrupted");
                return self.lose(other, node, "it has given the link up");
            }
        }
        self.plan(Duration::ZERO, Act::Write, node, other);
    }

    fn dial(&mut self, node: usize, other: usize) {
        let (host, now) = (self.hosts[other], self.time(node));
        if host.is_dead {
            return self.lose(node, other, "its port refuses connections");
        }
        if self.now < host.stopped.max(host.handing_over) {
            self.end(node, other).monitor.note_kernel_answer(now);
            return self.plan(RETRY, Act::Dial, node, other);
        }
        let opened = [self.end(other, node).channel.opened(), self.end(node, other).channel.opened()];
        let is_broken_off = self.random.random_bool(0.2);
        for ((node, other), opened) in [(node, other), (other, node)].into_iter().zip(opened) {
            if is_broken_off {
                self.break_off(node, other, true);
                continue;
            }
            let (now, drops_records, end) = (self.time(node), self.drops_records, self.end(node, other));
            let was_flushed = end.channel.is_flushed();
            end.channel.resume(opened).unwrap();
            let replays = was_flushed && !end.channel.is_flushed();
            end.monitor.note_connected(now);
            (end.is_connected, end.arriving, end.drops_next_record) =
                (true, Some(VecDeque::new()), drops_records && replays);
            self.resumes_with_replay += u32::from(replays);
            self.plan(Duration::ZERO, Act::Write, node, other);
        }
    }
}
