//! Real handshakes and bytes, on loopback.

use std::future::poll_fn;
use std::io::IoSlice;
use std::net::UdpSocket;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use muster_api::ErrorKind;
use rand::{RngCore, SeedableRng};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use super::id::Instance;
use super::pending::PendingHandshakes;
use super::preamble::Preamble;
use super::{Connection, Failure, Incoming, Network, PeerId, Route, Stream, accept_direct, dial_direct};
use crate::config::Key;
use crate::config::{Config, Transport};

const MODES: [&str; 3] = ["tcp", "tcp-plaintext", "quic"];

fn config(mode: &str) -> Config {
    let mut config = Config::new("unused");
    config.listen = "127.0.0.1:0".parse().unwrap();
    config.transport = if mode == "quic" { Transport::Quic } else { Transport::Tcp };
    config.plaintext = mode == "tcp-plaintext";
    // Beyond the watchdog, so that no test passes by waiting for it.
    config.failure_timeout = Duration::from_secs(600);
    config
}

fn network(mode: &str, key: &Key) -> Network {
    Network::bind(&config(mode), key).unwrap()
}

fn serve(network: Network) -> (PeerId, mpsc::UnboundedReceiver<Incoming>) {
    let (address, (sender, arrivals)) = (network.id(), mpsc::unbounded_channel());
    tokio::spawn(super::serve(Arc::new(network), move |incoming| drop(sender.send(incoming))));
    (address, arrivals)
}

async fn dial(dialer: &Network, peer: PeerId, lane: u32) -> Result<Stream, Failure> {
    Ok(dialer.reach(peer, &[Route::to(peer.address)], 0, None, lane).await?.0)
}

async fn watched(test: impl Future<Output = ()>) {
    tokio::time::timeout(Duration::from_secs(120), test).await.expect("the test hung");
}

async fn finish(mut stream: Stream, is_dialer: bool) -> Connection {
    if is_dialer {
        stream.send(&()).await.unwrap();
    }
    stream.receive::<()>().await.unwrap();
    if !is_dialer {
        stream.send(&()).await.unwrap();
    }
    stream.finish().await.unwrap().0
}

/// What `dialer` is told by `acceptor`.
async fn refusal(dialer: Network, acceptor: Network) -> String {
    let (address, mut arrivals) = serve(acceptor);
    tokio::spawn(async move { arrivals.recv().await?.establish().await.ok() });
    let error = dial(&dialer, address, 0).await.err().expect("the link was made").into_error(address.address);
    assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
    assert!(error.to_string().contains(&address.to_string()), "{error}");
    error.to_string()
}

fn noise(seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; 3_000_001];
    rand::rngs::StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

/// Sends one seed's bytes while checking that the other's arrive.
async fn trade(connection: &mut Connection, ours: u64, theirs: u64) {
    let (sent, mut received, mut filled) = (noise(ours), noise(ours), 0);
    let mut slices: Vec<_> = sent.chunks(200_000).map(IoSlice::new).collect();
    let mut rest = &mut slices[..];
    let exchange = poll_fn(|context| {
        while !rest.is_empty()
            && let Poll::Ready(taken) = connection.poll_write(context, rest)
        {
            IoSlice::advance_slices(&mut rest, taken.unwrap());
        }
        while filled < received.len()
            && let Poll::Ready(count) = connection.poll_read(context, &mut received[filled..])
        {
            filled += std::num::NonZero::new(count.unwrap()).expect("the stream ended").get();
        }
        if rest.is_empty() && filled == received.len() { Poll::Ready(()) } else { Poll::Pending }
    });
    exchange.await;
    assert!(received == noise(theirs));
}

#[tokio::test]
async fn every_mode_carries_bytes_both_ways_on_the_lanes_own_thread() {
    for mode in MODES {
        watched(async {
            let key = Key::generate();
            let (address, mut arrivals) = serve(network(mode, &key));
            let lane = std::thread::spawn(move || {
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                    let incoming = arrivals.recv().await.unwrap();
                    assert_eq!(incoming.lane, 70_000);
                    let mut far = finish(incoming.establish().await.unwrap(), false).await;
                    trade(&mut far, 1, 2).await;
                    assert_eq!(far.name(), mode);
                    poll_fn(|context| far.poll_write(context, &[IoSlice::new(&[9])])).await.unwrap();
                    let end = poll_fn(|context| far.poll_read(context, &mut [0])).await;
                    assert!(matches!(end, Ok(0) | Err(_)), "the dialer's drop ends the stream");
                });
            });
            let dialer = network(mode, &key);
            let mut near = finish(dial(&dialer, address, 70_000).await.unwrap(), true).await;
            trade(&mut near, 2, 1).await;
            assert_eq!((near.name(), poll_fn(|context| near.poll_read(context, &mut [0])).await.unwrap()), (mode, 1));
            assert!(near.rtt().is_some());
            drop(near);
            tokio::task::spawn_blocking(|| lane.join().unwrap()).await.unwrap();
        })
        .await;
    }
}

