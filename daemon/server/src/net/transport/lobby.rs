//! Bounds the connections that have not yet proved themselves, in time and in number.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::oneshot;

use super::failure::Failure;

/// Room for a large job's daemons to dial at once, at a few tens of KiB each.
const SEATS: usize = 2048;

/// The unfinished handshakes, oldest first.
pub struct Lobby {
    seated: VecDeque<oneshot::Sender<Infallible>>,
    timeout: Duration,
}

/// One connection's place in the lobby, until it is dropped.
pub struct Seat {
    evicted: oneshot::Receiver<Infallible>,
    timeout: Duration,
}

impl Lobby {
    pub fn new(timeout: Duration) -> Lobby {
        Lobby { seated: VecDeque::new(), timeout }
    }

    /// A full lobby evicts its oldest, so that silent connections cannot keep a daemon out.
    pub fn admit(&mut self) -> Seat {
        self.seated.retain(|seat| !seat.is_closed());
        if self.seated.len() == SEATS {
            self.seated.pop_front();
        }
        let (holder, evicted) = oneshot::channel();
        self.seated.push_back(holder);
        Seat { evicted, timeout: self.timeout }
    }
}

impl Seat {
    /// Runs a step of the handshake, unless time runs out or the seat is lost. After an error the seat is spent.
    pub async fn limit<T>(&mut self, step: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        tokio::select! {
            outcome = tokio::time::timeout(self.timeout, step) => {
                outcome.unwrap_or_else(|_| Err(Failure::broken("it did not finish the handshake in time")))
            }
            _ = &mut self.evicted => Err(Failure::broken("too many handshakes are unfinished")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_full_lobby_evicts_and_it_evicts_the_oldest() {
        let evicted = |seat: &mut Seat| seat.evicted.try_recv() == Err(oneshot::error::TryRecvError::Closed);
        let mut lobby = Lobby::new(Duration::ZERO);
        let mut seats: Vec<Seat> = (0..SEATS).map(|_| lobby.admit()).collect();
        seats.pop();
        seats.push(lobby.admit());
        assert!(!evicted(&mut seats[0]));
        seats.push(lobby.admit());
        assert!(evicted(&mut seats[0]));
        assert!(!seats[1..].iter_mut().any(evicted));
    }
}
