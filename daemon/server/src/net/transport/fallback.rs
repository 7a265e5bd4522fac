//! Dials over QUIC, and over TCP where that gets no answer.

use std::pin::pin;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::failure::Failure;

/// Time for QUIC to send its first packet three times.
pub const HEAD_START: Duration = Duration::from_millis(250);

/// The outcome of `quic`, unless it breaks or stays silent while the same peer answers `tcp`.
pub async fn race<T>(
    quic: impl Future<Output = Result<T, Failure>>,
    tcp: impl Future<Output = Result<T, Failure>>,
    head_start: Duration,
) -> Result<T, Failure> {
    let quic = async { Some(quic.await).filter(|outcome| !matches!(outcome, Err(Failure::Broken(_)))) };
    let (mut quic, mut tcp) = (pin!(quic), pin!(tcp));
    let started = Instant::now();
    let second = tokio::select! {
        biased;
        first = &mut quic => return match first {
            Some(outcome) => outcome,
            None => tcp.await,
        },
        second = async { sleep(head_start).await; tcp.as_mut().await } => second,
    };
    let last_chance = match &second {
        // A peer that was only busy is awake now, and gets as long again.
        Ok(_) => started.elapsed().min(4 * head_start),
        // It may be TCP that is blocked.
        Err(Failure::Broken(_) | Failure::Closed) => Duration::MAX,
        Err(_) => Duration::ZERO,
    };
    timeout(last_chance, quic).await.ok().flatten().unwrap_or(second)
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    #[tokio::test]
    async fn tcp_is_taken_only_when_quic_is_silent_or_broken() {
        let (brief, endless) = (Duration::from_millis(1), Duration::from_secs(3600));
        let broken = || ready(Err(Failure::broken("down")));
        assert!(matches!(race(ready(Ok("quic")), ready(Ok("tcp")), brief).await, Ok("quic")));
        assert!(matches!(race(pending(), ready(Ok("tcp")), brief).await, Ok("tcp")));
        assert!(matches!(race(broken(), ready(Ok("tcp")), endless).await, Ok("tcp")));
        assert!(matches!(race(ready(Err(Failure::Key)), ready(Ok("tcp")), brief).await, Err(Failure::Key)));
        assert!(matches!(race(broken(), broken(), brief).await, Err(Failure::Broken(_))));

        let (wake, woken) = tokio::sync::oneshot::channel();
        let quic = async { woken.await.map_err(Failure::broken) };
        let tcp = async { wake.send("quic").map(|()| "tcp").map_err(Failure::broken) };
        assert!(matches!(race(quic, tcp, brief).await, Ok("quic")));
    }
}
