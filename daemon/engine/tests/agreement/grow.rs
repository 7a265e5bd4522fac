//! The members take the real steps of a grow, and everyone then shrinks the group that it has. The rendezvous is a model.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use muster_api::{
    Decision, Error, ErrorKind, GroupId, Result, Vote,
    grow::{self, Member},
    v1::Generation,
};
use rand::prelude::*;

use crate::{
    cluster::{Cluster, Event, FIRST},
    for_seeds,
    process::{Process, run},
    shrink::the_group,
};

const LIMIT: Duration = Duration::from_secs(20);
const JOIN_LIMIT: Duration = Duration::from_secs(6);

#[derive(Default)]
struct Rendezvous {
    /// The newcomers that wait, dead or alive, each with the member that counts it.
    waiting: Vec<(usize, usize)>,
    /// For each that was invited: the size, and the generation with its rank.
    invited: HashMap<usize, (u32, Generation)>,
    /// The process of each rank that has enlisted.
    forming: HashMap<u64, BTreeMap<u32, usize>>,
}

/// A place in a generation, which is left when this is dropped.
struct Place<'a>(Process<'a>, Option<GroupId>);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.1.filter(|_| !std::thread::panicking()) {
            self.0.cluster.borrow_mut().leave(self.0.number, id, true);
        }
    }
}

async fn join<'a>(
    process: Process<'a>,
    rendezvous: &RefCell<Rendezvous>,
    (rank, size): (u32, u32),
    id: u64,
) -> Result<Place<'a>> {
    process.dawdle().await;
    let end = process.cluster.borrow().now + JOIN_LIMIT;
    assert!(rendezvous.borrow_mut().forming.entry(id).or_default().insert(rank, process.number).is_none());
    let start = |cluster: &mut Cluster| {
        let forming = &mut rendezvous.borrow_mut().forming;
        let ranks = forming.get_mut(&id).unwrap();
        if ranks.len() == size as usize && !cluster.jobs.contains_key(&id) {
            cluster.start_job(GroupId(id), ranks.values().copied().collect());
        }
        let has_started = cluster.jobs.contains_key(&id);
        (has_started || cluster.now > end && ranks.remove(&rank).is_some()).then_some(has_started)
    };
    if !process.until(start).await {
        return Err(Error::new(ErrorKind::Timeout, "a rank did not join"));
    }
    let place = Place(process, Some(GroupId(id)));
    let missing = process.vote(GroupId(id), Vote::Flag(true)).await?.ranks(|vote| vote.is_none());
    if missing.is_empty() { Ok(place) } else { Err(Error::of_ranks(ErrorKind::RankFailed, missing, "did not come")) }
}

struct Grower<'a>(Process<'a>, &'a RefCell<Rendezvous>);

impl<'a> Member for Grower<'a> {
    type World = Place<'a>;

    async fn find_newcomers(&mut self) -> Result<u32> {
        Ok(self.1.borrow().waiting.iter().filter(|&&(_, member)| member == self.0.number).count() as u32)
    }

    async fn vote(&mut self, vote: Vote) -> Result<Decision> {
        self.0.vote(FIRST, vote).await
    }

    async fn join(&mut self, size: u32, generation: Generation) -> Result<Place<'a>> {
        for first_invited in (generation.first_invited..).take(generation.invited as usize) {
            let Rendezvous { waiting, invited, .. } = &mut *self.1.borrow_mut();
            let (newcomer, _) = waiting.remove(waiting.iter().position(|it| it.1 == self.0.number).unwrap());
            invited.insert(newcomer, (size, Generation { first_invited, ..generation.clone() }));
        }
        join(self.0, self.1, (self.0.number as u32, size), generation.id).await
    }

    async fn admit(&mut self, world: &Place<'a>) {
        let _shows_later = self.0.vote(world.1.unwrap(), Vote::Flag(true)).await;
    }

    async fn pause(&mut self, time: Duration) -> Result<()> {
        // Far longer than it was told, so that a wait to the deadline takes few rounds.
        self.0.sleep(if time < Duration::from_millis(20) { time } else { LIMIT / 4 }).await;
        Ok(())
    }

    fn expired(&self) -> Option<Duration> {
        Some(LIMIT).filter(|&limit| self.0.cluster.borrow().now > limit)
    }
}

