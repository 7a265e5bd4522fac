//! What users share and could use up, and the refusals that keep them from it.

use std::{
    collections::HashMap,
    fs,
    os::fd::{AsFd, AsRawFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use muster_api::{Error, ErrorKind, Result};
use muster_shm::{Arena, Memfds};
use parking_lot::Mutex;
use rustix::{
    event::{EventfdFlags, eventfd},
    process::{Resource, geteuid, getrlimit},
};

/// A process has 128 TiB of address space, and one that cannot map any more aborts at its next allocation.
const ADDRESS_SPACE: u64 = 96 << 40;
/// What is kept for the daemon's own heaps, stacks and sockets: address space, mappings and descriptors.
const OWN_BYTES: u64 = 512 << 20;
const OWN_MAPPINGS: u64 = 4096;
const OWN_DESCRIPTORS: u64 = 32;

/// The error for passing a limit that `setting` sets to `most`.
pub(crate) fn refusal(what: &str, setting: &str, most: u64) -> Error {
    Error::new(ErrorKind::Limit, format!("too many {what}: the daemon's {setting} is {most}"))
}

/// How much of `most` one user may hold while the others hold `others`: three quarters of what they leave, and not all.
pub(crate) fn share(most: u64, others: u64) -> u64 {
    let available = most.saturating_sub(others);
    (available - available / 4).min(most.max(2) - 1)
}

#[derive(Default)]
struct Usage {
    total: u64,
    by_user: HashMap<u32, u64>,
}

/// An amount that is taken in parts.
#[derive(Clone)]
pub(crate) struct Quota {
    usage: Arc<Mutex<Usage>>,
    what: &'static str,
    setting: &'static str,
}

/// A part of a [`Quota`], given back when dropped.
pub(crate) struct Permit {
    usage: Arc<Mutex<Usage>>,
    user: Option<u32>,
    amount: u64,
}

impl Quota {
    /// Counts `what`, of which `setting` says how much there is.
    pub(crate) fn new(what: &'static str, setting: &'static str) -> Self {
        Quota { usage: Arc::default(), what, setting }
    }

    pub(crate) fn used(&self) -> u64 {
        self.usage.lock().total
    }

    /// Takes `amount` out of `most`. A `user` gets no more than their [`share`].
    pub(crate) fn take(&self, user: Option<u32>, amount: u64, most: u64) -> Result<Permit> {
        let mut usage = self.usage.lock();
        if usage.total.saturating_add(amount) > most {
            return Err(refusal(self.what, self.setting, most));
        }
        if let Some(uid) = user {
            let held = usage.by_user.get(&uid).copied().unwrap_or(0);
            let share = share(most, usage.total - held);
            if held + amount > share {
                let refusal = refusal(self.what, self.setting, most);
                return Err(Error::new(ErrorKind::Limit, format!("{refusal}, of which user {uid} may have {share}")));
            }
            usage.by_user.insert(uid, held + amount);
        }
        usage.total += amount;
        Ok(Permit { usage: self.usage.clone(), user, amount })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut usage = self.usage.lock();
        usage.total -= self.amount;
        if let Some(uid) = self.user
            && let Some(held) = usage.by_user.remove(&uid).filter(|&held| held > self.amount)
        {
            usage.by_user.insert(uid, held - self.amount);
        }
    }
}

/// The quotas of a whole daemon.
pub(crate) struct Limits {
    pub(crate) ranks: Quota,
    pub(crate) boards: Quota,
    address_space: Quota,
    mappings: Quota,
    inline: Quota,
    descriptors: Quota,
    max_ranks: AtomicU64,
    max_boards: AtomicU64,
    max_mappings: u64,
}

impl Limits {
    pub(crate) fn new(max_ranks: u64, max_boards: u64) -> Arc<Self> {
        Arc::new(Limits {
            ranks: Quota::new("ranks on this node", "max-ranks"),
            boards: Quota::new("one-node groups on this node", "max-boards"),
            address_space: Quota::new("bytes of shared memory", "room for them, within any `ulimit -v`,"),
            mappings: Quota::new("pieces of shared memory", "room for them, within vm.max_map_count,"),
            inline: Quota::new("bytes in gRPC calls", "room for them, the machine's memory,"),
            descriptors: Quota::new("open files", "room for them, within its `ulimit -n`,"),
            max_ranks: max_ranks.into(),
            max_boards: max_boards.into(),
            max_mappings: beyond(OWN_MAPPINGS, sysctl("vm.max_map_count").unwrap_or(65_530)),
        })
    }

    /// What is held beyond a lowered limit stays.
    pub(crate) fn set(&self, max_ranks: u64, max_boards: u64) {
        self.max_ranks.store(max_ranks, Relaxed);
        self.max_boards.store(max_boards, Relaxed);
    }

    pub(crate) fn of(self: &Arc<Self>, uid: u32) -> Allowance {
        Allowance { limits: self.clone(), user: Some(uid).filter(|&uid| uid != geteuid().as_raw()) }
    }
}

/// What is left of `limit` once the daemon has its `own`, or half if that is more.
fn beyond(own: u64, limit: u64) -> u64 {
    limit - own.min(limit / 2)
}

/// One user's part of the [`Limits`].
#[derive(Clone)]
pub(crate) struct Allowance {
    limits: Arc<Limits>,
    /// Absent for the daemon's own user, who may have everything, as is right for a private daemon.
    user: Option<u32>,
}

impl Allowance {
    pub(crate) fn rank(&self) -> Result<Permit> {
        self.limits.ranks.take(self.user, 1, self.limits.max_ranks.load(Relaxed))
    }

    pub(crate) fn board(&self) -> Result<Permit> {
        self.limits.boards.take(self.user, 1, self.limits.max_boards.load(Relaxed))
    }

    /// Memory that only the daemon can touch, so that it counts against the daemon's limit.
    pub(crate) fn inline_bytes(&self, bytes: u64) -> Result<Permit> {
        self.limits.inline.take(self.user, bytes, Arena::default_size())
    }

    /// This only divides descriptors among users. A [`Claim`] finds out whether there are any.
    pub(crate) fn descriptors(&self, count: u64) -> Result<Permit> {
        let most = if self.user.is_some() { beyond(OWN_DESCRIPTORS, Claim::Newcomer.ceiling()) } else { u64::MAX };
        self.limits.descriptors.take(self.user, count, most)
    }

    /// All that it takes to map `bytes` in so many `files`, and to keep their descriptor.
    pub(crate) fn shared_memory(&self, bytes: u64, files: usize) -> Result<Vec<Permit>> {
        let space = getrlimit(Resource::As).current.map_or(u64::MAX, |limit| beyond(OWN_BYTES, limit));
        Ok(vec![
            self.limits.address_space.take(self.user, bytes, space.min(ADDRESS_SPACE))?,
            self.limits.mappings.take(self.user, files as u64, self.limits.max_mappings)?,
            self.descriptors(1)?,
        ])
    }

    /// As [`Allowance::shared_memory`], for what `fd` stands for.
    pub(crate) fn shared_memory_of(&self, fd: &impl AsFd) -> Result<Vec<Permit>> {
        Memfds::open(fd).and_then(|files| self.shared_memory(files.size(), files.count()))
    }
}

/// Who wants a descriptor. The kernel hands out the lowest free number, so keeping a claim out of
/// the highest numbers reserves those, with nothing to count. Links may take any.
#[derive(Clone, Copy)]
pub(crate) enum Claim {
    /// A rank or a job that is not running yet, which leaves the whole reserve alone.
    Newcomer,
    /// A running job, which leaves half of it to links.
    Running,
}

pub(crate) fn sysctl(name: &str) -> Option<u64> {
    fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?.trim().parse().ok()
}

pub(crate) fn file_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// The error for a [`Claim`] that cannot be met.
pub(crate) fn out_of_descriptors() -> Error {
    let limit = file_limit();
    let message = format!("the daemon is near its limit of {limit} open files: raise its `ulimit -n` or LimitNOFILE");
    Error::new(ErrorKind::Limit, message)
}

impl Claim {
    /// The lowest descriptor that is reserved for others.
    pub(crate) fn ceiling(self) -> u64 {
        let limit = file_limit();
        let reserve = (limit / 8).max(64).min(limit / 2);
        let kept = match self {
            Claim::Newcomer => reserve,
            Claim::Running => reserve / 2,
        };
        limit - kept
    }

    /// Whether `fd`, which was just opened, lies outside what is reserved for others.
    pub(crate) fn allows(self, fd: impl AsFd) -> bool {
        (fd.as_fd().as_raw_fd() as u64) < self.ceiling()
    }

    /// Refuses unless the next descriptor would be allowed.
    pub(crate) fn check(self) -> Result<()> {
        if eventfd(0, EventfdFlags::CLOEXEC).is_ok_and(|next| self.allows(next)) {
            Ok(())
        } else {
            Err(out_of_descriptors())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_user_leaves_some_for_the_next_and_gets_back_what_they_drop() {
        let quota = Quota::new("things", "max-things");
        let hoard = |user| std::iter::from_fn(|| quota.take(user, 1, 64).ok()).collect::<Vec<_>>();
        let held = [Some(1), Some(2), Some(3), None].map(hoard);
        assert_eq!(held.each_ref().map(Vec::len), [48, 12, 3, 1]);
        drop(held);
        let refusal = quota.take(Some(2), 49, 64).err().unwrap().to_string();
        assert_eq!(refusal, "too many things: the daemon's max-things is 64, of which user 2 may have 48");
        assert_eq!((quota.used(), quota.usage.lock().by_user.len()), (0, 0));
        assert_eq!([1, 2, 3].map(|most| share(most, 0)), [1, 1, 2]);
    }
}
