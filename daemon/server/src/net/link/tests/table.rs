//! The links of several daemons, on loopback, driven as a lane drives them.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicU8, AtomicU32, Ordering::Relaxed},
    },
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use muster_api::link::{Rendezvous, Silence, control::Message, rendezvous::Step};
use rand::{Rng, SeedableRng, rngs::StdRng};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::Semaphore,
};

use super::super::*;
use crate::{
    config::Key,
    config::{Config, Transport},
    net::transport::{Network, PeerId},
};

/// Beyond the watchdog, so that no test passes by waiting for it.
const TIMEOUT: Duration = Duration::from_secs(600);

struct Daemon {
    links: Links,
    /// Where it listens, as a user would name it.
    address: PeerId,
    id: PeerId,
    heard: Vec<u64>,
    lost: Vec<String>,
    /// How far its clock is ahead.
    ahead: Duration,
}

impl Daemon {
    async fn start(key: &Key, adjust: impl FnOnce(&mut Config)) -> Daemon {
        let listen = "127.0.0.1:0".parse().unwrap();
        let mut config = Config { listen, failure_timeout: TIMEOUT, ..Config::new("unused") };
        adjust(&mut config);
        let network = Arc::new(Network::bind(&config, key).unwrap());
        let (address, id) = (PeerId::any(network.bound()), network.id());
        let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
        let links = Links::new(setups(Some(network), 1, TIMEOUT).remove(0), waker, Default::default());
        Daemon { links, address, id, heard: Vec::new(), lost: Vec::new(), ahead: Duration::ZERO }
    }

    fn say(&mut self, to: PeerId, number: u64) {
        self.links.tell(to, Message::Rendezvous(Rendezvous { key: None, step: Some(Step::Go(number)) }));
    }

    fn tick_after(&mut self, time: Duration) {
        self.ahead += time;
        self.links.tick(Instant::now() + self.ahead);
        self.poll();
    }

    fn poll(&mut self) -> bool {
        let read = self.links.read(Instant::now() + self.ahead, |_, event| match event {
            Event::Control(Message::Rendezvous(Rendezvous { step: Some(Step::Go(number)), .. })) => {
                self.heard.push(number)
            }
            Event::Control(Message::Silence(Silence { text, .. })) => self.heard.push(text.len() as u64),
            _ => panic!("nobody sent that"),
        });
        let wrote = self.links.write(|_, _| {});
        while let Some(change) = self.links.next_change() {
            if let Change::Lost(_, error) = change {
                self.lost.push(error.to_string());
            }
        }
        read || wrote
    }
}

/// Sleeps whenever the links have nothing to do, so a lost wake-up hangs it.
async fn run_until<const N: usize>(mut daemons: [&mut Daemon; N], done: impl Fn(&[&mut Daemon; N]) -> bool) {
    let run = poll_fn(|_| {
        while daemons.iter_mut().fold(false, |busy, daemon| daemon.poll() | busy) {}
        if done(&daemons) { Poll::Ready(()) } else { Poll::Pending }
    });
    tokio::select! {
        biased;
        () = tokio::time::sleep(Duration::from_secs(120)) => panic!("the test hung"),
        () = tokio::task::unconstrained(run) => {}
    }
}

async fn linked_pair(key: &Key) -> (Daemon, Daemon) {
    let (mut a, mut b) = (Daemon::start(key, |_| {}).await, Daemon::start(key, |_| {}).await);
    a.say(b.id, 0);
    run_until([&mut a, &mut b], |[_, b]| b.heard == [0]).await;
    (a, b)
}

