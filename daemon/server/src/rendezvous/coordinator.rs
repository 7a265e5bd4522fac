//! The rendezvous daemon's half: gathers a job's ranks, then tells every node where they all are.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use muster_api::{
    Error, ErrorKind, MAX_RANKS,
    link::{Decline, Enlist, JobKey, Missing, Moved, Offer, Refuse, Start, Withdraw, rendezvous::Step},
};

use super::{
    messenger::{Messenger, Peer},
    rejected::RejectedJobs,
    terms::{RoundTrips, settle, widen},
};
use crate::{job::limits::share, net::transport::PeerId};

/// The most jobs that may be forming here at a time.
const MOST_FORMING: u64 = 4096;

struct Enlisted {
    node: Peer,
    ticket: u64,
    offer: Offer,
    /// The text of the profile that it has brought, or nothing.
    profile: String,
    /// A rank that died while it waited keeps its place, so that the others start and then hear of
    /// it, unless a new process takes the place first.
    alive: bool,
}

struct Forming {
    size: u32,
    ranks: BTreeMap<u32, Enlisted>,
    /// The texts of the daemons' profiles.
    profiles: HashMap<Peer, String>,
}

impl Forming {
    fn missing(&self) -> impl Iterator<Item = u32> {
        (0..self.size).filter(|rank| self.ranks.get(rank).is_none_or(|enlisted| !enlisted.alive))
    }
}

struct Starting {
    key: JobKey,
    nodes: Vec<Peer>,
    unready: HashSet<Peer>,
}

pub(super) struct Coordinator {
    messenger: Arc<Messenger>,
    jobs: HashMap<JobKey, Forming>,
    starting: HashMap<u64, Starting>,
    rejected: RejectedJobs,
}

impl Coordinator {
    pub(super) fn new(messenger: Arc<Messenger>) -> Self {
        Coordinator { messenger, jobs: HashMap::new(), starting: HashMap::new(), rejected: RejectedJobs::default() }
    }

    fn refuse(&self, node: Peer, key: &JobKey, ticket: u64, error: Error) {
        self.messenger.tell(node, key, Step::Refuse(Refuse { ticket, error: Some(error.into()) }));
    }

    fn send_away(&self, node: Peer, key: &JobKey, ticket: u64, decline: Option<Decline>) {
        self.messenger.tell(
            node,
            key,
            Step::Moved(Moved { ticket, is_replaced: self.messenger.is_replaced(), decline }),
        );
    }

    /// The ranks of the jobs that are still forming enlist with the successor.
    pub(super) fn send_all_away(&mut self) {
        for (key, Forming { ranks, .. }) in std::mem::take(&mut self.jobs) {
            ranks.values().for_each(|enlisted| self.send_away(enlisted.node, &key, enlisted.ticket, None));
        }
    }

    /// Gives ranks back to a daemon that has been replaced. Once their job has started, they stay with it.
    pub(super) fn recall(&mut self, key: &JobKey, tickets: &[u64]) {
        let (Some(forming), tickets) = (self.jobs.get_mut(key), HashSet::<&u64>::from_iter(tickets)) else { return };
        let ranks = std::mem::take(&mut forming.ranks).into_iter();
        let (recalled, staying): (BTreeMap<_, _>, _) =
            ranks.partition(|(_, enlisted)| tickets.contains(&enlisted.ticket));
        forming.ranks = staying;
        if !forming.ranks.values().any(|enlisted| enlisted.alive) {
            self.jobs.remove(key);
        }
        recalled.values().for_each(|enlisted| self.send_away(enlisted.node, key, enlisted.ticket, None));
    }

