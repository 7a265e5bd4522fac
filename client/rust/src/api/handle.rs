//! What the clones of a group, and its requests, share.

use std::sync::Arc;

use muster_api::{Membership, Result};

use super::job::Job;
use crate::{delta::marking::Deltas, path::member::Member};

/// Holds this rank's place in one group, until dropped.
pub(crate) struct Handle {
    pub(crate) member: Member,
    pub(crate) deltas: Deltas,
    pub(crate) job: Arc<Job>,
}

impl Handle {
    pub(super) fn new(job: Arc<Job>, membership: Membership) -> Handle {
        Handle { member: Member::new(job.session.clone(), membership), deltas: Deltas::default(), job }
    }

    /// The place among all of a job's ranks.
    pub(super) fn world(job: Arc<Job>) -> Result<Handle> {
        let membership = Membership::world(job.session.world, job.session.rank, job.session.nodes.len() as u32);
        let world = Handle::new(job, membership);
        world.job.path.prepare(&world.member)?;
        Ok(world)
    }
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
