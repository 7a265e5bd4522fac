//! The pairs of addresses by which two daemons reach each other, and which of them a connection takes.
//!
//! Subflow `n` of a link belongs on route `n`, counted round. While that fails it takes any other.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::future::poll_fn;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use tokio::time::sleep;

use super::failure::Failure;
use crate::config::{MOST_ADDRESSES, address};

/// What each route gets before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(100);
/// A route with slow handshakes gets more, or it would lose every race. An attempt as a whole has about twice this.
const LONGEST_HEAD_START: Duration = Duration::from_secs(1);
/// What the others get, once the advertised address has said that the daemon is gone. A firewall says the same.
const LAST_CHANCE: Duration = Duration::from_millis(1500);
/// A subflow stays away from its route for this long, and twice as long each time that it had only just returned.
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(32);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    /// Which of this daemon's addresses it starts at.
    pub(super) port: usize,
    /// That address, unless it is the first, for which the kernel chooses.
    pub(super) source: Option<IpAddr>,
    pub remote: SocketAddr,
    /// Only there does a refusal mean anything: a further address may be another host's on this one's network.
    is_advertised: bool,
    head_start: Duration,
}

impl Route {
    /// The only one, where both daemons have one address.
    pub fn to(remote: SocketAddr) -> Route {
        Route { port: 0, source: None, remote, is_advertised: true, head_start: HEAD_START }
    }
}

/// This daemon's addresses, and those of the others that have several.
#[derive(Default)]
pub struct AddressBook {
    /// The advertised one first, each with the length of its subnet's prefix.
    own: Vec<(SocketAddr, u32)>,
    /// By the advertised address.
    further: RwLock<HashMap<SocketAddr, Vec<SocketAddr>>>,
    /// By the port and the remote address of a route that has been waited for.
    head_starts: RwLock<HashMap<(usize, SocketAddr), Duration>>,
}

fn shared_prefix(a: IpAddr, b: IpAddr) -> Option<u32> {
    match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        (IpAddr::V6(a), IpAddr::V6(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        _ => None,
    }
}

impl AddressBook {
    pub(super) fn new(own: impl Iterator<Item = SocketAddr>) -> AddressBook {
        let own = own.map(|own| (own, address::prefix_len(own.ip()))).collect();
        AddressBook { own, ..AddressBook::default() }
    }

    /// A handshake by `route` has taken so long.
    pub(super) fn note_handshake(&self, route: Route, time: Duration) {
        self.head_starts.write().insert((route.port, route.remote), LONGEST_HEAD_START.min(HEAD_START + 2 * time));
    }

    /// The further addresses of the daemon that advertises `address`, which may be this one, as messages carry them.
    pub fn further(&self, address: SocketAddr) -> String {
        let texts: Vec<String> = if address == self.own[0].0 {
            self.own[1..].iter().map(|(own, _)| own.to_string()).collect()
        } else {
            self.further.read().get(&address).into_iter().flatten().map(ToString::to_string).collect()
        };
        texts.join(",")
    }

    /// Takes what [`AddressBook::further`] has given at another daemon.
    pub fn learn(&self, address: SocketAddr, further: &str) {
        let further: Vec<_> = further.split(',').filter_map(|it| it.parse().ok()).take(MOST_ADDRESSES - 1).collect();
        let mut known = self.further.write();
        if further.is_empty() {
            known.remove(&address)
        } else {
            known.insert(address, further)
        };
    }

    /// The routes to the daemon that advertises `address` and has answered at `dialled`. It finds the same ones, in the
    /// same order. Addresses are paired within a subnet, and otherwise by their places in the two lists. One that is
    /// left over shares a partner.
    pub fn routes(&self, address: SocketAddr, dialled: SocketAddr) -> Vec<Route> {
        let mut theirs = vec![address];
        theirs.extend(self.further.read().get(&address).into_iter().flatten());
        let place = |(ours, its)| if self.own[0].0 <= address { (ours, its) } else { (its, ours) };
        let all = (0..self.own.len()).flat_map(|ours| (0..theirs.len()).map(move |its| (ours, its)));
        let rank = |(ours, its): (usize, usize)| {
            let (own, subnet) = self.own[ours];
            let shared = shared_prefix(own.ip(), theirs[its].ip()).or((ours + its == 0).then_some(0))?;
            Some((Reverse((shared >= subnet, ours == its)), place((ours, its))))
        };
        let mut ranked: Vec<_> = all.filter_map(|pair| Some((rank(pair)?, pair))).collect();
        ranked.sort_unstable();
        let mut pairs: Vec<(usize, usize)> = Vec::new();
        for least_new in [2, 1] {
            for &(_, (ours, its)) in &ranked {
                let is_new = [pairs.iter().all(|pair| pair.0 != ours), pairs.iter().all(|pair| pair.1 != its)];
                if is_new.into_iter().filter(|&is_new| is_new).count() >= least_new {
                    pairs.push((ours, its));
                }
            }
        }
        pairs.sort_unstable_by_key(|&pair| place(pair));
        if !theirs.contains(&dialled) {
            theirs[0] = dialled;
        }
        let route = |(port, its): (usize, usize)| {
            let source = (port > 0).then(|| self.own[port].0.ip());
            let head_start = self.head_starts.read().get(&(port, theirs[its])).copied().unwrap_or(HEAD_START);
            Route { port, source, remote: theirs[its], is_advertised: its == 0, head_start }
        };
        pairs.into_iter().map(route).collect()
    }
}

/// The first `attempt` that succeeds, with the number of its route. They begin in turn, from the `preferred` one.
pub async fn race<T, F>(routes: &[Route], preferred: usize, attempt: impl Fn(Route) -> F) -> Result<(T, usize), Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    let mut running = Vec::new();
    for place in 0..routes.len() {
        let number = (preferred + place) % routes.len();
        let attempt = attempt(routes[number]);
        let delayed = async move {
            if place > 0 {
                sleep(routes[preferred % routes.len()].head_start + HEAD_START * (place as u32 - 1)).await;
            }
            attempt.await
        };
        running.push((number, Box::pin(delayed)));
    }
    let (mut failure, mut is_gone, mut last_chance) = (None, false, pin!(sleep(LAST_CHANCE)));
    poll_fn(|context| {
        for place in (0..running.len()).rev() {
            let Poll::Ready(outcome) = running[place].1.as_mut().poll(context) else { continue };
            let (number, _) = running.remove(place);
            match outcome {
                Ok(made) => return Poll::Ready(Ok((made, number))),
                Err(_) if is_gone || !routes[number].is_advertised => {}
                Err(cause) if cause.is_refusal() => return Poll::Ready(Err(cause)),
                Err(cause) => {
                    (is_gone, failure) = (cause.is_gone(), Some(cause));
                    last_chance.as_mut().reset((Instant::now() + LAST_CHANCE).into());
                }
            }
        }
        if running.is_empty() || is_gone && last_chance.as_mut().poll(context).is_ready() {
            return Poll::Ready(Err(failure.take().unwrap_or_else(|| Failure::broken("no route leads there"))));
        }
        Poll::Pending
    })
    .await
}

