//! What has lately passed between this daemon and each address of the others, on links and direct links alike.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    net::{IpAddr, SocketAddr},
    os::fd::BorrowedFd,
    time::{Duration, Instant},
};

use muster_api::v1::Traffic;
use parking_lot::Mutex;
use socket2::SockRef;

use super::tcp;

/// Connections are read about once in each slot, and so many slots are kept.
const SLOT: Duration = Duration::from_millis(100);
const SLOTS: u64 = 50;
/// A path that is busy for this share of the time has queues in its round trip.
const QUEUING: f32 = 0.15;
/// QUIC does not tell what is in flight. It counts as busy if it sends so much in a slot, and queues for so long.
const QUIC_BUSY: (u64, Duration) = (8 << 10, Duration::from_millis(20));

/// One look at a connection.
pub struct Reading {
    connection: u64,
    local: Option<IpAddr>,
    remote: IpAddr,
    sent: u64,
    retransmissions: u64,
    round_trip: Duration,
    least_round_trip: Duration,
    /// Whether it waits for the network, if that is known.
    is_busy: Option<bool>,
    is_unread: bool,
}

impl Reading {
    pub fn of_tcp(socket: BorrowedFd<'_>) -> Option<Reading> {
        let (info, options) = (tcp::info(socket)?, SockRef::from(&socket));
        let ip = |address: std::io::Result<socket2::SockAddr>| Some(address.ok()?.as_socket()?.ip());
        let in_flight = info.tcpi_bytes_sent.saturating_sub(info.tcpi_bytes_retrans + info.tcpi_bytes_acked);
        // A delayed acknowledgement leaves a segment or two waiting, and a closed window leaves none in flight.
        let has_backlog = in_flight + u64::from(info.tcpi_notsent_bytes) > 2 * u64::from(info.tcpi_snd_mss);
        Some(Reading {
            connection: rustix::net::sockopt::socket_cookie(socket).ok()?,
            local: ip(options.local_addr()),
            remote: ip(options.peer_addr())?,
            sent: info.tcpi_bytes_acked,
            retransmissions: info.tcpi_total_retrans.into(),
            round_trip: Duration::from_micros(info.tcpi_rtt.into()),
            least_round_trip: Duration::from_micros(info.tcpi_min_rtt.min(info.tcpi_rtt).into()),
            is_busy: Some(info.tcpi_unacked > 0 && (has_backlog || info.tcpi_retransmits > 0)),
            is_unread: rustix::io::ioctl_fionread(socket).is_ok_and(|unread| unread > 0),
        })
    }

    pub(super) fn of_quic(connection: &quinn::Connection) -> Reading {
        let stats = connection.stats();
        Reading {
            connection: connection.stable_id() as u64,
            local: connection.local_ip(),
            remote: connection.remote_address().ip(),
            sent: stats.udp_tx.bytes.saturating_sub(stats.path.lost_bytes),
            retransmissions: stats.path.lost_packets,
            round_trip: connection.rtt(),
            least_round_trip: connection.min_rtt(),
            is_busy: None,
            is_unread: false,
        }
    }
}

#[derive(Default)]
struct Slot {
    number: u64,
    sent: u64,
    is_busy: bool,
    is_unread: bool,
}

#[derive(Default)]
struct Meter {
    /// Each connection's last reading, with its slot and what it has sent lately.
    connections: HashMap<u64, (Reading, u64, u64)>,
    slots: VecDeque<Slot>,
    retransmissions: u64,
}

impl Meter {
    /// Returns whether anything is left.
    fn expire(&mut self, now: u64) -> bool {
        self.connections.retain(|_, &mut (_, slot, _)| slot + SLOTS > now);
        self.slots.retain(|slot| slot.number + SLOTS > now);
        !self.slots.is_empty()
    }
}

/// A daemon, this node's address, and the daemon's.
type Key = (SocketAddr, Option<IpAddr>, IpAddr);

pub struct Meters {
    start: Instant,
    /// With the slot in which they were last rid of what is old.
    meters: Mutex<(BTreeMap<Key, Meter>, u64)>,
}

impl Default for Meters {
    fn default() -> Self {
        Meters { start: Instant::now(), meters: Mutex::default() }
    }
}

impl Meters {
    fn with<T>(&self, act: impl FnOnce(&mut BTreeMap<Key, Meter>, u64) -> T) -> T {
        let (meters, expired) = &mut *self.meters.lock();
        let now = (self.start.elapsed().as_millis() / SLOT.as_millis()) as u64;
        if std::mem::replace(expired, now) != now {
            meters.retain(|_, meter| meter.expire(now));
        }
        act(meters, now)
    }

    /// Takes a reading of a connection to the daemon that advertises `peer`.
    pub fn note(&self, peer: SocketAddr, reading: Option<Reading>) {
        let Some(reading) = reading else { return };
        self.with(|meters, number| {
            let key = (peer, reading.local.map(|ip| ip.to_canonical()), reading.remote.to_canonical());
            let meter = meters.entry(key).or_default();
            let last = meter.connections.get(&reading.connection);
            let (sent, retransmissions, lately) = last.map_or((0, 0, 0), |it| (it.0.sent, it.0.retransmissions, it.2));
            let sent = reading.sent.saturating_sub(sent);
            meter.retransmissions += reading.retransmissions.saturating_sub(retransmissions);
            let mut slot = match meter.slots.back() {
                Some(slot) if slot.number == number => meter.slots.pop_back().unwrap_or_default(),
                _ => Slot { number, ..Slot::default() },
            };
            let queues = sent >= QUIC_BUSY.0 && reading.round_trip >= reading.least_round_trip + QUIC_BUSY.1;
            slot.sent += sent;
            slot.is_busy |= reading.is_busy.unwrap_or(queues);
            slot.is_unread |= reading.is_unread;
            meter.slots.push_back(slot);
            meter.connections.insert(reading.connection, (reading, number, lately - lately / 8 + sent));
        });
    }

    pub fn traffic(&self) -> Vec<Traffic> {
        let describe = |((peer, local, remote), meter): (&Key, &Meter), now: u64| {
            let (busiest, ..) =
                meter.connections.values().max_by_key(|&&(_, slot, lately)| (slot + 5 > now, lately))?;
            // A few looks at a new connection say little.
            let looks = meter.slots.len().max(SLOTS as usize / 4) as f32;
            let share = |is_so: fn(&&Slot) -> bool| meter.slots.iter().filter(is_so).count() as f32 / looks;
            let time = (SLOT * (now + 1 - meter.slots.front()?.number) as u32).as_secs_f64();
            let busy = share(|slot| slot.is_busy);
            // Unless data queues, TCP's own average mostly shows how long acknowledgements are delayed.
            let round_trip = if busy >= QUEUING { busiest.round_trip } else { busiest.least_round_trip };
            Some(Traffic {
                node: String::new(),
                peer: peer.to_string(),
                local_address: local.map(|ip| ip.to_string()).unwrap_or_default(),
                remote_address: remote.to_string(),
                rate: (meter.slots.iter().map(|slot| slot.sent).sum::<u64>() as f64 / time) as u64,
                busy,
                unread: share(|slot| slot.is_unread),
                round_trip_us: round_trip.as_micros() as u64,
                least_round_trip_us: busiest.least_round_trip.as_micros() as u64,
                retransmissions: meter.retransmissions,
            })
        };
        self.with(|meters, now| meters.iter().filter_map(|meter| describe(meter, now)).collect())
    }
}
