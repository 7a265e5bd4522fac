//! What local ranks ask of a group.

use std::time::Instant;

use muster_api::{Error, Kind, Result, Signature};

use super::state::Group;
use crate::{
    action::Handle,
    fault::Failure,
    operation::{Identity, Key, Operations},
    request::{Request, Ticket},
};

/// Enough for a send's first step.
const LEAST_QUOTA: u64 = 4096;

impl Group {
    /// The number of a local rank's next collective.
    pub(crate) fn next_sequence(&self, local: usize) -> u64 {
        self.locals[local].collectives
    }

    /// Says why the next collective of a local rank is bound to fail, if it is.
    pub(crate) fn check_next(&mut self, local: usize) -> Result<()> {
        let local = &mut self.locals[local];
        self.failures.check_collective(local.collectives).inspect_err(|error| local.hear(error))
    }

    /// Takes the next collective of a local rank, or a send or a receive. Unless this fails, the answer is an action.
    #[inline]
    pub(crate) fn post(
        &mut self,
        operations: &mut Operations,
        now: Instant,
        local: usize,
        request: Request,
    ) -> Result<()> {
        let posted = match request.signature.kind {
            Kind::Send => self.post_send(operations, now, local, request),
            Kind::Recv => self.failures.check_messages().and_then(|()| {
                let (source, dest) = (request.signature.root, self.locals[local].rank);
                self.locals[local].mailbox.post(operations, now, request, || self.members.check_source(source, dest))
            }),
            kind => self.enter(operations, now, local, &request.signature).map(|handle| {
                operations.attach(now, handle, local, request);
                if kind == Kind::Alltoallv {
                    self.order_exchange(operations, self.locals[local].collectives - 1);
                }
            }),
        };
        posted.inspect_err(|error| self.locals[local].hear(error))
    }

    /// A local rank has called its next collective, a broadcast, and has its data from the broadcast cache.
    pub(crate) fn took(
        &mut self,
        operations: &mut Operations,
        now: Instant,
        local: usize,
        signature: &Signature,
    ) -> Result<()> {
        signature.check(self.layout.size())?;
        if signature.kind != Kind::Broadcast || signature.root == self.locals[local].rank {
            return Err(Error::invalid("kind", "only a broadcast's receiver takes from the cache"));
        }
        let entered = self.enter(operations, now, local, signature);
        entered.map(|handle| operations.discard(handle, local)).inspect_err(|error| self.locals[local].hear(error))
    }

    pub(crate) fn withdraw(&mut self, ticket: Ticket) -> bool {
        self.locals.iter_mut().any(|local| local.mailbox.withdraw(ticket))
    }

    /// Counts a rank's next collective, and returns its operation.
    #[inline]
    fn enter(
        &mut self,
        operations: &mut Operations,
        now: Instant,
        local: usize,
        signature: &Signature,
    ) -> Result<Handle> {
        let caller = &mut self.locals[local];
        let (key, origin) = (Key::collective(caller.collectives), caller.rank);
        self.failures.check_collective(key.sequence)?;
        // Even a call that is refused below has its number, because the rank counts it too.
        (caller.collectives, caller.stalled_in) = (key.sequence + 1, None);
        let found =
            self.find_or_begin(operations, now, Identity { group: self.id, key, signature: *signature, origin });
        self.redirect(operations, key.sequence);
        found
    }

    /// The operation that a local rank's collective belongs to.
    #[inline]
    pub(super) fn find_or_begin(
        &mut self,
        operations: &mut Operations,
        now: Instant,
        identity: Identity,
    ) -> Result<Handle> {
        let Identity { key, signature, origin, .. } = identity;
        let handle = match (self.open.get(&key), self.history.get(key.sequence)) {
            (Some(&handle), _) => self.compare(operations, handle, &identity).map(|()| handle)?,
            (None, Some((refused, rank))) if refused != signature => {
                let error = Signature::mismatch(key.sequence, (origin, &signature), (rank, &refused));
                self.fail_everywhere(operations, Failure::total(key.sequence, error.clone()));
                return Err(error);
            }
            (None, _) => self
                .begin(operations, now, identity)
                .inspect_err(|_| self.history.add(key.sequence, signature, origin))?,
        };
        self.check_partners(operations, handle).map(|()| handle)
    }

    fn post_send(&mut self, operations: &mut Operations, now: Instant, local: usize, request: Request) -> Result<()> {
        let (origin, signature) = (self.locals[local].rank, request.signature);
        self.failures.check_messages()?;
        if self.members.presence(signature.root).is_gone() {
            self.members.check(signature.root)?;
        }
        let key = Key { sequence: self.locals[local].sends, source: Some(origin) };
        self.locals[local].sends += 1;
        let identity = Identity { group: self.id, key, signature, origin };
        let handle = self.begin(operations, now, identity)?;
        operations.attach(now, handle, 0, request);
        self.deliver(operations, now, handle, &identity);
        // Its first frame must leave before that of a later send, or before word that the rank has gone.
        operations.workspace.quota = operations.workspace.quota.max(LEAST_QUOTA);
        if let Some((_, outcome)) = operations.run(handle) {
            self.conclude(operations, handle, outcome);
        }
        Ok(())
    }
}
