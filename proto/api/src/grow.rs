//! The steps of a `grow`, for native clients and for the daemon that takes them for a gRPC rank. This does no I/O.
//!
//! A job's map of ranks never changes. So the members of a group join a new job, its next **generation**, together
//! with the newcomers, and then agree on the old group whether they all have. Until then nothing has changed.

use std::{collections::BTreeSet, hash::Hasher, time::Duration};

use siphasher::sip::SipHasher13;

use crate::{Decision, Error, ErrorKind, GroupId, MAX_RANKS, Membership, Rank, Result, Vote, v1::Generation};

/// How long members pause before they look for newcomers again: little at first, and never much.
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// A member of the group that grows.
#[allow(async_fn_in_trait)] // No caller is generic over a future that it sends.
pub trait Member {
    /// Its place in the next generation, which it leaves when this is dropped.
    type World;

    /// Counts the newcomers that this member can invite, which no other member counts.
    async fn find_newcomers(&mut self) -> Result<u32>;

    /// Takes part in the group's next agreement.
    async fn vote(&mut self, vote: Vote) -> Result<Decision>;

    /// Invites its newcomers and joins the next generation. Succeeds once all of that generation's ranks are there.
    async fn join(&mut self, size: u32, generation: Generation) -> Result<Self::World>;

    /// Votes in the next generation, which lets the newcomers in. A failure shows in its first operation.
    async fn admit(&mut self, world: &Self::World);

    /// Lets some time pass.
    async fn pause(&mut self, time: Duration) -> Result<()>;

    /// The deadline of the call, if it has passed.
    fn expired(&self) -> Option<Duration>;
}

/// The daemons of a group, at each of which newcomers may wait.
pub struct Hosts {
    /// In the order of their first members.
    pub addresses: Vec<String>,
    /// Whether this member is the first at its daemon, and so counts those who wait there.
    pub counts: bool,
}

impl Hosts {
    /// `address_of` gives the daemon of each of the job's ranks.
    pub fn new<'a>(place: &Membership, address_of: impl Fn(Rank) -> &'a str) -> Hosts {
        let (mut hosts, mut seen) = (Hosts { addresses: Vec::new(), counts: false }, BTreeSet::new());
        for (member, &rank) in (0..).zip(&place.members).filter(|&(_, &rank)| seen.insert(address_of(rank))) {
            hosts.addresses.push(address_of(rank).to_owned());
            hosts.counts |= member == place.rank.0;
        }
        hosts
    }

    /// The one at which the next generation meets.
    pub fn first(&self) -> String {
        self.addresses.first().cloned().unwrap_or_default()
    }
}

/// Returns the next generation's world, or nothing if `at_least` is 0 and nobody has come.
pub async fn grow<M: Member>(member: &mut M, group: GroupId, rank: u32, at_least: u32) -> Result<Option<M::World>> {
    if at_least >= MAX_RANKS {
        return Err(Error::invalid("at_least", format!("a job has at most {MAX_RANKS} ranks")));
    }
    let mut pause = SHORTEST_PAUSE;
    loop {
        // A member that cannot look still votes, since the others wait for it.
        let (found, is_late) = (member.find_newcomers().await.unwrap_or(0), member.expired().is_some());
        let decision = member.vote(Vote::Search { found, at_least, is_late }).await?;
        let Search { generation, size, wanted, is_late } = Search::of(&decision, group, rank)?;
        let found = size - generation.members;
        if found >= wanted.max(1)
            && let Some(world) = attempt(member, size, generation).await?
        {
            return Ok(Some(world));
        }
        if wanted == 0 {
            return Ok(None);
        }
        if is_late {
            let limit = member.expired().map_or("another member's deadline".to_owned(), |limit| format!("{limit:?}"));
            let message = match found < wanted {
                true => format!("{found} of {wanted} newcomers came within {limit}"),
                false => format!("the newcomers did not manage to join within {limit}"),
            };
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        member.pause(pause).await?;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

/// Whether a newcomer is a member, by the second `decision` of a generation whose first `members` ranks are not new.
pub fn is_admitted(decision: &Decision, members: u32) -> bool {
    decision.votes.iter().take(members as usize).any(Option::is_some)
}

/// Whether a rank that has failed to join a generation may do better in the next.
pub fn may_retry(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Unreachable | ErrorKind::RankFailed)
}

/// What all members make of a round of looking for newcomers.
struct Search {
    generation: Generation,
    size: u32,
    wanted: u32,
    is_late: bool,
}

impl Search {
    fn of(decision: &Decision, group: GroupId, rank: u32) -> Result<Search> {
        check_all(decision, |vote| matches!(vote, Vote::Search { .. }))?;
        let mut hasher = SipHasher13::new_with_keys(group.0, decision.number);
        hasher.write(b"generation");
        let members = decision.votes.len() as u32;
        let generation = Generation { id: hasher.finish().max(1), members, ..Generation::default() };
        let mut search = Search { generation, size: members, wanted: 0, is_late: false };
        for (member, vote) in (0..).zip(&decision.votes) {
            let &Some(Vote::Search { found, at_least, is_late }) = vote else { continue };
            let found = found.min(MAX_RANKS - search.size);
            if member == rank {
                (search.generation.first_invited, search.generation.invited) = (search.size, found);
            }
            search.size += found;
            search.wanted = search.wanted.max(at_least);
            search.is_late |= is_late;
        }
        Ok(search)
    }
}

/// Fails unless every member has cast a vote that is `expected`.
fn check_all(decision: &Decision, expected: impl Fn(Vote) -> bool) -> Result<()> {
    let check = |kind, what: &str, is_so: &dyn Fn(Option<Vote>) -> bool| {
        let ranks = decision.ranks(is_so);
        if ranks.is_empty() { Ok(()) } else { Err(Error::of_ranks(kind, ranks, what)) }
    };
    check(ErrorKind::RankFailed, "died, left or cannot be reached: shrink the group first", &|vote| vote.is_none())?;
    check(ErrorKind::Timeout, "had stopped waiting", &|vote| vote == Some(Vote::Abstain))?;
    check(ErrorKind::Aborted, "called shrink instead", &|vote| vote == Some(Vote::Shrink))?;
    check(ErrorKind::Mismatch, "made another call", &|vote| !vote.is_some_and(&expected))
}

/// Returns nothing if the members have agreed that it did not work this time.
async fn attempt<M: Member>(member: &mut M, size: u32, generation: Generation) -> Result<Option<M::World>> {
    let members = generation.members;
    let joined = member.join(size, generation).await;
    let vote = match &joined {
        Ok(_) => Vote::Commit,
        // The fault of a newcomer must not end the job's grow.
        Err(error) if may_retry(error) || error.ranks().iter().any(|&rank| rank >= members) => Vote::Retry,
        Err(_) => Vote::GiveUp,
    };
    let decision = member.vote(vote).await?;
    check_all(&decision, |vote| matches!(vote, Vote::Commit | Vote::Retry | Vote::GiveUp))?;
    let refused = decision.ranks(|vote| vote == Some(Vote::GiveUp));
    match joined {
        Err(error) if vote == Vote::GiveUp => Err(error),
        _ if !refused.is_empty() => {
            Err(Error::of_ranks(ErrorKind::Refused, refused, "could not join the larger group"))
        }
        Ok(world) if decision.votes.iter().all(|&vote| vote == Some(Vote::Commit)) => {
            member.admit(&world).await;
            Ok(Some(world))
        }
        _ => Ok(None),
    }
}