/// Keeps a subflow from returning again and again to a route that takes handshakes and drops data.
#[derive(Default)]
pub struct ReturnBackoff(Option<(Instant, Duration)>);

impl ReturnBackoff {
    /// How long to stay away this time.
    pub fn next(&mut self, now: Instant) -> Duration {
        let recent = self.0.filter(|&(since, last)| now < since + last + LONGEST_BACKOFF / 4);
        let next = recent.map_or(FIRST_BACKOFF, |(_, last)| LONGEST_BACKOFF.min(2 * last));
        self.0.insert((now, next)).1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The routes between two daemons on subnets of 24 bits, which both must see alike.
    fn pairs(a: &[&str], b: &[&str]) -> Vec<String> {
        let [a, b] = [a, b].map(|own| {
            let own = own.iter().map(|ip| (address::parse(ip, 1).unwrap(), 24)).collect();
            AddressBook { own, ..AddressBook::default() }
        });
        let [there, back] = [(&a, &b), (&b, &a)].map(|(from, to)| {
            let address = to.own[0].0;
            from.learn(address, &to.further(address));
            from.routes(address, address).iter().map(|it| [from.own[it.port].0, it.remote]).collect::<Vec<_>>()
        });
        assert_eq!(there, back.into_iter().map(|[b, a]| [a, b]).collect::<Vec<_>>());
        there.iter().map(|[a, b]| format!("{} {}", a.ip(), b.ip())).collect()
    }

    #[test]
    fn addresses_pair_by_subnet_then_by_place_and_each_is_used() {
        let a = ["10.0.0.1", "10.0.1.1"];
        assert_eq!(pairs(&a, &["10.0.1.2", "10.0.0.2"]), ["10.0.0.1 10.0.0.2", "10.0.1.1 10.0.1.2"]);
        assert_eq!(pairs(&a, &["10.0.3.2", "10.0.2.2"]), ["10.0.0.1 10.0.3.2", "10.0.1.1 10.0.2.2"]);
        assert_eq!(pairs(&a, &["10.0.0.2"]), ["10.0.0.1 10.0.0.2", "10.0.1.1 10.0.0.2"]);
        assert_eq!(pairs(&["10.0.0.1", "fd00::1"], &["10.0.0.2"]), ["10.0.0.1 10.0.0.2"]);
        assert_eq!(pairs(&["fd00::1"], &["10.0.0.2"]), ["fd00::1 10.0.0.2"]);
    }

    #[tokio::test]
    async fn a_route_with_slow_handshakes_wins_once_that_is_known() {
        let [own, second, peer] = ["127.0.0.1:1", "127.0.0.2:1", "127.0.0.3:1"].map(|it| it.parse().unwrap());
        let book = AddressBook::new([own, second].into_iter());
        book.note_handshake(book.routes(peer, peer)[1], Duration::from_millis(150));
        let mut routes = book.routes(peer, peer);
        assert_eq!([routes[0].head_start, routes[1].head_start].map(|it| it.as_millis()), [100, 400]);
        // However busy the machine is.
        routes[1].head_start *= 100;
        let attempt = |route: Route| async move {
            sleep(Duration::from_millis(150) * route.port as u32).await;
            Ok(())
        };
        assert!(matches!(race(&routes, 1, attempt).await, Ok(((), 1))));
    }

    #[tokio::test]
    async fn a_daemon_is_gone_only_if_its_advertised_address_says_so_and_no_other_answers() {
        let first = Route::to("127.0.0.1:1".parse().unwrap());
        let routes = [first, Route { port: 1, is_advertised: false, ..first }];
        let outcome = |answers: [fn() -> Result<(), Failure>; 2]| {
            race(&routes, 0, move |route| std::future::ready(answers[route.port]()))
        };
        assert!(matches!(outcome([|| Err(Failure::Closed), || Ok(())]).await, Ok(((), 1))));
        assert!(matches!(outcome([|| Err(Failure::Closed), || Err(Failure::Key)]).await, Err(Failure::Closed)));
        let broken = outcome([|| Err(Failure::broken("down")), || Err(Failure::Restarted)]).await;
        assert!(matches!(broken, Err(Failure::Broken(_))));
    }
}
