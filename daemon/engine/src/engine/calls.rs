//! What local ranks ask of the engine.

use std::time::{Duration, Instant};

use muster_api::{Error, ErrorKind, GroupId, Kind, Rank, Result, Signature};

use crate::{
    Action, Engine, Request, Ticket,
    engine::state::find,
    group::state::{Failure, Group, Presence},
    operation::state::{Caller, Handle, Identity, Key},
};

/// The most groups that one engine keeps at a time.
const MOST_GROUPS: usize = 1 << 16;

pub(crate) fn deadline(now: Instant, timeout: Option<Duration>) -> Option<(Instant, Duration)> {
    timeout.and_then(|limit| Some((now.checked_add(limit)?, limit)))
}

impl Engine {
    /// `rank`, which is on this node, forms a group of `members`.
    pub fn form(&mut self, now: Instant, rank: Rank, id: GroupId, members: Vec<Rank>) -> Result<()> {
        if let Some(group) = self.groups.get(&id) {
            if group.members != members {
                return Err(Error::invalid("ranks", "another rank formed this group from another list"));
            }
            return self.local(rank, id).map(drop);
        }
        if self.closed_groups.contains(&id) {
            return Err(Error::invalid("group", "all its ranks have left it"));
        }
        let mut sorted = members.clone();
        sorted.sort_unstable();
        let distinct = sorted.windows(2).all(|pair| pair[0] != pair[1]);
        if !distinct || !members.contains(&rank) || sorted.last().is_some_and(|last| last.index() >= self.node_of.len())
        {
            return Err(Error::invalid("ranks", "they must be distinct ranks of the job, and the caller among them"));
        }
        if self.groups.len() >= MOST_GROUPS {
            return Err(Error::new(
                ErrorKind::Limit,
                format!("the job has {MOST_GROUPS} groups on this node: free some"),
            ));
        }
        self.groups.insert(id, Group::new(members, &self.node_of, self.flow.here, self.table.clone()));
        self.replay(now, id);
        self.apply_absences(id);
        Ok(())
    }

    /// The number that `rank` has in a group, the group's size, and whether all its ranks are on this node.
    pub fn membership(&mut self, rank: Rank, id: GroupId) -> Result<(Rank, u32, bool)> {
        let (group, local) = self.local(rank, id)?;
        Ok((group.map.local_ranks()[local], group.size(), group.map.nodes.len() == 1))
    }

    /// `rank` calls the group's next collective, or a send or a receive, with a request that has
    /// passed its [checks](Request::check). The answer is an [`Action::Done`].
    pub fn post(&mut self, now: Instant, rank: Rank, id: GroupId, request: Request) {
        let ticket = request.ticket;
        let posted = match request.signature.kind {
            Kind::Send => self.post_send(now, rank, id, request),
            Kind::Recv => self.post_receive(now, rank, id, request),
            _ => self
                .enter(now, rank, id, &request.signature)
                .map(|(handle, local)| self.seat(now, handle, local, request)),
        };
        if let Err(error) = posted.inspect_err(|error| self.note_heard(rank, id, error)) {
            self.flow.actions.push_back(Action::Done { ticket, outcome: Err(error) });
        }
    }

    /// `rank` has called the group's next collective, a broadcast, and has its data from the shelf.
    pub fn took(&mut self, now: Instant, rank: Rank, id: GroupId, signature: &Signature) -> Result<()> {
        let (group, local) = self.local(rank, id)?;
        signature.check(group.size())?;
        if signature.kind != Kind::Broadcast || signature.root == group.map.local_ranks()[local] {
            return Err(Error::invalid("kind", "only a broadcast's receiver takes from the shelf"));
        }
        let entered = self.enter(now, rank, id, signature);
        let (handle, local) = entered.inspect_err(|error| self.note_heard(rank, id, error))?;
        if let Some(operation) = find(&mut self.operations, handle) {
            operation.seat(&mut self.flow, local, Caller::discarding(), None);
        }
        self.schedule(handle);
        Ok(())
    }

    fn note_heard(&mut self, rank: Rank, id: GroupId, error: &Error) {
        self.local(rank, id).into_iter().for_each(|(group, local)| group.note_heard(local, error));
    }

