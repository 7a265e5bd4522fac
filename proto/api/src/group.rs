//! A group's identity, which each member works out alone so that forming one sends no message.

use std::{collections::HashMap, hash::Hasher};

use siphasher::sip::SipHasher13;

use crate::{Error, Rank, Result};

/// Names a group on every node. The world's id is also its job's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct GroupId(pub u64);

impl GroupId {
    /// Which of a job's `lanes` progress threads runs the group, on every node.
    pub fn lane(self, lanes: usize) -> usize {
        (self.0 % lanes as u64) as usize
    }
}

/// One rank's place in a group.
#[derive(Debug)]
pub struct Membership {
    /// The group.
    pub id: GroupId,
    /// The rank's number in it.
    pub rank: Rank,
    /// The members in order, numbered in the job.
    pub members: Vec<Rank>,
    /// How many groups have been formed from each list of ranks and key, by their hash.
    formed: HashMap<u64, u64>,
}

impl Membership {
    /// The key under which the survivors of a group form their new one.
    pub const SHRINK_KEY: u64 = u64::from_be_bytes(*b"survivor");

    /// The members that a daemon's answer to a `shrink` names, which has a byte for each.
    pub fn survivors(flags: &[u8]) -> Vec<u32> {
        (0..).zip(flags).filter(|&(_, &flag)| flag != 0).map(|(rank, _)| rank).collect()
    }

    /// The place of `rank` among all of a job's `size` ranks.
    pub fn world(id: GroupId, rank: Rank, size: u32) -> Self {
        Membership { id, rank, members: (0..size).map(Rank).collect(), formed: HashMap::new() }
    }

    /// The rank's place in a new group of `ranks`, which are numbered in this one. The nth group that each
    /// member forms from one list and one `key` is the same group, so no id is ever used twice.
    pub fn form(&mut self, ranks: &[u32], key: Option<u64>) -> Result<Membership> {
        let size = self.members.len();
        let mut seen = vec![false; size];
        for &rank in ranks {
            match seen.get_mut(rank as usize) {
                None => return Err(Error::invalid("ranks", format!("rank {rank} is not in a group of {size}"))),
                Some(true) => return Err(Error::invalid("ranks", format!("rank {rank} is listed twice"))),
                Some(seen) => *seen = true,
            }
        }
        let Some(place) = ranks.iter().position(|&rank| rank == self.rank.0) else {
            return Err(Error::invalid("ranks", format!("the caller, rank {}, is not listed", self.rank)));
        };

        let mut hasher = SipHasher13::new_with_keys(self.id.0, key.is_some().into());
        ranks.iter().for_each(|rank| hasher.write(&rank.to_le_bytes()));
        hasher.write(&key.unwrap_or_default().to_le_bytes());
        let nth = *self.formed.entry(hasher.finish()).and_modify(|nth| *nth += 1).or_default();
        hasher.write(&nth.to_le_bytes());
        Ok(Membership {
            id: GroupId(hasher.finish()),
            rank: Rank(place as u32),
            members: ranks.iter().map(|&rank| self.members[rank as usize]).collect(),
            formed: HashMap::new(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_agree_whatever_other_groups_they_formed() {
        let [mut a, mut b] = [0, 2].map(|rank| Membership::world(GroupId(7), Rank(rank), 3));
        a.form(&[0, 1], None).unwrap();
        let first = a.form(&[2, 0], None).unwrap();
        assert_eq!((first.id, first.rank), (b.form(&[2, 0], None).unwrap().id, Rank(1)));
        assert_ne!(first.id, a.form(&[2, 0], None).unwrap().id);
    }

    #[test]
    fn a_list_with_a_stranger_or_a_double_or_without_the_caller_is_refused() {
        let mut world = Membership::world(GroupId(7), Rank(0), 3);
        for ranks in [&[0, 3][..], &[0, 1, 1], &[1, 2], &[]] {
            assert_eq!(world.form(ranks, None).unwrap_err().argument(), Some("ranks"));
        }
    }
}