    pub(super) async fn enlist(&mut self, node: Peer, key: JobKey, enlist: Enlist) {
        let Enlist { ticket, rank, size, offer, node_profile, job_profile: profile } = enlist;
        if self.messenger.is_replaced() {
            return self.send_away(node, &key, ticket, None);
        }
        let draining = self.messenger.draining.get().cloned();
        if let Some(error) = draining.or_else(|| self.rejected.error_for(Instant::now(), &key, rank, size)) {
            return self.refuse(node, &key, ticket, error);
        }
        let refusal = match self.jobs.get(&key) {
            _ if rank >= size || size > MAX_RANKS => {
                Some(Error::invalid("rank", format!("{rank} is not in a job of {size}")))
            }
            None => {
                let own = self.jobs.keys().filter(|other| other.uid == key.uid).count();
                let message = || format!("{own} jobs of this user are joining at the rendezvous, which is their share");
                (own as u64 >= share(MOST_FORMING, (self.jobs.len() - own) as u64))
                    .then(|| Error::new(ErrorKind::Limit, message()))
            }
            Some(forming) if forming.size != size => Some(Error::invalid(
                "size",
                format!("rank {rank} says {size}, but the ranks before it said {}", forming.size),
            )),
            Some(forming) if forming.ranks.get(&rank).is_some_and(|other| other.alive) => {
                Some(Error::invalid("rank", format!("duplicate: another process has joined as rank {rank}")))
            }
            _ => None,
        };
        if let Some(error) = refusal {
            return self.refuse(node, &key, ticket, error);
        }
        let forming =
            self.jobs.entry(key.clone()).or_insert(Forming { size, ranks: BTreeMap::new(), profiles: HashMap::new() });
        forming.ranks.insert(rank, Enlisted { node, ticket, offer: offer.unwrap_or_default(), profile, alive: true });
        if !node_profile.is_empty() {
            forming.profiles.insert(node, node_profile);
        }
        if forming.ranks.len() == size as usize
            && let Some(forming) = self.jobs.remove(&key)
        {
            self.start(key, &forming).await;
        }
    }

    /// Those of this daemon's links to `nodes`, which say nothing of a job that it has no part in.
    async fn round_trips(&self, nodes: &[Peer], offers: &[&Offer]) -> RoundTrips {
        let Some(here) = nodes.iter().position(Option::is_none).filter(|_| nodes.len() > 1) else {
            return RoundTrips::default();
        };
        let [near, far]: [Vec<PeerId>; 2] = [true, false].map(|is_near| {
            let nodes =
                nodes.iter().zip(offers).filter(|(_, offer)| (offer.location == offers[here].location) == is_near);
            nodes.filter_map(|(&node, _)| node).collect()
        });
        let measured = self.messenger.lanes.call(0, move |lane| RoundTrips {
            near: lane.links().sure_round_trips(&near),
            far: lane.links().sure_round_trips(&far),
        });
        measured.await.unwrap_or_default()
    }

    /// The least that the longest round trip between `nodes` can be, and their further addresses if any has some.
    async fn paths(&self, nodes: &[Peer]) -> (Duration, Vec<String>) {
        let ids: Vec<_> = nodes.iter().filter_map(|node| node.or(self.messenger.address)).collect();
        if ids.len() < 2 {
            return Default::default();
        }
        let survey = self.messenger.lanes.call(0, move |lane| {
            let links = lane.links();
            let times: Vec<_> = ids.iter().map(|&id| links.distance(id)).collect();
            let spread = times.iter().max().zip(times.iter().min()).map_or(Duration::ZERO, |(far, near)| *far - *near);
            let further: Vec<_> = ids.iter().filter_map(|id| Some(links.addresses()?.further(id.address))).collect();
            (spread, if further.iter().all(String::is_empty) { Vec::new() } else { further })
        });
        survey.await.unwrap_or_default()
    }

    async fn start(&mut self, key: JobKey, forming: &Forming) {
        // Zero stands for the world in requests.
        let job = rand::random::<u64>().max(1);
        let (mut nodes, mut numbers, mut tickets) = (Vec::new(), HashMap::new(), Vec::<HashMap<u64, u32>>::new());
        let (mut node_of, mut offers) = (Vec::new(), Vec::new());
        for (&rank, enlisted) in &forming.ranks {
            let number = *numbers.entry(enlisted.node).or_insert_with(|| {
                nodes.push(enlisted.node);
                tickets.push(HashMap::new());
                offers.push(&enlisted.offer);
                nodes.len() - 1
            });
            node_of.push(number as u32);
            tickets[number].insert(enlisted.ticket, rank);
        }
        let brought = forming.ranks.get(&0).map(|first| &first.profile).filter(|text| !text.is_empty());
        let profile = brought.or_else(|| nodes.iter().find_map(|node| forming.profiles.get(node)));
        let terms = settle(&offers, self.round_trips(&nodes, &offers).await, profile.cloned().unwrap_or_default());
        let (longest, further) = self.paths(&nodes).await;
        let terms = widen(terms, longest);
        let named = |node: &Peer| node.or(self.messenger.address).map(|id| (id.to_string(), id.instance.0));
        let (addresses, instances): (Vec<_>, Vec<_>) = nodes.iter().map(|node| named(node).unwrap_or_default()).unzip();
        for (here, (&node, tickets)) in (0..).zip(nodes.iter().zip(tickets)) {
            let start = Start {
                job,
                addresses: addresses.clone(),
                instances: instances.clone(),
                further: further.clone(),
                nodes: node_of.clone(),
                here,
                tickets,
                terms: Some(terms.clone().into()),
            };
            self.messenger.tell(node, &key, Step::Start(start));
        }
        self.starting.insert(job, Starting { key, unready: nodes.iter().copied().collect(), nodes });
    }