#[tokio::test]
async fn daemons_that_dial_each_other_at_once_share_one_link_and_lose_nothing() {
    for (transport, plaintext) in [(Transport::Tcp, false), (Transport::Tcp, true), (Transport::Quic, false)] {
        let (key, mode) = (Key::generate(), |config: &mut Config| {
            (config.transport, config.plaintext) = (transport, plaintext);
        });
        let (mut a, mut b) = (Daemon::start(&key, mode).await, Daemon::start(&key, mode).await);
        let numbers: Vec<u64> = (0..20_000).collect();
        for &number in &numbers {
            a.say(if plaintext { b.address } else { b.id }, number);
            b.say(a.id, number);
        }
        run_until([&mut a, &mut b], |both| both.iter().all(|one| one.heard.len() == numbers.len())).await;
        assert!([a, b].iter().all(|one| one.heard == numbers && one.lost.is_empty() && one.links.status().len() == 1));
    }
}

#[tokio::test]
async fn a_daemon_that_is_dialled_by_another_address_is_known_and_lost_by_both() {
    let deaf = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (key, advertised) = (Key::generate(), deaf.local_addr().unwrap());
    let (mut a, mut b) =
        (Daemon::start(&key, |_| {}).await, Daemon::start(&key, |c| c.advertise = Some(advertised)).await);
    a.say(b.address, 1);
    run_until([&mut a, &mut b], |[_, b]| b.heard == [1]).await;
    a.say(b.id, 2);
    a.say(b.address, 3);
    run_until([&mut a, &mut b], |[_, b]| b.heard == [1, 2, 3]).await;
    assert_eq!(a.links.status().len(), 1);
    a.tick_after(TIMEOUT);
    assert!(a.lost.len() == 2 && a.links.is_empty());
}

#[tokio::test]
async fn a_new_daemon_at_an_old_address_ends_the_link_to_the_old_one() {
    let key = Key::generate();
    let (mut a, old) = linked_pair(&key).await;
    let mut new = Daemon::start(&key, |config| config.advertise = Some(old.id.address)).await;
    new.say(a.address, 7);
    run_until([&mut a, &mut new], |[a, _]| a.heard == [7]).await;
    assert!(matches!(&a.lost[..], [error] if error.contains("has restarted")), "{:?}", a.lost);
}

#[tokio::test]
async fn a_link_lives_while_it_answers_heartbeats() {
    let (mut a, mut b) = linked_pair(&Key::generate()).await;
    let received = |daemon: &Daemon| daemon.links.status()[0].received_bytes;
    let before = received(&a);
    a.tick_after(TIMEOUT / 2);
    run_until([&mut a, &mut b], |[a, _]| received(a) > before).await;
    a.tick_after(TIMEOUT * 3 / 4);
    assert!(a.lost.is_empty() && a.links.silent().len() == 1 && a.links.status()[0].silent_ms > 0);
    a.tick_after(TIMEOUT / 2);
    assert!(matches!(&a.lost[..], [error] if error.contains("has been silent")), "{:?}", a.lost);
}

#[tokio::test]
async fn a_daemon_that_has_named_itself_hears_itself() {
    let mut a = Daemon::start(&Key::generate(), |_| {}).await;
    a.say(a.address, 1);
    run_until([&mut a], |[a]| a.heard == [1]).await;
}

#[tokio::test]
async fn without_a_network_a_daemon_is_lost_as_soon_as_it_is_sent_to() {
    let mut links = Links::new(setups(None, 1, TIMEOUT).remove(0), Waker::noop().clone(), Default::default());
    links.tell(PeerId::any("127.0.0.1:1".parse().unwrap()), Message::Rendezvous(Rendezvous::default()));
    assert!(matches!(links.next_change(), Some(Change::Lost(_, error)) if error.to_string().contains("without a key")));
    assert!(links.is_empty());
}

#[tokio::test]
async fn an_end_that_is_given_up_ends_the_other_and_a_new_link_follows() {
    let (mut a, mut b) = linked_pair(&Key::generate()).await;
    a.tick_after(TIMEOUT);
    a.say(b.id, 1);
    run_until([&mut a, &mut b], |[_, b]| b.heard == [0, 1]).await;
    assert!(a.lost.len() == 1 && matches!(&b.lost[..], [error] if error.contains("given the link up")), "{:?}", b.lost);
}

