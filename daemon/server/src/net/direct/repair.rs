//! Gets a direct link another connection, whether or not its leaders are in a call.
//!
//! The daemon that dialled the first dials the rest, and numbers them. The other can only ask it to, by a call that
//! names the next number and is dropped.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::yield_now,
    time::{sleep, timeout},
};

use super::{
    open::{Open, Phase, Progress},
    table::{Key, Table},
};
use crate::{
    net::{
        task::Task,
        transport::{AttemptTimer, DirectStream, Failure, Network, await_direct_route, dial_direct},
    },
    watched::watch_writable,
};

/// The pauses between attempts, each twice the last.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// The most that a handshake gets, while the other daemon runs.
const LONGEST_ATTEMPT: Duration = Duration::from_secs(30);

/// What the tasks of one link work with. They end with the link, which ends with its group.
#[derive(Clone)]
pub(super) struct Repair {
    pub(super) network: Arc<Network>,
    pub(super) table: Table,
    pub(super) key: Key,
    pub(super) dials: bool,
}

impl Repair {
    /// Gives the connection up. `call` is the next one, with its number, if the other daemon has made it already.
    pub(super) fn start(self, open: &mut Open, cause: &str, call: Option<(DirectStream, u64)>) {
        if !matches!(open.phase, Phase::Broken) {
            tracing::info!(address = %self.key.peer, cause, "direct link broke off");
        }
        open.break_off();
        open.route = call.as_ref().map_or(open.route, |(stream, _)| stream.route);
        open.task = Some(Task::spawn(self.reconnect(call)));
    }

    /// Moves the link back to its own route once that works, but not before `delay` has passed.
    pub(super) async fn return_after(self, delay: Duration) {
        let (peer, routes) = (self.key.peer, self.network.routes(self.key.peer, self.key.peer.address));
        let own = self.key.subflow % routes.len();
        tracing::info!(address = %peer, unreached = %routes[own].remote, "a direct link goes on without one of its routes");
        sleep(delay).await;
        await_direct_route(&self.network, peer, routes[own]).await;
        self.table.with_open(self.key, |open| {
            if open.is_connected() && open.route != own {
                open.route = own;
                self.clone().start(open, "it returns to its own route", None);
            }
        });
    }

    /// Sees to it that a replay goes on without the leader.
    pub(super) fn keep_replaying(self, open: &mut Open) {
        if matches!(open.phase, Phase::Replaying(..)) && open.task.as_ref().is_none_or(Task::is_finished) {
            open.task = Some(Task::spawn(self.replay()));
        }
    }

    fn with<T>(&self, act: impl FnOnce(&mut Open) -> T) -> Result<T, Failure> {
        self.table.with_open(self.key, act).ok_or_else(|| Failure::broken("its group has ended"))
    }

    async fn reconnect(self, mut call: Option<(DirectStream, u64)>) {
        let (mut pause, mut timer) = (FIRST_PAUSE, AttemptTimer::new(LONGEST_PAUSE, LONGEST_ATTEMPT));
        let address = self.key.peer.address;
        let routes = self.network.routes(self.key.peer, address);
        loop {
            let outcome = tokio::select! {
                biased;
                outcome = self.attempt(call.take()) => outcome,
                failure = timer.expire(&routes, drop) => Err(failure),
            };
            match outcome {
                Ok(true) => break,
                Err(failure) if failure.is_final() => {
                    let error = failure.into_error(address);
                    tracing::info!(%address, cause = error.to_string(), "direct link ended");
                    return drop(self.with(|open| open.phase = Phase::Failed(error)));
                }
                Ok(false) | Err(_) => sleep(pause).await,
            }
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        tracing::info!(%address, "direct link resumed");
        self.replay().await;
    }

    /// Returns whether the link has a connection again.
    async fn attempt(&self, call: Option<(DirectStream, u64)>) -> Result<bool, Failure> {
        let (stream, generation) = match call {
            Some(call) => call,
            None => {
                let (generation, route) = self.with(|open| (open.latest.saturating_add(1), open.route))?;
                if self.dials {
                    self.with(|open| open.latest = generation)?;
                }
                let stream = dial_direct(&self.network, self.key.peer, self.key.label(generation), route).await?;
                if !self.dials {
                    return Ok(false);
                }
                (stream, generation)
            }
        };
        self.with(|open| open.route = stream.route)?;
        let (ring, position) = self.with(|open| open.unacknowledged())?.map_err(Failure::broken)?;
        let mut socket = TcpStream::from_std(stream.socket)?;
        socket.write_u64_le(position).await?;
        let received = timeout(LONGEST_ATTEMPT, socket.read_u64_le()).await.map_err(Failure::broken)??;
        let socket = socket.into_std()?.into();
        self.with(|open| open.resume(socket, generation, received, Phase::Replaying(ring, position)))?;
        Ok(true)
    }

    async fn replay(self) {
        while let Ok(progress) = self.with(Open::replay) {
            match progress {
                Progress::Done => return,
                Progress::Unfinished => yield_now().await,
                Progress::Blocked if self.await_room().await.is_ok() => {}
                Progress::Blocked => sleep(FIRST_PAUSE).await,
            }
        }
    }

    /// The socket is watched only meanwhile, so that its traffic costs the daemon nothing.
    async fn await_room(&self) -> io::Result<()> {
        let socket = self.with(|open| open.socket.clone()).map_err(|_| io::ErrorKind::NotConnected)?;
        watch_writable(socket)?.writable().await.map(drop)
    }
}
