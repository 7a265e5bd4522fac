//! Bounds the connections that have not yet proved themselves, in time and in number.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::oneshot;

use super::failure::Failure;

/// Room for a large job's daemons to dial at once, at a few tens of KiB each.
const SLOTS: usize = 2048;

/// The unfinished handshakes, oldest first.
pub struct PendingHandshakes {
    slots: VecDeque<oneshot::Sender<Infallible>>,
    timeout: Duration,
}

/// One connection's place among them, until it is dropped.
pub struct Slot {
    evicted: oneshot::Receiver<Infallible>,
    timeout: Duration,
}

impl PendingHandshakes {
    pub fn new(timeout: Duration) -> PendingHandshakes {
        PendingHandshakes { slots: VecDeque::new(), timeout }
    }

    /// When there is no room the oldest is evicted, so that silent connections cannot keep a daemon out.
    pub fn admit(&mut self) -> Slot {
        self.slots.retain(|slot| !slot.is_closed());
        if self.slots.len() == SLOTS {
            self.slots.pop_front();
        }
        let (holder, evicted) = oneshot::channel();
        self.slots.push_back(holder);
        Slot { evicted, timeout: self.timeout }
    }
}

impl Slot {
    /// Runs a step of the handshake, unless time runs out or the slot is lost. After an error the slot is spent.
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
    fn the_oldest_is_evicted_and_only_when_there_is_no_room() {
        let evicted = |slot: &mut Slot| slot.evicted.try_recv() == Err(oneshot::error::TryRecvError::Closed);
        let mut pending = PendingHandshakes::new(Duration::ZERO);
        let mut slots: Vec<Slot> = (0..SLOTS).map(|_| pending.admit()).collect();
        slots.pop();
        slots.push(pending.admit());
        assert!(!evicted(&mut slots[0]));
        slots.push(pending.admit());
        assert!(evicted(&mut slots[0]));
        assert!(!slots[1..].iter_mut().any(evicted));
    }
}
