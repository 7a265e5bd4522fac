//! Sends and receives. A send is an operation at both ends from the moment that it is posted; a
//! receive waits in its rank's mailbox until it matches one.

use std::time::{Duration, Instant};

use muster_api::{ANY, Error, ErrorKind, GroupId, Rank, Result, Signature};

use crate::{
    Action, Engine, Request,
    engine::{calls::deadline, state::find},
    group::state::{Group, Presence},
    operation::state::{Caller, Handle, Identity, Key},
};

/// A receive that no send has matched.
pub(crate) struct Receive {
    pub(crate) request: Request,
    pub(crate) since: Instant,
    pub(crate) deadline: Option<(Instant, Duration)>,
}

fn matches(receive: &Signature, source: Rank, send: &Signature) -> bool {
    (receive.root.0 == ANY || receive.root == source) && (receive.tag == ANY || receive.tag == send.tag)
}

/// Says why no more messages can come from `source` to `dest`, if that is so.
fn check_source(group: &Group, source: Rank, dest: Rank) -> Result<()> {
    if source.0 != ANY {
        return group.check_member(source);
    }
    if group.calling == group.members.len() {
        return Ok(());
    }
    // The message that the receiver hopes for may have been the crashed rank's to send.
    let with = |wanted| (0..group.size()).filter(move |&rank| group.presence[rank as usize] == wanted);
    if with(Presence::Crashed).next().is_some() {
        return Err(Error::of_ranks(ErrorKind::RankFailed, with(Presence::Crashed), "died"));
    }
    if let Some((_, exit_cause)) = group.exit_causes.iter().min_by_key(|&(&rank, _)| rank) {
        return Err(exit_cause.clone());
    }
    if with(Presence::Here).all(|rank| rank == dest.0) {
        let silent =
            with(Presence::Left).chain(with(Presence::Closed)).filter(|&rank| rank != dest.0 || group.size() == 1);
        return Err(Error::of_ranks(ErrorKind::RankFailed, silent, "left the group without sending"));
    }
    Ok(())
}

impl Engine {
    pub(crate) fn post_send(&mut self, now: Instant, rank: Rank, id: GroupId, request: Request) -> Result<()> {
        let (group, local) = self.local(rank, id)?;
        let (source, signature) = (group.map.local_ranks()[local], request.signature);
        let key = Key { sequence: group.locals[local].sends, source: Some(source) };
        group.check(key)?;
        if group.presence[signature.root.index()].is_gone() {
            group.check_member(signature.root)?;
        }
        group.locals[local].sends += 1;
        let handle = self.begin(now, Identity { group: id, key, signature, origin: source })?;
        self.seat(now, handle, 0, request);
        self.deliver(now, handle);
        // Its first frame must leave before that of a later send, or before word that the rank has gone.
        self.flow.quota = self.flow.quota.max(4096);
        self.run(handle);
        Ok(())
    }

    pub(crate) fn post_receive(&mut self, now: Instant, rank: Rank, id: GroupId, request: Request) -> Result<()> {
        let (_, local) = self.local(rank, id)?;
        let Some(group) = self.groups.get_mut(&id) else { return Ok(()) };
        group.total.clone().map_or(Ok(()), Err)?;
        let wanted = |handle: &Handle| {
            self.operations
                .get(handle.index)
                .is_some_and(|send| matches(&request.signature, send.origin, &send.signature))
        };
        let found = group.locals[local].unexpected.iter().position(wanted);
        if found.is_none() {
            check_source(group, request.signature.root, group.map.local_ranks()[local])?;
        }
        let mailbox = &mut group.locals[local];
        mailbox.receiving += 1;
        match found.and_then(|place| mailbox.unexpected.remove(place)) {
            Some(handle) => self.pair(now, handle, request),
            None => {
                mailbox.receives.push_back(Receive { since: now, deadline: deadline(now, request.timeout), request })
            }
        }
        Ok(())
    }