#[tokio::test]
async fn a_direct_link_is_a_bare_socket_with_keys_of_its_own() {
    for mode in MODES {
        watched(async {
            let key = Key::generate();
            let (dialer, acceptor) = (network(mode, &key), Arc::new(network(mode, &key)));
            let address = acceptor.id();
            tokio::spawn(super::serve(acceptor.clone(), |_| panic!("a lane was given it")));
            let mut secrets = std::collections::HashSet::new();
            for label in [&b""[..], b"group 7"] {
                let near = dial_direct(&dialer, address, label.into(), 0).await.unwrap();
                let far = accept_direct(&acceptor).await;
                assert_eq!((near.peer, far.peer, &far.label[..]), (address, dialer.id(), label));
                let ours = near.keys.map(|keys| [keys.send, keys.receive]);
                assert_eq!(ours, far.keys.map(|keys| [keys.receive, keys.send]));
                secrets.extend(ours.into_iter().flatten());
                let mut ends = [near.socket, far.socket].map(|socket| TcpStream::from_std(socket).unwrap());
                for _ in 0..2 {
                    ends[0].write_u8(9).await.unwrap();
                    assert_eq!(ends[1].read_u8().await.unwrap(), 9);
                    ends.reverse();
                }
            }
            assert_eq!(secrets.len(), if mode == "tcp-plaintext" { 0 } else { 4 });
            let stranger = dial_direct(&network(mode, &Key::generate()), address, Vec::new(), 0).await;
            assert!(stranger.err().unwrap().is_refusal());
            assert!(acceptor.direct.1.lock().await.is_empty());
        })
        .await;
    }
}

#[tokio::test]
async fn another_key_is_refused() {
    for mode in MODES {
        watched(async {
            let message = refusal(network(mode, &Key::generate()), network(mode, &Key::generate())).await;
            assert!(message.contains("different key"), "{message}");
        })
        .await;
    }
}

#[tokio::test]
async fn two_daemons_link_exactly_if_they_have_a_key_in_common() {
    let keys = |set: u8| {
        let secrets: Vec<_> = (0..3).filter(|bit| set >> bit & 1 == 1).map(|bit| [bit; 32]).collect();
        Key::from_secrets(secrets.as_flattened()).unwrap()
    };
    for mode in ["tcp", "quic"] {
        watched(async {
            let (dialer, acceptor) = (network(mode, &keys(1)), Arc::new(network(mode, &keys(1))));
            tokio::spawn(super::serve(acceptor.clone(), |incoming| {
                tokio::spawn(async { incoming.establish().await.ok()?.send_last(&()).await.ok() });
            }));
            for (ours, theirs) in [(1, 3), (3, 1), (2, 3), (3, 2), (3, 6), (7, 4), (1, 2), (1, 6), (3, 4)] {
                dialer.set_key(&keys(ours)).unwrap();
                acceptor.set_key(&keys(theirs)).unwrap();
                match dial(&dialer, acceptor.id(), 0).await {
                    Ok(mut stream) => assert!(stream.receive::<()>().await.is_ok() && ours & theirs != 0),
                    Err(failure) => {
                        assert!(matches!(failure, Failure::Key) && ours & theirs == 0, "{failure:?}")
                    }
                }
            }
        })
        .await;
    }
}

#[tokio::test]
async fn plaintext_on_one_end_is_refused() {
    for (dialer, acceptor, expected) in [
        ("tcp-plaintext", "tcp", "this daemon has --plaintext"),
        ("tcp", "tcp-plaintext", "has --plaintext, but this one does not"),
        ("quic", "tcp-plaintext", "has --plaintext, but this one does not"),
    ] {
        watched(async {
            let key = Key::generate();
            let message = refusal(network(dialer, &key), network(acceptor, &key)).await;
            assert!(message.contains(expected), "{message}");
        })
        .await;
    }
}

