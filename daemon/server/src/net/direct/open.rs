//! A direct link that is open: the connection that it has now, and what is still to be sent again on that.
//!
//! A later connection begins, in each direction, with the position in the stream at which it goes on. That is the
//! first byte not acknowledged, so a daemon needs nothing from the other's leader, which skips what it has already.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use muster_api::{Error, Result, v1::LinkState};
use muster_shm::replay;
use muster_wire::Keys;
use rustix::{
    io::Errno,
    net::{SendFlags, Shutdown, send, shutdown},
};

use super::socket::SharedSocket;
use crate::net::{task::Task, transport::DirectStream};

/// After this many writes the daemon's other work gets its turn.
const QUOTA: usize = 16;

/// What a leader gets when it asks.
#[derive(Default)]
pub(crate) struct Delivery {
    /// The socket, if the leader does not hold it yet. With the first comes the replay ring.
    pub(crate) fds: Vec<Arc<dyn AsFd + Send + Sync>>,
    pub(crate) keys: Option<Keys>,
    pub(crate) state: Option<LinkState>,
}

pub(super) enum Phase {
    /// The connection is the leader's to write.
    Sound,
    /// A task is getting another.
    Broken,
    /// The daemon writes to the new one from the ring, and has got so far.
    Replaying(Option<replay::Reader>, u64),
    Failed(Error),
}

/// How far a replay has got.
#[derive(PartialEq)]
pub(super) enum Progress {
    Done,
    Unfinished,
    Blocked,
}

pub(super) struct Open {
    pub(super) socket: Arc<SharedSocket>,
    /// The connection's number, and where its incoming stream begins.
    pub(super) generation: u64,
    received: u64,
    /// Where the leader was last told to write from.
    written: u64,
    /// The route that it has taken or, while there is none, the one to try first.
    pub(super) route: usize,
    /// The highest number that a call has had.
    pub(super) latest: u64,
    /// They go with the leader: a second holder would use their nonces again.
    keys: Option<Keys>,
    /// Present once a leader has the link.
    ring: Option<Arc<OwnedFd>>,
    pub(super) phase: Phase,
    pub(super) task: Option<Task>,
}

impl Open {
    pub(super) fn new(DirectStream { socket, keys, route, .. }: DirectStream) -> Open {
        let (socket, phase) = (SharedSocket::new(socket), Phase::Sound);
        Open { socket, generation: 0, received: 0, written: 0, route, latest: 0, keys, ring: None, phase, task: None }
    }

    pub(super) fn is_handed_out(&self) -> bool {
        self.ring.is_some()
    }

    /// Whether its connection is in use, with nothing being done to replace it.
    pub(super) fn is_connected(&self) -> bool {
        matches!(self.phase, Phase::Sound | Phase::Replaying(..))
    }

    /// Ends the connection for the leader too, which wakes if it waits on it, and can write no more to it.
    pub(super) fn break_off(&mut self) {
        // It fails only on a connection that has ended already.
        let _ = shutdown(&*self.socket, Shutdown::Both);
        self.phase = Phase::Broken;
    }

    /// The ring, and the position from which it must be sent again.
    pub(super) fn unacknowledged(&self) -> Result<(Option<replay::Reader>, u64)> {
        let ring = self.ring.as_ref().map(replay::Reader::open).transpose()?;
        let position = ring.as_ref().map_or(0, replay::Reader::acknowledged);
        Ok((ring, position))
    }

    pub(super) fn resume(&mut self, socket: OwnedFd, generation: u64, received: u64, replay: Phase) {
        (self.socket, self.generation, self.received, self.phase) =
            (SharedSocket::new(socket), generation, received, replay);
    }

    /// Sends some more of the ring again. A connection that fails meanwhile is found as any other is.
    pub(super) fn replay(&mut self) -> Progress {
        let Phase::Replaying(Some(ring), position) = &mut self.phase else { return Progress::Done };
        for _ in 0..QUOTA {
            let bytes = ring.at(*position);
            if bytes.is_empty() {
                return Progress::Done;
            }
            match send(&*self.socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(count) => *position = position.wrapping_add(count as u64),
                Err(Errno::AGAIN) => return Progress::Blocked,
                Err(Errno::INTR) => {}
                Err(_) => return Progress::Done,
            }
        }
        Progress::Unfinished
    }

    /// Answers a leader that `holds` the connection with this number, if any. It may read at once. It may write only
    /// when the replay has caught up, so that it never has to stay for one.
    pub(super) fn deliver(&mut self, holds: Option<u64>, routes: usize) -> Result<Delivery> {
        if holds.is_some() != self.is_handed_out() {
            return Err(Error::invalid("node", "the link to it has been handed out already, or not yet"));
        }
        let written = match (self.replay(), &self.phase) {
            (_, Phase::Failed(error)) => return Err(error.clone()),
            (_, Phase::Broken) => return Ok(Delivery::default()),
            // A leader that had no descriptor free for the connection asks for it again.
            (_, Phase::Sound) => (holds != Some(self.generation)).then_some(self.written),
            (progress, &Phase::Replaying(_, position)) => (progress == Progress::Done).then_some(position),
        };
        let mut fds: Vec<Arc<dyn AsFd + Send + Sync>> = Vec::new();
        if holds != Some(self.generation) {
            fds.push(self.socket.clone());
        }
        if holds.is_none() {
            let ring = Arc::new(replay::create()?);
            self.ring = Some(ring.clone());
            fds.push(ring);
        }
        if let Some(written) = written {
            (self.phase, self.task, self.written) = (Phase::Sound, None, written);
        }
        let state = LinkState { generation: self.generation, received: self.received, written, routes: routes as u32 };
        Ok(Delivery { fds, keys: self.keys.take(), state: Some(state) })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::net::transport::PeerId;

    #[test]
    fn a_leader_that_has_lost_an_answer_is_told_again_where_to_write() {
        let socket = || OwnedFd::from(UnixStream::pair().unwrap().0);
        let peer = PeerId::any("127.0.0.1:1".parse().unwrap());
        let mut open = Open::new(DirectStream { socket: socket().into(), keys: None, label: vec![], peer, route: 0 });
        let ask = |open: &mut Open, holds| {
            let Delivery { fds, state, .. } = open.deliver(holds, 1).unwrap();
            (fds.len(), state.unwrap().written)
        };
        assert_eq!(ask(&mut open, None), (2, Some(0)));
        open.resume(socket(), 1, 0, Phase::Replaying(None, 700));
        assert_eq!([0, 0, 1].map(|holds| ask(&mut open, Some(holds))), [(1, Some(700)), (1, Some(700)), (0, None)]);
    }
}
