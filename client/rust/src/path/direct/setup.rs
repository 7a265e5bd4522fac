//! When a group gets its stage and its links, and which of its calls they take.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use muster_api::{Node, Result, Signature};

use super::{
    call::Endpoint,
    connection::{Delivery, Fetch, has_room_for_another},
    plan::{Layout, Plan},
};
use crate::wait::WATCH;

/// A link costs about a millisecond to open. A group gets its stage after this many calls, where each...
const STEADY_USE: u64 = 16;
/// ...64 KiB of a call count as one more.
const BYTES_PER_CALL: u64 = 64 << 10;
/// A program that calls with more signatures than this has its plans made again.
const MOST_PLANS: usize = 256;
/// A leader whose links have not come asks again after these pauses, each twice the last.
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// From this pause on, the node's other ranks stop counting on it.
const HOPELESS_PAUSE: Duration = Duration::from_millis(250);

/// What a rank asks of its daemon.
pub(crate) trait Supplier {
    /// The group's stage, and all that goes with it.
    fn endpoint(&self) -> Result<Endpoint>;

    /// Whether it is still there.
    fn is_alive(&self) -> bool;

    /// A connection of the link to one of the group's nodes, if that is ready.
    fn link(&self, layout: &Layout, node: Node, fetch: Fetch<'_>) -> Result<Option<Delivery>>;
}

/// A plan, and the place of the link to each of its peers, as far as they are there.
struct Prepared {
    plan: Plan,
    route: Vec<usize>,
}

pub(crate) struct Open {
    endpoint: Endpoint,
    /// Nothing for a signature that is the daemon's.
    plans: Vec<(Signature, Option<Prepared>)>,
    places: HashMap<Signature, usize>,
    last: usize,
    calls: u64,
    /// When the daemon was last seen alive. Calls that never wait long would not notice its end.
    checked: Instant,
    /// When the leader may next ask for links, and the pause after that.
    retry: Option<(Instant, Duration)>,
}

/// One rank's direct links in one group.
pub(crate) enum Direct {
    /// How much the group has been used.
    Unused(u64),
    Open(Box<Open>),
    Refused,
}

impl Default for Direct {
    fn default() -> Self {
        Direct::Unused(0)
    }
}

impl Direct {
    /// What it takes to run a call over direct links. Nothing means that this rank gives the call to the
    /// daemon, which is always right: the others then follow.
    #[inline]
    pub(crate) fn prepare(
        &mut self,
        signature: &Signature,
        bytes: impl FnOnce() -> u64,
        daemon: &impl Supplier,
    ) -> Option<(&mut Endpoint, &Plan, &[usize])> {
        if let Direct::Unused(used) = self {
            *used += 1 + bytes() / BYTES_PER_CALL;
            if *used >= STEADY_USE {
                *self = Direct::open(daemon);
            }
        }
        let Direct::Open(open) = self else { return None };
        open.prepare(signature, daemon)
    }

    /// Asks for what a call will need, however little the group has been used.
    pub(crate) fn connect(&mut self, signature: &Signature, daemon: &impl Supplier) {
        if let Direct::Unused(used) = self {
            *used = STEADY_USE;
        }
        self.prepare(signature, || 0, daemon);
    }

    /// What [`Direct::prepare`] gave for a call that has been posted, unless its plan has been dropped since.
    #[inline]
    pub(crate) fn find(&mut self, signature: &Signature) -> Option<(&mut Endpoint, &Plan, &[usize])> {
        let Direct::Open(open) = self else { return None };
        let place = open.find(signature)?;
        let Prepared { plan, route } = open.plans[place].1.as_ref()?;
        (route.len() == plan.program.as_ref()?.peers.len()).then_some((&mut open.endpoint, plan, &route[..]))
    }

    /// How many calls this rank has finished over direct links.
    pub(crate) fn calls(&self) -> u64 {
        let Direct::Open(open) = self else { return 0 };
        open.calls
    }

    #[inline]
    pub(crate) fn count_call(&mut self) {
        if let Direct::Open(open) = self {
            open.calls += 1;
        }
    }

    #[cold]
    fn open(daemon: &impl Supplier) -> Direct {
        let Ok(endpoint) = daemon.endpoint() else { return Direct::Refused };
        endpoint.stage.attach(endpoint.place);
        Direct::Open(Box::new(Open {
            endpoint,
            plans: Vec::new(),
            places: HashMap::new(),
            last: 0,
            calls: 0,
            checked: Instant::now(),
            retry: None,
        }))
    }
}

impl Open {
    /// The place of a signature's plan.
    #[inline]
    fn find(&self, signature: &Signature) -> Option<usize> {
        let is_last = self.plans.get(self.last).is_some_and(|(last, _)| last == signature);
        if is_last { Some(self.last) } else { self.places.get(signature).copied() }
    }

    #[inline]
    fn prepare(&mut self, signature: &Signature, daemon: &impl Supplier) -> Option<(&mut Endpoint, &Plan, &[usize])> {
        if self.checked.elapsed() >= WATCH {
            self.checked = daemon.is_alive().then(Instant::now)?;
        }
        self.last = self.find(signature).unwrap_or_else(|| self.make_plan(signature));
        let (endpoint, Prepared { plan, route }) = (&mut self.endpoint, self.plans[self.last].1.as_mut()?);
        let Some(program) = &plan.program else {
            return endpoint.stage.signals().is_open().then_some((endpoint, &*plan, &route[..]));
        };
        if route.len() < program.peers.len() {
            let nodes = program.peers.iter().map(|peer| peer.node);
            *route = connect(endpoint, nodes, &mut self.retry, daemon)?;
        }
        endpoint.stage.signals().set_open(true);
        Some((endpoint, plan, route))
    }

    #[cold]
    fn make_plan(&mut self, signature: &Signature) -> usize {
        if self.plans.len() >= MOST_PLANS {
            self.plans.clear();
            self.places.clear();
        }
        let Endpoint { layout, stage, place, .. } = &self.endpoint;
        let plan = Plan::new(layout, stage, *place == 0, signature);
        self.plans.push((*signature, plan.map(|plan| Prepared { plan, route: Vec::new() })));
        *self.places.entry(*signature).or_insert(self.plans.len() - 1)
    }
}

/// The place of the link to each of `nodes`, once all are there and the node's ranks are all at the stage.
#[cold]
fn connect(
    endpoint: &mut Endpoint,
    nodes: impl Iterator<Item = Node> + Clone,
    retry: &mut Option<(Instant, Duration)>,
    daemon: &impl Supplier,
) -> Option<Vec<usize>> {
    let route = |endpoint: &Endpoint| {
        let route: Option<_> = nodes.clone().map(|node| endpoint.links.find(node)).collect();
        route.filter(|_| endpoint.stage.is_attached())
    };
    let (now, pause) = (Instant::now(), retry.map_or(FIRST_PAUSE, |(_, pause)| pause));
    if route(endpoint).is_none() && retry.is_none_or(|(at, _)| now >= at) {
        *retry = Some((now + pause, LONGEST_PAUSE.min(2 * pause)));
        for node in nodes.clone() {
            if endpoint.links.find(node).is_none()
                && has_room_for_another(&endpoint.doorbell, endpoint.links.count())
                && let Ok(Some(delivery)) = daemon.link(&endpoint.layout, node, Fetch::default())
                && endpoint.links.add(node, delivery).is_ok()
            {
                *retry = None;
            }
        }
    }
    endpoint.stage.signals().set_open(pause < HOPELESS_PAUSE);
    route(endpoint)
}