#[tokio::test]
async fn another_version_is_refused() {
    for mode in MODES {
        watched(async {
            let key = Key::generate();
            let mut newer = network(mode, &key);
            newer.own.version = 999;
            let message = refusal(network(mode, &key), newer).await;
            assert!(message.contains("protocol version 999"), "{message}");
        })
        .await;
    }
}

#[tokio::test]
async fn a_call_for_an_earlier_run_is_told_that_it_is_gone() {
    for mode in MODES {
        watched(async {
            let key = Key::generate();
            let (running, mut arrivals) = serve(network(mode, &key));
            tokio::spawn(async move { arrivals.recv().await?.establish().await.ok() });
            let earlier = PeerId { instance: Instance::fresh(), ..running };
            let failure = dial(&network(mode, &key), earlier, 0).await.err().expect("the link was made");
            assert!(failure.is_gone() && failure.explain(running.address).0.contains("has restarted"), "{failure:?}");
        })
        .await;
    }
}

#[tokio::test]
async fn ends_that_saw_different_preambles_do_not_link() {
    watched(async {
        let key = Key::generate();
        let (address, mut arrivals) = serve(network("tcp", &key));
        let dialer = network("tcp", &key);
        let (near, far) = tokio::join!(dial(&dialer, address, 0), async {
            let mut incoming = arrivals.recv().await.unwrap();
            incoming.own.lane = 1;
            incoming.establish().await
        });
        assert!(near.is_err() && far.is_err());
    })
    .await;
}

#[tokio::test]
async fn strangers_do_not_disturb_a_daemon() {
    watched(async {
        let key = Key::generate();
        let (address, mut arrivals) = serve(network("tcp", &key));
        let _silent = TcpStream::connect(address.address).await.unwrap();
        let mut browser = TcpStream::connect(address.address).await.unwrap();
        browser.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").await.unwrap();
        assert!(browser.read_u8().await.is_err());
        UdpSocket::bind("127.0.0.1:0").unwrap().send_to(&[0xc3; 1200], address.address).unwrap();
        for mode in ["tcp", "quic"] {
            let dialer = network(mode, &key);
            let near = async { finish(dial(&dialer, address, 0).await.unwrap(), true).await };
            let far = async { finish(arrivals.recv().await.unwrap().establish().await.unwrap(), false).await };
            let (mut near, mut far) = tokio::join!(near, far);
            tokio::join!(trade(&mut near, 1, 2), trade(&mut far, 2, 1));
        }
        assert!(arrivals.is_empty());
    })
    .await;
}

#[tokio::test]
async fn a_silent_connection_is_dropped_before_or_after_its_preamble() {
    watched(async {
        let hasty = Config { failure_timeout: Duration::from_millis(50), ..config("tcp") };
        let (address, _arrivals) = serve(Network::bind(&hasty, &Key::generate()).unwrap());
        assert!(TcpStream::connect(address.address).await.unwrap().read_u8().await.is_err());

        let (address, mut arrivals) = serve(network("tcp", &Key::generate()));
        let mut silent = TcpStream::connect(address.address).await.unwrap();
        silent.write_all(&Preamble::new(false, Instance::ANY).encode()).await.unwrap();
        let mut pending = PendingHandshakes::new(hasty.failure_timeout);
        let mut incoming = arrivals.recv().await.unwrap();
        incoming.slot = pending.admit();
        assert!(incoming.establish().await.err().unwrap().to_string().contains("in time"));
    })
    .await;
}

#[tokio::test]
async fn a_closed_port_is_unreachable_and_a_taken_one_names_the_flag() {
    watched(async {
        let key = Key::generate();
        let dialer = network("tcp", &key);
        // Bound and not listening, so that nothing else can be at this port.
        let closed = tokio::net::TcpSocket::new_v4().unwrap();
        closed.bind(config("tcp").listen).unwrap();
        let address = closed.local_addr().unwrap();
        let error = dial(&dialer, PeerId::any(address), 0).await.err().unwrap().into_error(address);
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        let error = Network::bind(&Config { listen: dialer.address(), ..config("tcp") }, &key).err().unwrap();
        assert!(error.to_string().contains("--listen"), "{error}");
    })
    .await;
}