/// Passes connections on to `target`, and cuts each after a random number of bytes, often within its handshake.
async fn cut_connections(relay: TcpListener, target: std::net::SocketAddr, mut random: StdRng) {
    while let Ok((mut near, _)) = relay.accept().await {
        let [there, back] = [(); 2].map(|()| {
            let most = if random.random_bool(0.3) { 2500 } else { 150_000 };
            random.random_range(0..most)
        });
        tokio::spawn(async move {
            let mut far = TcpStream::connect(target).await?;
            near.set_nodelay(true).and(far.set_nodelay(true))?;
            let ((from_near, mut to_near), (from_far, mut to_far)) = (near.split(), far.split());
            let (mut from_near, mut from_far) = (from_near.take(there), from_far.take(back));
            tokio::select! {
                end = tokio::io::copy(&mut from_near, &mut to_far) => end,
                end = tokio::io::copy(&mut from_far, &mut to_near) => end,
            }
        });
    }
}

/// Both say many numbers, while `disturb` is called between their polls.
async fn trade_numbers(a: &mut Daemon, b: &mut Daemon, mut disturb: impl FnMut(&mut Daemon)) {
    let numbers: Vec<u64> = (0..10_000).collect();
    for batch in numbers.chunks(250) {
        for &number in batch {
            a.say(b.id, number);
            b.say(a.id, number);
        }
        for one in [&mut *a, &mut *b] {
            one.poll();
            disturb(one);
        }
        let has_begun = |one: &&mut Daemon| one.heard.len() as u64 > batch[0] || !one.lost.is_empty();
        run_until([a, b], |both| both.iter().any(has_begun)).await;
    }
    run_until([a, b], |both| both.iter().all(|one| one.heard.len() >= numbers.len() || !one.lost.is_empty())).await;
    for one in [a, b] {
        assert!(one.lost.is_empty() && one.heard == numbers, "{:?}", one.lost);
        assert!(one.links.status()[0].resumed >= 5);
    }
}

#[tokio::test]
async fn a_link_resumes_wherever_its_connections_are_cut_with_nothing_lost_or_doubled() {
    for seed in 0..2 {
        let (key, mut daemons) = (Key::generate(), Vec::new());
        for end in 0..2 {
            let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let behind =
                |config: &mut Config| (config.advertise, config.plaintext) = (relay.local_addr().ok(), seed == 1);
            let daemon = Daemon::start(&key, behind).await;
            tokio::spawn(cut_connections(relay, daemon.address.address, StdRng::seed_from_u64(2 * seed + end)));
            daemons.push(daemon);
        }
        let [a, b] = &mut daemons[..] else { unreachable!() };
        trade_numbers(a, b, |_| {}).await;
    }
}

#[tokio::test]
async fn a_link_resumes_on_its_own_transport_when_either_end_or_both_drop_its_connection() {
    for transport in [Transport::Tcp, Transport::Quic] {
        let (key, mode) = (Key::generate(), |config: &mut Config| config.transport = transport);
        let (mut a, mut b) = (Daemon::start(&key, mode).await, Daemon::start(&key, mode).await);
        let (mut random, mut used) = (StdRng::seed_from_u64(0), std::collections::HashSet::new());
        trade_numbers(&mut a, &mut b, |one| {
            used.extend(one.links.status().into_iter().map(|link| link.transport));
            if random.random_bool(0.4) {
                one.links.reset_all();
            }
        })
        .await;
        assert_eq!(used.len(), 1);
    }
}

