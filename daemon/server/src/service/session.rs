//! One rank's stay in a job, as the control thread sees it.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use dashmap::DashMap;
use muster_api::{Error, GroupId, Membership, Rank, Result, link::JobKey};
use muster_shm::Arena;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    handover::Lineage,
    job::{Job, LocalRank, Preferences, limits::Permit, memories::RankArena},
    lane::{Groups, LaneJob, Lanes},
    net::transport::PeerId,
    rendezvous::Admission,
};

/// What only a rank's gRPC calls use.
#[derive(Default)]
pub(super) struct Calls {
    pub(super) groups: HashMap<GroupId, Membership>,
    pub(super) inline: Option<Arc<Arena>>,
    pub(super) in_flight: usize,
    /// The bytes of operations whose calls have returned, and the failures of such operations.
    pub(super) left_bytes: u64,
    pub(super) deferred: HashMap<GroupId, Error>,
    /// How many collectives on each group the daemon has refused as invalid.
    pub(super) refused: HashMap<GroupId, u16>,
    /// The groups that must fail, unless the rank is dead: a connection has ended with a call on them unanswered.
    pub(super) abandoned: HashSet<GroupId>,
}

pub(super) struct Session {
    pub(super) id: u64,
    pub(super) job: Arc<Job>,
    pub(super) rank: Rank,
    pub(super) preferences: Preferences,
    pub(super) arena: OnceLock<RankArena>,
    pub(super) calls: Mutex<Calls>,
    /// Its place in the job, and what it was allowed on this node, until it ends.
    place: watch::Sender<Option<(Admission, [Permit; 2])>>,
    sessions: Weak<Sessions>,
    lanes: Lanes,
}

/// The sessions that have not ended.
pub(super) struct Sessions {
    open: DashMap<u64, Arc<Session>>,
    pub(super) lineage: Arc<Lineage>,
    lanes: Lanes,
}

impl Sessions {
    pub(super) fn new(lanes: Lanes, lineage: Arc<Lineage>) -> Arc<Self> {
        Arc::new(Sessions { open: DashMap::new(), lineage, lanes })
    }

    pub(super) fn open(
        self: &Arc<Self>,
        place: Admission,
        preferences: Preferences,
        permits: [Permit; 2],
    ) -> Arc<Session> {
        let session = Arc::new(Session {
            id: self.lineage.instance.new_session(),
            job: place.job.clone(),
            rank: place.rank,
            preferences,
            arena: OnceLock::new(),
            calls: Mutex::default(),
            place: watch::Sender::new(Some((place, permits))),
            sessions: Arc::downgrade(self),
            lanes: self.lanes.clone(),
        });
        self.open.insert(session.id, session.clone());
        session
    }

    /// The session that a caller names, if it is the caller's.
    pub(super) fn find(&self, id: u64, uid: u32) -> Result<Arc<Session>> {
        let session = self.open.get(&id).map(|session| session.clone()).filter(|session| session.job.key.uid == uid);
        session.ok_or_else(|| Error::invalid("session", "no rank has joined under it, or that rank has left"))
    }

    /// Whether some generation of a job has a rank here.
    pub(super) fn has_job(&self, JobKey { uid, name, token, .. }: &JobKey) -> bool {
        self.open.iter().any(|it| (&it.job.key.uid, &it.job.key.name, &it.job.key.token) == (uid, name, token))
    }

    pub(super) fn of_rank(&self, key: &JobKey, rendezvous: Option<PeerId>, rank: Rank) -> Option<Arc<Session>> {
        let is_of_job = |session: &Session| session.job.key == *key && session.preferences.rendezvous == rendezvous;
        self.open.iter().find(|session| session.rank == rank && is_of_job(session)).map(|session| session.clone())
    }
}

impl Session {
    pub(super) fn local_rank(&self) -> LocalRank {
        LocalRank { rank: self.rank, preferences: self.preferences }
    }

    /// The deadline of a call that may name its own, where zero is none.
    pub(super) fn time_limit(&self, timeout_ms: Option<u64>) -> Option<Duration> {
        timeout_ms.map(Duration::from_millis).or(self.preferences.timeout).filter(|limit| !limit.is_zero())
    }

    /// The rank's place in a group that it formed over gRPC, or in the world.
    pub(super) fn membership<'a>(&self, calls: &'a mut Calls, group: u64) -> Result<&'a mut Membership> {
        let (world, size) = (self.job.id, self.job.nodes.len() as u32);
        if group == 0 || group == world.0 {
            return Ok(calls.groups.entry(world).or_insert_with(|| Membership::world(world, self.rank, size)));
        }
        let unknown = || Error::invalid("group", "this rank has not formed it, or has freed it");
        calls.groups.get_mut(&GroupId(group)).ok_or_else(unknown)
    }

    /// Runs `task` on a lane, with that lane's part of the job.
    pub(super) fn on_lane<T: Send + 'static, F: FnOnce(&mut LaneJob) -> Result<T> + Send + 'static>(
        &self,
        lane: usize,
        task: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        self.lanes.call_job(lane, self.job.id, task)
    }

    /// As [`Session::on_lane`], on the lane that runs `group`.
    pub(super) fn on_group<T: Send + 'static, F: FnOnce(&mut Groups) -> Result<T> + Send + 'static>(
        &self,
        group: GroupId,
        task: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        self.on_lane(group.lane(self.job.lanes()), |job| task(&mut job.groups))
    }

    /// Ends it as a death, which changes nothing on a lane that the rank has left in good order.
    pub(super) fn end(&self) {
        if let Some(sessions) = self.sessions.upgrade() {
            sessions.open.remove(&self.id);
        }
        self.place.send_replace(None);
    }

    pub(super) async fn ended(&self) {
        // The sender lives as long as `self`.
        let _ = self.place.subscribe().wait_for(Option::is_none).await;
    }
}
