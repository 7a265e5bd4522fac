//! Which of a job's mismatches the program has been told of.

use std::collections::HashMap;

use muster_api::{Error, ErrorKind, GroupId};
use parking_lot::Mutex;

/// For each group that has met a mismatch, its error, unless a call has returned one.
#[derive(Default)]
pub(crate) struct Mismatches(Mutex<HashMap<GroupId, Option<Error>>>);

impl Mismatches {
    /// The client has learnt of `error`, which may be a mismatch.
    #[cold]
    pub(crate) fn found(&self, group: GroupId, error: &Error) {
        if error.kind() == ErrorKind::Mismatch {
            self.0.lock().entry(group).or_insert_with(|| Some(error.clone()));
        }
    }

    /// A call is returning `error`, which may be a mismatch.
    #[cold]
    pub(crate) fn told(&self, group: GroupId, error: &Error) {
        if error.kind() == ErrorKind::Mismatch {
            self.0.lock().insert(group, None);
        }
    }

    pub(crate) fn told_groups(&self) -> Vec<GroupId> {
        self.0.lock().iter().filter(|(_, error)| error.is_none()).map(|(&group, _)| group).collect()
    }

    /// Those that no call has returned.
    pub(crate) fn untold(&self) -> Vec<Error> {
        self.0.lock().values().flatten().cloned().collect()
    }
}
