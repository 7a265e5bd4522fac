//! How leaders learn that all ranks have the results of their short calls, so that the daemons can skip their copies.
//!
//! A call that waits for all ranks shows that by itself. Where there is none, leaders send reports now and then. Each
//! short call has a rank with links to all the others, which sums their reports up and passes the sum on in its own.
//! Calls that ranks have made differently are never settled, so the daemons run them and name the mismatch.

use bytemuck::{Pod, Zeroable};

/// A link carries a report for each time that calls of this weight have gone unsettled.
const REPORT_AFTER: u64 = 32;

/// Three call numbers, below which something holds.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Report {
    /// The sender has all its results.
    finished: u64,
    /// It has seen that the receiver made the same calls.
    agreed: u64,
    /// Both are true of all ranks.
    settled: u64,
}

/// What is known of the other end of a link.
#[derive(Clone, Copy, Default)]
struct Peer {
    finished: u64,
    agreed: u64,
    /// The weight so far when it was last sent a report.
    reported_at: u64,
}

#[derive(Default)]
pub(super) struct Settling {
    /// By link.
    peers: Vec<Peer>,
    settled: u64,
    has_news: bool,
    /// Of all copies so far, and of those before the last call that settled them all.
    weight: u64,
    settled_at: u64,
}

impl Settling {
    pub(super) fn add_link(&mut self) {
        self.peers.push(Peer::default());
    }

    /// The rank makes a call that has a copy of this `weight`.
    #[inline]
    pub(super) fn count_copy(&mut self, weight: u64) {
        self.weight += weight;
    }

    /// A link has brought a record that agrees with call number `sequence`.
    #[inline]
    pub(super) fn agree(&mut self, link: usize, sequence: u64) {
        self.peers[link].agreed = self.peers[link].agreed.max(sequence + 1);
    }

    pub(super) fn hear(&mut self, link: usize, report: Report) {
        let peer = &mut self.peers[link];
        (peer.finished, peer.agreed) = (peer.finished.max(report.finished), peer.agreed.max(report.agreed));
        (self.settled, self.has_news) = (self.settled.max(report.settled), true);
    }

    /// The report for a link, if one is due. The rank has `finished` the calls below this number.
    #[inline]
    pub(super) fn report(&mut self, link: usize, finished: u64) -> Option<Report> {
        let peer = &mut self.peers[link];
        (self.weight - peer.reported_at.max(self.settled_at) >= REPORT_AFTER).then(|| {
            peer.reported_at = self.weight;
            Report { finished, agreed: peer.agreed, settled: self.settled }
        })
    }

    /// All ranks have entered call number `sequence` with the results of all before it.
    #[inline]
    pub(super) fn settle(&mut self, sequence: u64) {
        (self.settled, self.settled_at) = (sequence, self.weight);
    }

    /// The number below which calls are settled, in a group of `size` in which this rank has `finished` so many.
    #[inline]
    pub(super) fn settled(&mut self, finished: u64, size: u32) -> u64 {
        if std::mem::take(&mut self.has_news) && self.peers.len() + 1 == size as usize {
            let by_all = self.peers.iter().fold(finished, |least, peer| least.min(peer.finished).min(peer.agreed));
            self.settled = self.settled.max(by_all);
        }
        self.settled
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_links(count: usize) -> Settling {
        let mut settling = Settling::default();
        (0..count).for_each(|_| settling.add_link());
        settling
    }

    fn send_report(from: &mut Settling, link: usize, finished: u64, to: (&mut Settling, usize)) {
        from.count_copy(REPORT_AFTER);
        to.0.hear(to.1, from.report(link, finished).unwrap());
        assert!(from.report(link, finished).is_none());
    }

    #[test]
    fn calls_are_settled_as_far_as_every_rank_has_finished_them_and_agrees() {
        let [mut root, mut first, mut second] = [2, 1, 1].map(with_links);
        first.agree(0, 49);
        send_report(&mut first, 0, 40, (&mut root, 0));
        assert_eq!(root.settled(90, 3), 0, "one rank has not reported");
        send_report(&mut second, 0, 70, (&mut root, 1));
        assert_eq!(root.settled(90, 3), 0, "it has not compared its calls");
        second.agree(0, 69);
        send_report(&mut second, 0, 70, (&mut root, 1));
        assert_eq!(root.settled(90, 3), 40);
        send_report(&mut root, 1, 90, (&mut second, 0));
        assert_eq!(second.settled(70, 3), 40, "it has only the root's word for the first");
    }

    #[test]
    fn calls_that_wait_for_all_ranks_make_reports_needless() {
        let mut settling = with_links(1);
        for sequence in 0..3 * REPORT_AFTER {
            settling.count_copy(1);
            assert!(settling.report(0, sequence).is_none());
            settling.settle(sequence);
        }
    }
}
