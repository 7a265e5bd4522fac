//! The links of several daemons, on loopback, driven as a lane drives them.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
    task::Poll,
    time::{Duration, Instant},
};

use muster_api::link::{Rendezvous, control::Message, rendezvous::Step};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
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
        Daemon { links, address, id, heard: Vec::new(), lost: Vec::new() }
    }

    fn say(&mut self, to: PeerId, number: u64) {
        self.links.tell(to, Message::Rendezvous(Rendezvous { key: None, step: Some(Step::Go(number)) }));
    }

    fn poll(&mut self) -> bool {
        let read = self.links.read(Instant::now(), |_, event| match event {
            Event::Control(Message::Rendezvous(Rendezvous { step: Some(Step::Go(number)), .. })) => {
                self.heard.push(number)
            }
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
    drop(b);
    run_until([&mut a], |[a]| a.lost.len() == 2).await;
    assert!(a.links.is_empty());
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
    let (before, asked) = (received(&a), Instant::now() + TIMEOUT);
    a.links.tick(asked);
    run_until([&mut a, &mut b], |[a, _]| received(a) > before).await;
    a.links.tick(asked + TIMEOUT);
    a.poll();
    assert!(a.lost.is_empty());
    a.links.tick(asked + 2 * TIMEOUT);
    a.poll();
    assert!(matches!(&a.lost[..], [error] if error.contains("has been silent")), "{:?}", a.lost);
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
                bytes[count - 1] ^= flips.load(Relaxed);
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