    /// Finds or makes the operation that a rank's next collective call belongs to.
    fn enter(&mut self, now: Instant, rank: Rank, id: GroupId, signature: &Signature) -> Result<(Handle, usize)> {
        let (group, local) = self.local(rank, id)?;
        let (key, origin) =
            (Key { sequence: group.locals[local].collectives, source: None }, group.map.local_ranks()[local]);
        group.check(key)?;
        // Even a call that is refused below has its number, because the rank counts it too.
        group.locals[local].collectives += 1;
        let handle = match (group.operations.get(&key), group.recall(key.sequence)) {
            (Some(&handle), _) => handle,
            (None, Some((refused, rank))) if refused != *signature => {
                let error = Signature::mismatch(key.sequence, (origin, signature), (rank, &refused));
                self.fail_everywhere(id, Failure { from: key.sequence, error: error.clone(), total: true });
                return Err(error);
            }
            (None, _) => {
                group.plan(signature, None).inspect_err(|_| group.remember(key.sequence, *signature, origin))?;
                self.begin(now, Identity { group: id, key, signature: *signature, origin })?
            }
        };
        self.compare(handle, origin, signature)?;
        self.check_partners(handle)?;
        Ok((handle, local))
    }

    /// Fails the group unless the operation has the signature with which `origin` called it.
    pub(crate) fn compare(&mut self, handle: Handle, origin: Rank, signature: &Signature) -> Result<()> {
        let Some(operation) = find(&mut self.operations, handle).filter(|operation| operation.signature != *signature)
        else {
            return Ok(());
        };
        let error =
            Signature::mismatch(operation.key.sequence, (origin, signature), (operation.origin, &operation.signature));
        self.fail_operation(handle, error.clone());
        Err(error)
    }

    pub(crate) fn seat(&mut self, now: Instant, handle: Handle, caller: usize, request: Request) {
        if request.is_streaming() {
            self.streaming.insert(request.ticket, (handle, caller));
        }
        if let Some(operation) = find(&mut self.operations, handle) {
            let deadline = deadline(now, request.timeout);
            operation.seat(&mut self.flow, caller, Caller::new(request), deadline);
            if operation.signature.kind == Kind::Alltoallv {
                let (id, key) = (operation.group, operation.key);
                self.gather_rows(id, key);
            }
        }
        self.schedule(handle);
    }

    /// The rank of a [streaming](Request::is_streaming) request has raised its watermarks.
    pub fn mark(&mut self, ticket: Ticket, input_ready: u64, output_taken: u64) {
        let Some(&(handle, caller)) = self.streaming.get(&ticket) else { return };
        if let Some(operation) = find(&mut self.operations, handle) {
            operation.mark(caller, input_ready, output_taken);
            self.schedule(handle);
        }
    }

    /// Says why the next collective of `rank` is bound to fail, if it is.
    pub fn check(&mut self, rank: Rank, id: GroupId) -> Result<()> {
        let (group, local) = self.local(rank, id)?;
        let next = Key { sequence: group.locals[local].collectives, source: None };
        group.check(next).inspect_err(|error| group.note_heard(local, error))
    }

    /// `rank` fails all that is pending in a group, and all that is to come. Returns the error that it caused.
    pub fn abort(&mut self, rank: Rank, id: GroupId) -> Result<Error> {
        let (group, local) = self.local(rank, id)?;
        let error = Error::of_ranks(ErrorKind::Aborted, [group.map.local_ranks()[local].0], "aborted the group");
        self.fail_everywhere(id, Failure { from: 0, error: error.clone(), total: true });
        Ok(error)
    }

    /// `rank` makes no more calls on a group. The error is any mismatch that the group has met.
    pub fn free(&mut self, rank: Rank, id: GroupId) -> Result<()> {
        let (group, local) = self.local(rank, id)?;
        let mismatch = group.mismatch();
        group.locals[local].freed = true;
        if group.locals[local].receiving > 0 {
            let from = group.locals[local].collectives;
            for handle in std::mem::take(&mut group.locals[local].unexpected) {
                self.discard(handle, local);
            }
            self.leave_group(id, local, from, Presence::Closed);
        }
        self.leave_if_freed(id, local);
        mismatch
    }

    pub(crate) fn leave_if_freed(&mut self, id: GroupId, local: usize) {
        let Some(group) = self.groups.get(&id) else { return };
        if group.locals[local].freed && group.locals[local].receiving == 0 {
            self.leave_group(id, local, group.locals[local].collectives, Presence::Left);
        }
    }
}
