//! The messages of non-blocking calls, kept from when some call reads them until their own is waited for.

use std::collections::VecDeque;

use super::record::Head;

/// Further non-blocking calls go to the daemon.
const MOST_AWAITED: usize = 64;

/// One call's messages.
pub(super) struct Awaited {
    head: Head,
    /// For each of its peers: the link, how many bytes must come, and those that have.
    pub(super) peers: Vec<(usize, usize, Vec<u8>)>,
}

/// Buffers are kept for later calls, so that a call allocates nothing.
#[derive(Default)]
pub(super) struct Inbox {
    /// In rising order.
    awaited: VecDeque<Awaited>,
    spare: Vec<Awaited>,
}

impl Inbox {
    /// Forgets the calls below `finished`, and says whether there is room for another.
    #[inline]
    pub(super) fn make_room(&mut self, finished: u64) -> bool {
        let over = self.awaited.partition_point(|it| it.head.sequence() < finished);
        self.spare.extend(self.awaited.drain(..over));
        self.awaited.len() < MOST_AWAITED
    }

    /// The rank's latest call awaits so many bytes on each of these links.
    #[inline]
    pub(super) fn expect(&mut self, head: Head, lengths: impl ExactSizeIterator<Item = (usize, usize)>) {
        let mut peers = self.spare.pop().map(|it| it.peers).unwrap_or_default();
        peers.resize_with(lengths.len(), Default::default);
        for (peer, (link, len)) in peers.iter_mut().zip(lengths) {
            (peer.0, peer.1) = (link, len);
            peer.2.clear();
        }
        self.awaited.push_back(Awaited { head, peers });
    }

    #[inline]
    fn place(&self, sequence: u64) -> Option<usize> {
        self.awaited.binary_search_by_key(&sequence, |it| it.head.sequence()).ok()
    }

    /// Keeps a record's messages if they are awaited, and returns whether they are.
    #[inline]
    pub(super) fn offer(&mut self, link: usize, head: &Head, messages: &[u8]) -> bool {
        let awaited = self.place(head.sequence()).map(|place| &mut self.awaited[place]);
        let peer =
            awaited.filter(|it| it.head.agrees_with(head)).and_then(|it| it.peers.iter_mut().find(|it| it.0 == link));
        let fitting = peer.filter(|(_, len, kept)| kept.len() + messages.len() <= *len);
        fitting.map(|(_, _, kept)| kept.extend_from_slice(messages)).is_some()
    }

    /// Whether a call awaits more from one of its peers.
    #[inline]
    pub(super) fn lacks(&self, sequence: u64, peer: usize) -> bool {
        let peer = self.place(sequence).and_then(|place| self.awaited[place].peers.get(peer));
        peer.is_none_or(|(_, len, kept)| kept.len() < *len)
    }

    /// Ends a call, and lends out what has come for it.
    #[inline]
    pub(super) fn take(&mut self, sequence: u64) -> Option<&Awaited> {
        let awaited = self.awaited.remove(self.place(sequence)?)?;
        self.spare.push(awaited);
        self.spare.last()
    }
}
