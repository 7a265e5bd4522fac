//! When to give a slow attempt to connect up and make another.
//!
//! A second connection, on which nothing is said, tells a daemon that is stopped from a host that is gone. The kernel
//! accepts it for a daemon that is stopped, and keeps it. A daemon that runs hangs up.

use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::failure::Failure;
use super::routes::{Route, race};
use super::tcp;

/// The shortest that the kernel allows.
const KEEP_ALIVE: Duration = Duration::from_secs(1);

/// What a host does while an attempt is slow.
pub enum PortState {
    /// Its kernel answers, and the daemon does not. This is repeated for as long as it is so.
    Held,
    /// Nothing listens for TCP there, which for an attempt over QUIC may also be a firewall's doing.
    Refused,
}

pub struct AttemptTimer {
    unit: Duration,
    /// What an attempt gets once the daemon is known to run, and the most that this grows to.
    grace: Duration,
    most: Duration,
}

impl AttemptTimer {
    /// An attempt gets at least two `unit`s.
    pub fn new(unit: Duration, most: Duration) -> AttemptTimer {
        AttemptTimer { unit, grace: 2 * unit, most }
    }

    /// Runs beside an attempt. After an outage it ends sooner than the kernel's back-off would try again. It never
    /// ends while the daemon is stopped, since each attempt would take a place in its listening socket's queue.
    pub async fn expire(&mut self, routes: &[Route], report: impl Fn(PortState)) -> Failure {
        sleep(self.unit / 4).await;
        let limit = Instant::now() + 2 * self.unit;
        let connected = race(routes, 0, |route| async move { Ok(tcp::connect(route).await?) });
        let cause = match timeout_at(limit, connected).await {
            Ok(Ok((socket, _))) => match self.await_hang_up(socket, || report(PortState::Held)).await {
                Err(cause) if !matches!(cause.kind(), UnexpectedEof | ConnectionReset) => return cause.into(),
                _ => "it did not finish the handshake in time",
            },
            Ok(Err(Failure::Closed)) => {
                report(PortState::Refused);
                "it does not answer, and its TCP port refuses connections"
            }
            Ok(Err(cause)) => {
                // A firewall may turn TCP alone away, so the attempt gets its time all the same.
                sleep_until(limit).await;
                return cause;
            }
            Err(_) => return Failure::broken("its host does not answer"),
        };
        sleep(self.grace).await;
        self.grace = self.most.min(2 * self.grace);
        Failure::broken(cause)
    }

    async fn await_hang_up(&self, mut socket: TcpStream, held: impl Fn()) -> std::io::Result<u8> {
        tcp::keep_alive(&socket, KEEP_ALIVE)?;
        socket.shutdown().await?;
        let period = self.unit / 4 + tcp::min_rtt(&socket).unwrap_or_default();
        loop {
            match timeout(period, socket.read_u8()).await {
                Ok(end) => return end,
                Err(_) => held(),
            }
        }
    }
}