async fn newcomer<'a>(process: Process<'a>, rendezvous: &RefCell<Rendezvous>, members: usize) -> Result<Place<'a>> {
    loop {
        let member = process.cluster.borrow_mut().random.random_range(0..members);
        rendezvous.borrow_mut().waiting.push((process.number, member));
        let invitation = |cluster: &mut Cluster| {
            let late = || (cluster.now > 2 * LIMIT).then(|| Err(Error::new(ErrorKind::Timeout, "no grow came")));
            rendezvous.borrow_mut().invited.remove(&process.number).map(Ok).or_else(late)
        };
        let (size, Generation { id, members, first_invited, .. }) = process.until(invitation).await?;
        if let Ok(place) = join(process, rendezvous, (first_invited, size), id).await
            && process.vote(GroupId(id), Vote::Flag(true)).await.is_ok_and(|it| grow::is_admitted(&it, members))
        {
            return Ok(place);
        }
    }
}

/// Panics unless all end in one group. Returns how the grow ended for each member that lived: with a size, or an error.
fn grow(mut cluster: Cluster, newcomers: usize, strike: impl FnOnce(&mut Cluster, usize)) -> Vec<Result<usize>> {
    let (members, rendezvous) = (cluster.hosts.len(), RefCell::default());
    (0..newcomers).for_each(|_| cluster.add_process());
    cluster.span = 30_000;
    strike(&mut cluster, members);
    let cluster = RefCell::new(cluster);
    let results = run(&cluster, async |process| {
        process.dawdle().await;
        let grown = match process.number < members {
            true => {
                grow::grow(&mut Grower(process, &rendezvous), FIRST, process.number as u32, 1).await.map(Option::unwrap)
            }
            false => newcomer(process, &rendezvous, members).await,
        };
        let grown = grown.map(|mut place| place.1.take().unwrap());
        let held = grown.clone().ok().or((process.number < members).then_some(FIRST));
        (grown, if let Some(job) = held { Some(process.shrink(job).await) } else { None })
    });
    the_group(results.iter().map(|result| result.as_ref()?.1.as_ref()));
    let generations: BTreeSet<u64> = results.iter().flatten().filter_map(|it| Some(it.0.as_ref().ok()?.0)).collect();
    assert!(generations.len() <= 1, "{results:?}");
    let size_of = |id: GroupId| {
        let processes = &cluster.borrow().jobs[&id.0].processes;
        assert!(processes.iter().copied().take(members).eq(0..members), "{processes:?}");
        processes.len()
    };
    results.into_iter().take(members).flatten().map(|(grown, _)| grown.map(size_of)).collect()
}

#[test]
fn newcomers_that_die_do_not_keep_out_one_that_lives() {
    for_seeds(0..200, |random| {
        let ends = grow(Cluster::new(random, 1..=5), 3, |cluster, members| {
            cluster.strike(2, 2, |newcomer, _| Event::Kill(members + newcomer));
        });
        assert!(ends.iter().all(|end| end.is_ok() && *end == ends[0]), "{ends:?}");
    });
}

#[test]
fn when_a_rank_or_a_host_dies_either_all_survivors_have_grown_or_none_has() {
    let mut seen = BTreeSet::new();
    for_seeds(0..300, |random| {
        let ends = grow(Cluster::new(random, 3..=5), 2, |cluster, _| {
            cluster.strike(1, cluster.hosts.len(), |process, _| Event::Kill(process));
            cluster.strike(1, cluster.host_count(), |host, _| Event::KillHost(host));
        });
        let kind = |end: &Result<usize>| end.clone().map_err(|error| error.kind().to_string());
        assert!(ends.iter().all(|end| kind(end) == kind(&ends[0])), "{ends:?}");
        seen.insert(kind(&ends[0]).err());
    });
    assert!(crate::chosen_seed().is_some() || seen.contains(&None) && seen.contains(&Some("rank_failed".into())));
}

#[test]
fn whatever_dies_and_whichever_links_are_lost_there_is_never_a_second_job() {
    for_seeds(0..500, |random| drop(grow(Cluster::new(random, 2..=5), 3, |cluster, _| cluster.strike_anything())));
}
