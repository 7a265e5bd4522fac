//! Each group's ends of its direct links.

use std::{collections::HashMap, sync::Arc};

use muster_api::{Error, GroupId};
use parking_lot::Mutex;

use super::open::Open;
use crate::net::{
    task::Task,
    transport::{DirectStream, PeerId, ReturnBackoff, Throttle},
};

/// A job and one of its groups.
pub(super) type Group = (GroupId, GroupId);

/// Names one link.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Key {
    pub(super) group: Group,
    pub(super) peer: PeerId,
    pub(super) subflow: usize,
}

impl Key {
    /// What a call says that it is for. A link's first connection has the number 0.
    pub(super) fn label(self, generation: u64) -> Vec<u8> {
        bytemuck::bytes_of(&[self.group.0.0, self.group.1.0, self.subflow as u64, generation]).to_vec()
    }

    /// The link and the number that a call has named.
    pub(super) fn of(stream: &DirectStream) -> Option<(Key, u64)> {
        let [job, group, subflow, generation]: [u64; 4] = bytemuck::try_pod_read_unaligned(&stream.label).ok()?;
        Some((Key { group: (GroupId(job), GroupId(group)), peer: stream.peer, subflow: subflow as usize }, generation))
    }
}

pub(super) enum State {
    /// The leader has asked, and the connection is on its way.
    Awaited,
    /// This daemon has dialled, and the other has not confirmed.
    Unconfirmed(DirectStream),
    Open(Open),
    Failed(Error),
}

pub(super) struct End {
    pub(super) state: State,
    pub(super) dials: bool,
    pub(super) throttle: Throttle,
    /// How many routes lead to the peer.
    pub(super) routes: usize,
    /// Waits for the link's own route to work again.
    pub(super) returning: Option<Task>,
    pub(super) backoff: ReturnBackoff,
    /// What its descriptors and its ring cost.
    pub(super) _reserved: Box<dyn Send>,
}

/// By peer and subflow.
type Ends = HashMap<(PeerId, usize), End>;

/// The groups that may have links.
#[derive(Clone, Default)]
pub(super) struct Table(pub(super) Arc<Mutex<HashMap<Group, Ends>>>);

impl Table {
    pub(super) fn with<T>(&self, key: Key, act: impl FnOnce(&mut End) -> T) -> Option<T> {
        self.0.lock().get_mut(&key.group)?.get_mut(&(key.peer, key.subflow)).map(act)
    }

    pub(super) fn with_open<T>(&self, key: Key, act: impl FnOnce(&mut Open) -> T) -> Option<T> {
        self.with(key, |end| if let State::Open(open) = &mut end.state { Some(act(open)) } else { None })?
    }
}
