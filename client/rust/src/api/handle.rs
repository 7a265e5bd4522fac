//! What the clones of a group, and its requests, share.

use std::sync::Arc;

use super::job::Job;
use crate::{delta::marking::Deltas, path::member::Member};

/// Holds this rank's place in one group, until dropped.
pub(crate) struct Handle {
    pub(crate) member: Member,
    pub(crate) deltas: Arc<Deltas>,
    pub(crate) job: Arc<Job>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.member.check().is_ok()
            && let Err(error) = self.job.path.free(&self.member, false)
        {
            self.member.deferred.set(error);
        }
    }
}