    /// Brings a new send to its destination's mailbox, if that is here.
    pub(crate) fn deliver(&mut self, now: Instant, handle: Handle) {
        let Some(send) = find(&mut self.operations, handle) else { return };
        let Some(group) = self.groups.get_mut(&send.group) else { return };
        let Some(local) = group.map.local(send.signature.root) else { return };
        let mailbox = &mut group.locals[local];
        let found = mailbox
            .receives
            .iter()
            .position(|receive| matches(&receive.request.signature, send.origin, &send.signature));
        match found.and_then(|place| mailbox.receives.remove(place)) {
            Some(receive) => self.pair(now, handle, receive.request),
            None if mailbox.freed => self.discard(handle, local),
            None => mailbox.unexpected.push_back(handle),
        }
    }

    /// Throws away a message for a rank that will post no more receives, so that its sender does not wait for one.
    pub(crate) fn discard(&mut self, handle: Handle, local: usize) {
        let Some(send) = find(&mut self.operations, handle) else { return };
        let Some(group) = self.groups.get_mut(&send.group) else { return };
        group.locals[local].receiving += 1;
        send.seat(&mut self.flow, send.callers.len() - 1, Caller::discarding(), None);
        self.schedule(handle);
    }

    /// A message that does not fit its receive is thrown away, and only the receiver hears of it.
    fn pair(&mut self, now: Instant, handle: Handle, request: Request) {
        let Some(send) = find(&mut self.operations, handle) else { return };
        let (sent, wanted, source, caller) = (send.signature, request.signature, send.origin, send.callers.len() - 1);
        let error = if sent.dtype != wanted.dtype {
            let message = format!(
                "rank {source} sent {} x {}, but rank {} expects {}",
                sent.count, sent.dtype, sent.root, wanted.dtype
            );
            Error::new(ErrorKind::Mismatch, message)
        } else if sent.count > wanted.count {
            let reason =
                format!("the buffer is too short: {} elements where rank {source} sent {}", wanted.count, sent.count);
            Error::invalid("output", reason)
        } else {
            return self.seat(now, handle, caller, request);
        };
        send.seat(&mut self.flow, caller, Caller::discarding(), None);
        self.flow.actions.push_back(Action::Done { ticket: request.ticket, outcome: Err(error) });
        self.schedule(handle);
    }

    pub(crate) fn send_ended(&mut self, id: GroupId, dest: Rank, handle: Handle, matched: bool) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let Some(local) = group.map.local(dest) else { return };
        if matched {
            group.locals[local].receiving -= 1;
            self.leave_if_freed(id, local);
        } else {
            group.locals[local].unexpected.retain(|&other| other != handle);
        }
    }

    /// Ends each waiting receive of a group for which `verdict` has an error. It is told the receiver.
    pub(crate) fn fail_receives(&mut self, id: GroupId, verdict: impl Fn(&Group, Rank, &Receive) -> Result<()>) {
        for local in 0..self.groups.get(&id).map_or(0, |group| group.locals.len()) {
            let Some(group) = self.groups.get_mut(&id).filter(|group| !group.locals[local].receives.is_empty()) else {
                continue;
            };
            let mut receives = std::mem::take(&mut group.locals[local].receives);
            let before = receives.len();
            receives.retain(|receive| {
                let Err(error) = verdict(group, group.map.local_ranks()[local], receive) else { return true };
                group.note_heard(local, &error);
                self.flow.actions.push_back(Action::Done { ticket: receive.request.ticket, outcome: Err(error) });
                false
            });
            group.locals[local].receiving -= before - receives.len();
            group.locals[local].receives = receives;
            self.leave_if_freed(id, local);
        }
    }

    pub(crate) fn fail_hopeless_receives(&mut self, id: GroupId) {
        self.fail_receives(id, |group, dest, receive| check_source(group, receive.request.signature.root, dest));
    }
}
