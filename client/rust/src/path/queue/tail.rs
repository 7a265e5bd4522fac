//! The end of a rank's ring, and when the quiet commands there are shown to the lane.

/// The lane is woken for quiet commands in batches of this weight. The last batch always stays quiet, so that a command
/// has had the time to be settled when the lane sees it.
const BATCH: u64 = 256;

/// Positions count a ring's entries, and wrap.
#[derive(Clone, Copy, Default)]
pub(super) struct Tail {
    /// The next entry's.
    end: u32,
    /// How many of the last entries are quiet.
    quiet: u32,
    /// The entries of the batch that is being filled, and their weight.
    batch: (u32, u64),
}

impl Tail {
    /// Adds an entry, which is quiet if it has a `weight`. Returns its position, and those that are now to be revealed.
    #[inline]
    pub(super) fn push(&mut self, weight: Option<u64>) -> (u32, impl Iterator<Item = u32> + use<>) {
        let position = self.end;
        let stay_quiet = match weight {
            None => 0,
            Some(_) if self.batch.1 >= BATCH => std::mem::take(&mut self.batch).0,
            Some(_) => self.quiet,
        };
        let due = self.reveal_all_but(stay_quiet);
        self.end = position.wrapping_add(1);
        self.quiet += u32::from(weight.is_some());
        self.batch = weight.map_or((0, 0), |weight| (self.batch.0 + 1, self.batch.1 + weight));
        (position, due)
    }

    /// The positions that are to be revealed for the lane to reach this one.
    pub(super) fn reveal_through(&mut self, position: u32) -> impl Iterator<Item = u32> + use<> {
        self.reveal_all_but(self.end.wrapping_sub(position).wrapping_sub(1))
    }

    /// The last comes first, so that the lane finds no quiet entry among them.
    #[inline]
    fn reveal_all_but(&mut self, last: u32) -> impl Iterator<Item = u32> + use<> {
        let (end, quiet) = (self.end, self.quiet);
        self.quiet = quiet.min(last);
        (self.quiet..quiet).map(move |back| end.wrapping_sub(back + 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(tail: &mut Tail, weight: Option<u64>) -> Vec<u32> {
        tail.push(weight).1.collect()
    }

    #[test]
    fn a_full_batch_reveals_the_one_before_and_an_ordinary_command_reveals_all() {
        let mut tail = Tail { end: u32::MAX, ..Tail::default() };
        let revealed = [(); 5].map(|()| push(&mut tail, Some(BATCH / 2)));
        assert_eq!(revealed, [vec![], vec![], vec![], vec![], vec![0, u32::MAX]]);
        assert_eq!(tail.reveal_through(1).collect::<Vec<_>>(), [1]);
        assert_eq!(tail.reveal_through(u32::MAX).count(), 0);
        assert_eq!([push(&mut tail, None), push(&mut tail, None)], [vec![3, 2], vec![]]);
    }
}
