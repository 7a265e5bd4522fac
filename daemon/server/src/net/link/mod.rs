//! A lane's links: one connection to each daemon that it talks to, opened on first use and shared by all jobs.

mod gauge;
mod hello;
mod reader;
mod writer;

use std::{
    io,
    net::SocketAddr,
    rc::Rc,
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    task::{Context, Wake, Waker},
    time::{Duration, Instant},
};

use muster_api::{
    Error, ErrorKind,
    link::{Control, control::Message},
    v1::LinkStatus,
};
use muster_engine::{FrameKind, Header, Pool, Receipt, Scratch};
use prost::Message as _;
use rustc_hash::FxHashMap;
use slab::Slab;

use self::{gauge::Gauge, hello::Greeted, reader::Reader, writer::Writer};
pub(crate) use self::{hello::accept, writer::Frame};
use crate::{daemon::Shared, net::transport::Stream};

/// A silent link is asked for a heartbeat after this share of the failure timeout.
pub(crate) const HEARTBEAT_SHARE: u32 = 5;

/// QUIC times its round trips in the daemon, where a busy machine adds to them. After this many bytes one is clean.
const QUIC_TIMED_AFTER: u64 = 16 << 10;

/// What links bring to their lane.
pub(crate) enum Event {
    Frame(Header, Option<Scratch>),
    Control(Message),
    /// A link no longer needs a payload of this job.
    Sent(u64, Receipt),
}

/// Tells the lane which link tokio woke it for.
struct Signal {
    raised: AtomicBool,
    lane: Waker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.raised.store(true, Release);
        self.lane.wake_by_ref();
    }
}

struct Open {
    stream: Stream,
    daemon: u64,
    reader: Reader,
    signal: Arc<Signal>,
    waker: Waker,
}

struct Link {
    address: SocketAddr,
    /// Absent while either side is dialling. Frames queue meanwhile.
    open: Option<Open>,
    writer: Writer,
    /// Whether there may be something to write, and room for it.
    writable: bool,
    heard: Instant,
    /// Since when an answer is due: to a heartbeat, or to a dial.
    asked: Option<Instant>,
}

pub(crate) struct Links {
    shared: Arc<Shared>,
    lane: usize,
    waker: Waker,
    pool: Rc<Pool>,
    links: Slab<Link>,
    /// The link to send on. Two daemons that dial each other under other names may have a second to read.
    by_address: FxHashMap<SocketAddr, usize>,
    /// Addresses that were dialled, and the ones that their daemons turned out to advertise.
    aliases: FxHashMap<SocketAddr, SocketAddr>,
    gauge: Gauge,
    /// Daemons that the lane must be told are lost.
    pub(crate) lost: Vec<(SocketAddr, Error)>,
    /// Round trips of links that have just opened.
    pub(crate) opened: Vec<(SocketAddr, Duration)>,
}

fn unreachable(address: SocketAddr, why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unreachable, format!("the daemon at {address} {why}"))
}

