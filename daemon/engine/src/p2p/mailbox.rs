//! One rank's unmatched messages and receives.

use std::{collections::VecDeque, mem, time::Instant};

use muster_api::{ANY, Error, ErrorKind, Result, Signature};

use crate::{
    action::Handle,
    fault::Deadline,
    flow::Outbox,
    operation::{Identity, Operations},
    request::{Request, Ticket},
};

/// A receive that no send has matched.
pub(crate) struct Receive {
    pub(crate) request: Request,
    pub(crate) since: Instant,
    pub(crate) deadline: Option<Deadline>,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    /// Sends that no receive has matched, and receives that no send has, oldest first.
    unexpected: VecDeque<Handle>,
    pub(crate) receives: VecDeque<Receive>,
    /// The messages that are being received or thrown away.
    arriving: usize,
    /// Its rank will post no more receives.
    closed: bool,
}

fn matches(receive: &Signature, send: &Identity) -> bool {
    receive.source().is_none_or(|source| source == send.origin)
        && (receive.tag == ANY || receive.tag == send.signature.tag)
}

impl Mailbox {
    pub(crate) fn is_receiving(&self) -> bool {
        self.arriving > 0 || !self.receives.is_empty()
    }

    /// Takes a receive. If no message matches it yet, `may_wait` says whether one can still come.
    pub(crate) fn post(
        &mut self,
        operations: &mut Operations,
        now: Instant,
        request: Request,
        may_wait: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let wanted =
            |&send: &Handle| operations.get(send).is_some_and(|send| matches(&request.signature, &send.identity));
        match self.unexpected.iter().position(wanted).and_then(|place| self.unexpected.remove(place)) {
            Some(send) => self.pair(operations, send, Some((now, request))),
            None => {
                may_wait()?;
                self.receives.push_back(Receive { since: now, deadline: Deadline::new(now, request.timeout), request });
            }
        }
        Ok(())
    }

    /// Takes a new send.
    pub(crate) fn deliver(&mut self, operations: &mut Operations, now: Instant, send: Handle, identity: &Identity) {
        let found = self.receives.iter().position(|receive| matches(&receive.request.signature, identity));
        match found.and_then(|place| self.receives.remove(place)) {
            None if !self.closed => self.unexpected.push_back(send),
            receive => self.pair(operations, send, receive.map(|receive| (now, receive.request))),
        }
    }

    /// From now on a message that matches no receive is thrown away, so that its sender does not wait for one.
    pub(crate) fn close(&mut self, operations: &mut Operations) {
        self.closed = true;
        for send in mem::take(&mut self.unexpected) {
            self.pair(operations, send, None);
        }
    }

    /// A message that has no receive or does not fit it is thrown away, and only the receiver hears of that.
    fn pair(&mut self, operations: &mut Operations, send: Handle, receive: Option<(Instant, Request)>) {
        let Some(operation) = operations.get(send) else { return };
        let Identity { signature: Signature { count, dtype, root: dest, .. }, origin, .. } = operation.identity;
        let caller = operation.executor.callers().len() - 1;
        self.arriving += 1;
        if let Some((now, request)) = receive {
            let wanted = request.signature;
            let error = if dtype != wanted.dtype {
                let message = format!("rank {origin} sent {count} x {dtype}, but rank {dest} expects {}", wanted.dtype);
                Error::new(ErrorKind::Mismatch, message)
            } else if count > wanted.count {
                let reason =
                    format!("the buffer is too short: {} elements where rank {origin} sent {count}", wanted.count);
                Error::invalid("output", reason)
            } else {
                return operations.attach(now, send, caller, request);
            };
            operations.flow.outbox.answer(request.ticket, Err(error));
        }
        operations.discard(send, caller);
    }

    pub(crate) fn send_ended(&mut self, send: Handle, was_paired: bool) {
        if was_paired {
            self.arriving -= 1;
        } else {
            self.unexpected.retain(|&other| other != send);
        }
    }

    /// Forgets a receive that no send has matched, and returns whether there was one.
    pub(crate) fn withdraw(&mut self, ticket: Ticket) -> bool {
        let place = self.receives.iter().position(|receive| receive.request.ticket == ticket);
        place.and_then(|place| self.receives.remove(place)).is_some()
    }

    /// Ends each waiting receive for which `verdict` has an error, and returns the first of those errors.
    pub(crate) fn fail(&mut self, outbox: &mut Outbox, verdict: impl Fn(&Receive) -> Result<()>) -> Option<Error> {
        let mut first = None;
        self.receives.retain(|receive| {
            let Err(error) = verdict(receive) else { return true };
            first.get_or_insert_with(|| error.clone());
            outbox.answer(receive.request.ticket, Err(error));
            false
        });
        first
    }
}
