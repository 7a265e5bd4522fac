//! Where a rank's numbers came from, for explaining a join that cannot work, fails or takes long.

use muster_api::{Error, ErrorKind, Result, v1::JoinRequest};

use super::launcher::Hosts;

#[derive(Clone, Debug, Default)]
pub(crate) struct Origin {
    /// The variables that gave the rank and size. Absent if the program did.
    pub(super) variables: Option<String>,
    /// What the launcher says of the ranks' hosts, unless `MUSTER_RENDEZVOUS` is set.
    pub(super) hosts: Hosts,
}

impl Origin {
    /// Refuses a join that could meet the wrong ranks, or none. Until now the program could supply what is missing.
    pub(super) fn check(&self, request: &JoinRequest) -> Result<()> {
        let Some(variables) = &self.variables else { return Ok(()) };
        if request.job.is_empty() {
            let reason =
                "nothing tells this job from another: give all its ranks the same name, which no other job has";
            return Err(Error::invalid("MUSTER_JOB", format!("it is not set, and with {variables} {reason}")));
        }
        if request.rendezvous.is_empty() && self.hosts == Hosts::Unnamed {
            let reason = "has ranks on other hosts: set it to one of the job's hosts, the same for all ranks";
            return Err(Error::invalid(
                "MUSTER_RENDEZVOUS",
                format!("it is not set, and the job of {variables} {reason}"),
            ));
        }
        Ok(())
    }

    /// Says who this rank takes itself to be, and where it looks for the others.
    pub(super) fn describe(&self, request: &JoinRequest) -> String {
        let JoinRequest { rank, size, rendezvous, .. } = request;
        let place = match &self.hosts {
            _ if rendezvous.is_empty() => "this node's daemon, since no MUSTER_RENDEZVOUS names another".to_owned(),
            Hosts::From(host) if host == rendezvous => {
                format!("the launcher's host {host:?}, since no MUSTER_RENDEZVOUS names another")
            }
            _ => format!("{rendezvous:?}"),
        };
        let source = self.variables.as_deref().unwrap_or("the program");
        if request.newcomer {
            return format!("this is a newcomer, from {source}, and it waits at {place}");
        }
        format!("this is rank {rank} of {size}, from {source}, and it meets the others at {place}")
    }

    /// Adds that `description` to an error which wrong variables may have caused.
    pub(super) fn explain(&self, error: Error, description: &str) -> Error {
        let may_be_ours = matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Unreachable)
            || matches!(error.argument(), Some("rank" | "size" | "rendezvous"));
        if may_be_ours && self.variables.is_some() { error.note(description) } else { error }
    }
}