impl Links {
    pub(crate) fn new(shared: Arc<Shared>, lane: usize, waker: Waker, pool: Rc<Pool>) -> Self {
        let (by_address, aliases) = Default::default();
        Links {
            shared,
            lane,
            waker,
            pool,
            links: Slab::new(),
            by_address,
            aliases,
            gauge: Gauge::default(),
            lost: Vec::new(),
            opened: Vec::new(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    fn add(&mut self, address: SocketAddr) -> usize {
        let now = Instant::now();
        self.links.insert(Link {
            address,
            open: None,
            writer: Writer::default(),
            writable: false,
            heard: now,
            asked: Some(now),
        })
    }

    /// The link to send to `address` on, which waits for a connection if it is new.
    fn entry(&mut self, address: SocketAddr) -> usize {
        if let Some(&index) = self.by_address.get(&address) {
            return index;
        }
        let index = self.add(address);
        self.by_address.insert(address, index);
        index
    }

    /// Queues a frame, and dials if there is no link.
    #[inline]
    pub(crate) fn send(&mut self, to: SocketAddr, frame: Frame, urgent: bool) {
        let index = self.by_address.get(&to).or_else(|| self.by_address.get(self.aliases.get(&to)?)).copied();
        let index = index.unwrap_or_else(|| {
            tokio::spawn(hello::dial(self.shared.clone(), self.lane, to));
            self.entry(to)
        });
        let link = &mut self.links[index];
        link.writable |= urgent || link.writer.is_empty();
        link.writer.push(frame, urgent);
    }

    pub(crate) fn tell(&mut self, to: SocketAddr, message: Message) {
        match Frame::control(message) {
            Some(frame) => self.send(to, frame, true),
            None => self.lose(to, unreachable(to, "cannot be sent so large a message")),
        }
    }

    /// Makes every queued payload of a job independent of its ranks' memory.
    pub(crate) fn recall(&mut self, job: u64) {
        self.links.iter_mut().for_each(|(_, link)| link.writer.recall(job, &self.pool));
    }

    fn install(&mut self, Greeted { stream, address, daemon, .. }: Greeted) -> usize {
        let index = self.entry(address);
        let index = if self.links[index].open.is_some() { self.add(address) } else { index };
        tracing::debug!(%address, transport = stream.name(), lane = self.lane, "link open");
        self.opened.extend(stream.rtt().map(|round_trip| (address, round_trip)));
        let signal = Arc::new(Signal { raised: AtomicBool::new(true), lane: self.waker.clone() });
        let link = &mut self.links[index];
        link.open = Some(Open { stream, daemon, reader: Reader::default(), waker: signal.clone().into(), signal });
        (link.heard, link.asked) = (Instant::now(), None);
        index
    }

    /// Loses the link to an earlier run of the daemon that has greeted us.
    fn forget_predecessor(&mut self, greeted: &Greeted) {
        let open = self.by_address.get(&greeted.address).and_then(|&index| self.links[index].open.as_ref());
        if open.is_some_and(|open| open.daemon != greeted.daemon) {
            self.lose(greeted.address, unreachable(greeted.address, "has restarted"));
        }
    }

    /// Another daemon has dialled. If we are dialling it too, the call of the lower id stands.
    fn accepted(&mut self, greeted: Greeted) {
        self.forget_predecessor(&greeted);
        let ours = self.by_address.get(&greeted.address).map(|&index| &self.links[index]);
        let surplus = ours.is_some_and(|link| link.open.is_some() || self.shared.id < greeted.daemon);
        if surplus {
            tokio::spawn(hello::turn_down(self.shared.clone(), greeted.stream));
        } else {
            let index = self.install(greeted);
            self.links[index].writer.push_first(hello::frame(&self.shared, false));
        }
    }

    /// Our call to `dialled` has been answered, or has failed.
    fn dialled(&mut self, dialled: SocketAddr, outcome: Result<Greeted, Error>) {
        let waiting = self.by_address.get(&dialled).copied().filter(|&index| self.links[index].open.is_none());
        let greeted = match outcome {
            Ok(greeted) => greeted,
            Err(error) => return waiting.into_iter().for_each(|_| self.lose(dialled, error.clone())),
        };
        self.forget_predecessor(&greeted);
        if let Some(index) = waiting.filter(|_| greeted.address != dialled) {
            self.by_address.remove(&dialled);
            self.aliases.insert(dialled, greeted.address);
            let (queued, heir) = (self.links.remove(index).writer, self.entry(greeted.address));
            self.links[heir].writer.append(queued);
            self.links[heir].writable = true;
        }
        if !greeted.surplus {
            self.install(greeted);
        }
    }

    fn lose(&mut self, address: SocketAddr, error: Error) {
        tracing::debug!(%address, lane = self.lane, "link lost: {error}");
        self.links.retain(|_, link| link.address != address);
        self.by_address.remove(&address);
        let aliases = self.aliases.extract_if(|_, advertised| *advertised == address).map(|(alias, _)| alias);
        self.lost.extend(aliases.chain([address]).map(|address| (address, error.clone())));
    }

    /// Reads what has arrived, a bounded amount from each link. Returns whether there was anything.
    #[inline]
    pub(crate) fn read(&mut self, now: Instant, mut deliver: impl FnMut(SocketAddr, Event)) -> bool {
        let (mut busy, mut broken) = (false, Vec::new());
        for (_, link) in &mut self.links {
            let Some(open) = link.open.as_mut().filter(|open| open.signal.raised.load(Relaxed)) else { continue };
            open.signal.raised.swap(false, Acquire);
            link.writable = true;
            let (before, mut asked) = (open.reader.received, false);
            let take = |header: Header, payload: Option<Scratch>| {
                let event = match (header.kind(), payload) {
                    (Some(FrameKind::Control), Some(payload)) => match Control::decode(payload.bytes())?.message {
                        Some(Message::Heartbeat(heartbeat)) => {
                            asked |= heartbeat.ask;
                            return Ok(());
                        }
                        Some(message) => Event::Control(message),
                        None => return Ok(()),
                    },
                    (_, payload) => Event::Frame(header, payload),
                };
                deliver(link.address, event);
                io::Result::Ok(())
            };
            match open.reader.read(&mut open.stream, &mut Context::from_waker(&open.waker), &self.pool, take) {
                Ok(true) => open.signal.raised.store(true, Relaxed),
                Ok(false) => {}
                Err(cause) => broken.push((link.address, cause)),
            }
            if open.reader.received > before {
                (busy, link.heard, link.asked) = (true, now, None);
            }
            // Whatever is queued already will do as an answer.
            if asked && link.writer.is_empty() {
                link.writer.push(Frame::heartbeat(false), true);
            }
        }
        self.lose_broken(broken) || busy
    }

    /// Writes what is queued, as far as the links take it. Returns whether they took anything.
    #[inline]
    pub(crate) fn write(&mut self, mut deliver: impl FnMut(SocketAddr, Event)) -> bool {
        let (mut busy, mut broken) = (false, Vec::new());
        let (mut taken, mut waiting) = (0, false);
        for (_, link) in &mut self.links {
            let Some(open) = link.open.as_mut() else { continue };
            if !link.writable {
                waiting |= !link.writer.is_empty();
                continue;
            }
            let (before, sent) = (link.writer.sent, |job, receipt| deliver(link.address, Event::Sent(job, receipt)));
            match link.writer.write(&mut open.stream, &mut Context::from_waker(&open.waker), sent) {
                Ok(more) => link.writable = more,
                // The peer may have closed after sending all that we need, so that is read first.
                Err(_) if !link.writer.has_failed() => {
                    link.writer.fail();
                    open.signal.raised.store(true, Relaxed);
                    busy = true;
                }
                Err(cause) if !open.signal.raised.load(Relaxed) => broken.push((link.address, cause)),
                Err(_) => busy = true,
            }
            taken += link.writer.sent - before;
            waiting |= !link.writer.is_empty();
        }
        if let Some(bandwidth) = self.gauge.wrote(taken, waiting, Instant::now) {
            self.shared.desk.note_bandwidth(bandwidth);
        }
        self.lose_broken(broken) || busy || taken > 0
    }

    fn lose_broken(&mut self, broken: Vec<(SocketAddr, io::Error)>) -> bool {
        let any = !broken.is_empty();
        for (address, cause) in broken {
            let closed = cause.kind() == io::ErrorKind::UnexpectedEof;
            self.lose(
                address,
                if closed {
                    unreachable(address, "closed its link")
                } else {
                    unreachable(address, format_args!("broke off: {cause}"))
                },
            );
        }
        any
    }

    /// Asks silent links for a heartbeat, and loses those that have not answered.
    pub(crate) fn tick(&mut self, now: Instant) {
        let timeout = self.shared.config.failure_timeout;
        let (pause, mut dead) = (timeout / HEARTBEAT_SHARE, Vec::new());
        for (_, link) in &mut self.links {
            match link.asked {
                // A dial fails with a better reason at the timeout, so a link that is not open waits longer.
                Some(asked) if now >= asked + if link.open.is_some() { timeout - pause } else { timeout + pause } => {
                    dead.push(link.address)
                }
                None if now >= link.heard + pause => {
                    link.writer.push(Frame::heartbeat(true), true);
                    (link.asked, link.writable) = (Some(now), true);
                }
                _ => {}
            }
        }
        dead.into_iter().for_each(|address| {
            self.lose(address, unreachable(address, format_args!("has been silent for {timeout:?}")))
        });
    }

    /// When [`Links::tick`] next has something to do, at the latest.
    pub(crate) fn next_tick(&self, now: Instant) -> Instant {
        now + self.shared.config.failure_timeout / (4 * HEARTBEAT_SHARE)
    }

    pub(crate) fn round_trip(&self, address: SocketAddr) -> Option<Duration> {
        self.links[*self.by_address.get(&address)?].open.as_ref()?.stream.rtt()
    }

    /// The least round trips to those of `addresses` that have been timed well enough to choose algorithms by.
    pub(crate) fn sure_round_trips(&self, addresses: &[SocketAddr]) -> Vec<Duration> {
        let sure = |address| {
            let link = &self.links[*self.by_address.get(address)?];
            let stream = &link.open.as_ref()?.stream;
            stream.rtt().filter(|_| !matches!(stream, Stream::Quic(_)) || link.writer.sent >= QUIC_TIMED_AFTER)
        };
        addresses.iter().filter_map(sure).collect()
    }

    pub(crate) fn status(&self) -> Vec<LinkStatus> {
        let describe = |(_, link): (usize, &Link)| {
            let open = link.open.as_ref()?;
            Some(LinkStatus {
                peer: link.address.to_string(),
                transport: open.stream.name().into(),
                lane: self.lane as u32,
                sent_bytes: link.writer.sent,
                received_bytes: open.reader.received,
            })
        };
        self.links.iter().filter_map(describe).collect()
    }
}
