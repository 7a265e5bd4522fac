//! One rank's stay in a job, as the control thread sees it.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use muster_api::{Error, ErrorKind, GroupId, Membership, Rank, Result, Signature};
use muster_schedule::Forced;
use muster_shm::Arena;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{daemon::Shared, job::Job, lane::LaneJob, job::limits::Permit, job::memories::RankArena};

/// What a rank chose when it joined.
#[derive(Clone, Copy, Default)]
pub(crate) struct Preferences {
    pub(crate) timeout: Option<Duration>,
    pub(crate) forced: Forced,
    pub(crate) reproducible: bool,
}

impl Preferences {
    /// The signature as the other ranks will see it.
    pub(crate) fn sign(&self, signature: Signature) -> Signature {
        let reproducible = self.reproducible && signature.kind.reduces();
        let forced = if signature.forced != 0 { signature.forced } else { self.forced.get(signature.kind) };
        Signature { forced, reproducible, ..signature }
    }
}

/// What only a rank's gRPC calls use.
#[derive(Default)]
pub(crate) struct Calls {
    pub(crate) groups: HashMap<GroupId, Membership>,
    pub(crate) inline: Option<Arc<Arena>>,
    pub(crate) in_flight: usize,
    /// The bytes of operations whose calls have returned, and the failures of such operations.
    pub(crate) left_bytes: u64,
    pub(crate) deferred: HashMap<GroupId, Error>,
    /// The groups that must fail, unless the rank is dead: a connection has ended with a call on them unanswered.
    pub(crate) abandoned: HashSet<GroupId>,
}

pub(crate) struct Session {
    pub(crate) id: u64,
    pub(crate) job: Arc<Job>,
    pub(crate) rank: Rank,
    pub(crate) preferences: Preferences,
    pub(crate) arena: OnceLock<RankArena>,
    pub(crate) calls: Mutex<Calls>,
    /// Its place among the node's ranks, and its descriptors.
    pub(crate) permit: Mutex<Option<[Permit; 2]>>,
    shared: Weak<Shared>,
    ended: watch::Sender<bool>,
}

/// Keeps a rank alive until its arena's connection takes that over.
pub(crate) struct Lifeline(pub(crate) Arc<Session>);

impl Drop for Lifeline {
    fn drop(&mut self) {
        if self.0.arena.get().is_none() {
            self.0.end();
        }
    }
}

pub(crate) fn stopping() -> Error {
    Error::new(ErrorKind::DaemonLost, "the daemon is stopping")
}

impl Session {
    pub(crate) fn open(shared: &Arc<Shared>, job: Arc<Job>, rank: Rank, preferences: Preferences) -> Lifeline {
        let session = Arc::new(Session {
            id: rand::random(),
            job,
            rank,
            preferences,
            arena: OnceLock::new(),
            calls: Mutex::default(),
            permit: Mutex::default(),
            shared: Arc::downgrade(shared),
            ended: watch::Sender::new(false),
        });
        shared.sessions.insert(session.id, session.clone());
        Lifeline(session)
    }

    /// The session that a caller names, if it is the caller's.
    pub(crate) fn find(shared: &Shared, id: u64, uid: u32) -> Result<Arc<Session>> {
        let session =
            shared.sessions.get(&id).map(|session| session.clone()).filter(|session| session.job.key.uid == uid);
        session.ok_or_else(|| Error::invalid("session", "no rank has joined under it, or that rank has left"))
    }

    /// Runs `task` on a lane, with that lane's part of the job.
    pub(crate) fn on_lane<T: Send + 'static, F: FnOnce(&mut LaneJob) -> Result<T> + Send + 'static>(
        &self,
        lane: usize,
        task: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let id = self.job.id;
        let answer = self.shared.upgrade().map(|shared| shared.lanes[lane].call(move |lane| lane.job(id).map(task)));
        async move {
            let outcome = answer.ok_or_else(stopping)?.await?;
            outcome.unwrap_or_else(|| Err(Error::invalid("session", "its rank has left")))
        }
    }

    /// Ends it as a death, which changes nothing on a lane that the rank has left in good order.
    pub(crate) fn end(&self) {
        let Some(shared) = self.shared.upgrade().filter(|_| !self.ended.send_replace(true)) else { return };
        shared.sessions.remove(&self.id);
        self.permit.lock().take();
        let (id, rank) = (self.job.id, self.rank);
        for lane in &shared.lanes[..self.job.lanes()] {
            // A dead rank hears of no mismatch.
            lane.send(move |lane| _ = lane.job(id).map(|job| job.rank_gone(rank, true)));
        }
    }

    pub(crate) async fn ended(&self) {
        // The sender lives as long as `self`.
        let _ = self.ended.subscribe().wait_for(|&ended| ended).await;
    }
}
