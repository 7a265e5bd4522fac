//! Calls that the daemon turns down because of a limit.

use muster_api::{Error, GroupId, Rank, Result};

use crate::{Engine, group::state::Failure};

impl Engine {
    /// The daemon will not take a call that `rank` has counted as made. The group fails from there
    /// on, or the rank's next call would take the refused one's place.
    pub fn refuse(&mut self, rank: Rank, id: GroupId, error: Error) -> Result<()> {
        let (group, local) = self.local(rank, id)?;
        let from = group.locals[local].collectives;
        self.fail_everywhere(id, Failure { from, error, total: true });
        Ok(())
    }
}