#[tokio::test]
async fn a_byte_that_is_changed_on_the_way_loses_the_link_at_both_ends() {
    let key = Key::generate();
    let (mut a, mut b) = (Daemon::start(&key, |_| {}).await, Daemon::start(&key, |_| {}).await);
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (by_relay, target, mask) = (PeerId::any(relay.local_addr().unwrap()), b.id.address, Arc::new(AtomicU8::new(0)));
    let flips = mask.clone();
    let pass = move |mut near: TcpStream, flips: Arc<AtomicU8>| async move {
        let mut far = TcpStream::connect(target).await?;
        let ((mut from_a, mut to_a), (mut from_b, mut to_b), mut bytes) = (near.split(), far.split(), [0; 4096]);
        let spoil = async {
            while let count @ 1.. = from_a.read(&mut bytes).await? {
                bytes[count - 1] ^= flips.swap(0, Relaxed);
                to_b.write_all(&bytes[..count]).await?;
            }
            Ok(0)
        };
        tokio::select! { end = spoil => end, end = tokio::io::copy(&mut from_b, &mut to_a) => end }
    };
    tokio::spawn(async move {
        while let Ok((near, _)) = relay.accept().await {
            tokio::spawn(pass(near, flips.clone()));
        }
    });
    a.say(by_relay, 1);
    run_until([&mut a, &mut b], |[_, b]| b.heard == [1]).await;
    mask.store(1, Relaxed);
    a.say(by_relay, 2);
    run_until([&mut a, &mut b], |both| both.iter().all(|one| !one.lost.is_empty())).await;
    assert!(b.heard == [1] && b.lost[0].contains("the record at byte"), "{:?}", b.lost);
}

/// Passes connections on to `target`, and counts them. Each byte that comes back takes one from `budget`.
async fn meter_connections(
    relay: TcpListener,
    target: std::net::SocketAddr,
    budget: Arc<Semaphore>,
    count: Arc<AtomicU32>,
) {
    while let Ok((mut near, _)) = relay.accept().await {
        count.fetch_add(1, Relaxed);
        let budget = budget.clone();
        tokio::spawn(async move {
            let mut far = TcpStream::connect(target).await?;
            near.set_nodelay(true).and(far.set_nodelay(true))?;
            let ((mut from_near, mut to_near), (mut from_far, mut to_far)) = (near.split(), far.split());
            let meter = async {
                let mut bytes = [0; 100];
                while let len @ 1.. = from_far.read(&mut bytes).await? {
                    budget.acquire_many(len as u32).await.unwrap().forget();
                    to_near.write_all(&bytes[..len]).await?;
                }
                Ok(0)
            };
            tokio::select! { end = meter => end, end = tokio::io::copy(&mut from_near, &mut to_far) => end }
        });
    }
}

#[tokio::test]
async fn a_slow_connection_is_kept_while_it_repeats_what_the_last_one_had_brought() {
    let (key, budget, calls) = (Key::generate(), Arc::new(Semaphore::new(50_000)), Arc::<AtomicU32>::default());
    // Only the receiver's calls get through, so every connection is metered.
    let (relay, deaf) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let mut a = Daemon::start(&key, |config| config.advertise = relay.local_addr().ok()).await;
    let mut b = Daemon::start(&key, |config| config.advertise = deaf.local_addr().ok()).await;
    tokio::spawn(meter_connections(relay, a.address.address, budget.clone(), calls.clone()));
    a.links.tell(b.id, Message::Silence(Silence { text: " ".repeat(60_000), ..Silence::default() }));
    b.say(a.id, 0);
    let status = |daemon: &Daemon| daemon.links.status().pop().unwrap_or_default();
    run_until([&mut a, &mut b], |[_, b]| status(b).received_bytes >= 40_000).await;

    b.links.reset_all();
    budget.add_permits(10_000);
    run_until([&mut a, &mut b], |[_, b]| status(b).resumed == 1).await;
    let mut counts = Vec::new();
    for _ in 0..10 {
        budget.add_permits(1000);
        for _ in 0..10 {
            tokio::time::sleep(Duration::from_millis(1)).await;
            a.poll();
            b.poll();
        }
        counts.push(calls.load(Relaxed));
        b.tick_after(Duration::from_millis(400));
    }
    assert!(counts.iter().all(|&count| count == counts[0]), "it has dialled again: {counts:?}");
    budget.add_permits(1 << 20);
    run_until([&mut a, &mut b], |[_, b]| b.heard == [60_000]).await;
}