    pub(super) fn ready(&mut self, node: Peer, job: u64) {
        let all_ready = self
            .starting
            .get_mut(&job)
            .is_some_and(|starting| starting.unready.remove(&node) && starting.unready.is_empty());
        if all_ready && let Some(starting) = self.starting.remove(&job) {
            starting.nodes.iter().for_each(|&node| self.messenger.tell(node, &starting.key, Step::Go(job)));
        }
    }

    pub(super) fn withdraw(&mut self, key: &JobKey, Withdraw { ticket, timeout_ms }: Withdraw) {
        let Some(forming) = self.jobs.get_mut(key) else { return };
        let Some(enlisted) = forming.ranks.values_mut().find(|enlisted| enlisted.ticket == ticket) else { return };
        enlisted.alive = timeout_ms > 0;
        if (timeout_ms > 0 || forming.ranks.values().all(|enlisted| !enlisted.alive))
            && let Some(forming) = self.jobs.remove(key)
        {
            let missing = forming.missing();
            let limit = Duration::from_millis(timeout_ms);
            let error = Error::of_ranks(ErrorKind::Timeout, missing, format_args!("did not join within {limit:?}"));
            for enlisted in forming.ranks.values().filter(|enlisted| enlisted.alive) {
                self.refuse(enlisted.node, key, enlisted.ticket, error.clone());
            }
        }
    }

    pub(super) fn list_missing(&self, node: Peer, key: &JobKey) {
        let ranks = self.jobs.get(key).into_iter().flat_map(Forming::missing).collect();
        self.messenger.tell(node, key, Step::Missing(Missing { ranks }));
    }

    /// Refuses the ranks that wait for a declined one, and those that are about to come.
    pub(super) fn decline(&mut self, node: Peer, key: JobKey, decline: Decline) {
        if self.messenger.is_replaced() {
            return self.send_away(node, &key, 0, Some(Decline { ticket: None, ..decline }));
        }
        let Decline { ticket, rank, size, error } = decline;
        let forming = self.jobs.get(&key);
        let holder = forming.and_then(|forming| forming.ranks.get(&rank)).filter(|holder| holder.alive);
        // Else the job has started or failed meanwhile, or this process never had a place in it.
        if holder.map(|holder| holder.ticket) != ticket || forming.is_some_and(|forming| forming.size != size) {
            return;
        }
        let cause = Error::from(error.unwrap_or_default());
        let error = Error::of_ranks(cause.kind(), [rank], format_args!("was refused: {cause}"));
        let ranks = self.jobs.remove(&key).map(|forming| forming.ranks).unwrap_or_default();
        ranks.values().for_each(|enlisted| self.refuse(enlisted.node, &key, enlisted.ticket, error.clone()));
        self.rejected.add(Instant::now(), key, size, ranks.into_keys().chain([rank]), error);
    }

    /// Refuses the jobs that are still forming.
    pub(super) fn drain(&mut self, error: &Error) {
        for (key, Forming { ranks, .. }) in std::mem::take(&mut self.jobs) {
            ranks.values().for_each(|enlisted| self.refuse(enlisted.node, &key, enlisted.ticket, error.clone()));
        }
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &JobKey> {
        self.jobs.keys().chain(self.starting.values().map(|starting| &starting.key))
    }

    pub(super) fn lost(&mut self, address: PeerId) {
        self.jobs.retain(|_, forming| {
            forming.ranks.retain(|_, enlisted| enlisted.node != Some(address));
            forming.ranks.values().any(|enlisted| enlisted.alive)
        });
        // The other nodes go ahead, and find this one missing when they need it.
        for job in self.starting.keys().copied().collect::<Vec<_>>() {
            self.ready(Some(address), job);
        }
    }
}
