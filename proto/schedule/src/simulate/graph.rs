//! The steps of all nodes, with each send joined to its receive.

use muster_api::{Kind, Node, Signature};
use rustc_hash::FxHashMap;

use crate::{
    model::{Part, Placement, Schedule, Step},
    select::choice::Choice,
    topology::{domain::Uplink, mesh::Mesh},
};

/// The most steps that are worth the memory and the time.
const MOST_STEPS: usize = 1 << 20;
/// Up to here every node is simulated, even if all do alike.
const FEW_NODES: u32 = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Work {
    Read,
    Recv,
    Combine,
    Send { to: Node },
    Write,
}

pub(super) struct Vertex {
    pub node: Node,
    pub work: Work,
    pub part: Part,
    /// How many steps it waits for.
    pub inputs: u32,
    /// The steps that wait for it; for a send, its receive.
    pub users: Vec<u32>,
    /// For a receive, its place in [`Graph::paths`].
    pub path: u32,
}

/// What lies between the ports of a sender and a receiver.
#[derive(Default)]
pub(super) struct Path {
    /// The number of each uplink, and how many messages like this one it carries with it.
    pub uplinks: Vec<(usize, f64)>,
    /// The share of those messages that leave their racks.
    pub crosses: f64,
}

pub(super) struct Graph {
    pub steps: Vec<Vertex>,
    /// The first stays in a rack.
    pub paths: Vec<Path>,
    pub uplinks: usize,
    /// The nodes whose steps these are, and those of the group.
    pub simulated: u32,
    pub nodes: u32,
    /// Where the one node that is simulated stands for all: how theirs are its own, shifted.
    mesh: Option<Mesh>,
    /// The blocks in the longest input of a rank.
    pub input_blocks: u32,
}

impl Graph {
    pub(super) fn new(signature: &Signature, placement: &Placement, choice: &Choice) -> Option<Graph> {
        // Even one node's schedule may be too long to build.
        let (kind, load) = (signature.kind, choice.load(signature, placement));
        let blocks = if kind.splits_input() || kind.splits_output() { placement.size() } else { 1 };
        let ranks_each = f64::from(placement.size().div_ceil(placement.nodes()));
        if (f64::from(blocks) * load.parts * ranks_each).max(load.frames) > (MOST_STEPS / 4) as f64 {
            return None;
        }
        let folded = (placement.nodes() > FEW_NODES).then(|| Graph::folded(signature, placement, choice));
        folded.flatten().or_else(|| Graph::whole(signature, placement, choice))
    }

    pub(super) fn whole(signature: &Signature, placement: &Placement, choice: &Choice) -> Option<Graph> {
        let (mut schedules, mut steps) = (Vec::new(), 0);
        for node in (0..placement.nodes()).map(Node) {
            let schedule = choice.schedule(signature, placement, node);
            steps += schedule.steps.len();
            if steps > MOST_STEPS {
                return None;
            }
            schedules.push(schedule);
        }
        Some(Graph::join(signature, placement, schedules, |from, to| (from, to)))
    }

    /// The first node alone, if the others' schedules are its own, shifted round the mesh. It then receives
    /// from behind what it sends ahead, and at the same times.
    pub(super) fn folded(signature: &Signature, placement: &Placement, choice: &Choice) -> Option<Graph> {
        let nodes = placement.nodes();
        let first = choice.schedule(signature, placement, Node(0));
        let traffic = |mesh: &Mesh, node: u32, schedule: &Schedule| -> Vec<(bool, u32)> {
            let peers = schedule.steps.iter().filter_map(|step| match *step {
                Step::Send { to, .. } => Some((true, mesh.behind(to.0, node))),
                Step::Recv { from, .. } => Some((false, mesh.behind(from.0, node))),
                _ => None,
            });
            peers.collect()
        };
        let even = (0..nodes).all(|node| placement.ranks_of(Node(node)).len() as u32 * nodes == placement.size());
        let alike = |mesh: &Mesh, node| {
            traffic(mesh, node, &choice.schedule(signature, placement, Node(node))) == traffic(mesh, 0, &first)
        };
        // A scan's traffic may look alike, but its lower ranks' results wait for fewer inputs.
        let is_scan = matches!(signature.kind, Kind::Scan | Kind::Exscan);
        let folds =
            |mesh: &Mesh| even && !is_scan && [1 % nodes, nodes / 2, nodes - 1].iter().all(|&node| alike(mesh, node));
        let of_racks = placement.network().and_then(|network| network.sides()).map(Mesh::of);
        let mesh = Mesh::exact(nodes, choice.algorithm.phases.patterns.len().max(1))
            .into_iter()
            .chain(of_racks)
            .find(folds)?;
        let shifted = |from: Node, to: Node| (Node(0), Node(mesh.behind(to.0, from.0)));
        let graph = Graph::join(signature, placement, vec![first], shifted);
        Some(Graph { mesh: Some(mesh), ..graph })
    }

    /// Leads the messages through the uplinks of `real`, which has the same ranks on each node as `placement`.
    pub(super) fn on(mut self, placement: &Placement, real: &Placement) -> Graph {
        let Some(network) = real.network() else { return self };
        let node_at = |node: u32| real.node_of(placement.ranks_of(Node(node))[0]).0;
        let (mut numbers, mut known) = (FxHashMap::<Uplink, usize>::default(), FxHashMap::default());
        let mut path = |from: u32, to: u32| match &self.mesh {
            // One uplink stands for all, as busy as the busiest is with every node's like message.
            Some(mesh) => {
                let load = network.load((0..self.nodes).map(|node| (node_at(node), node_at(mesh.ahead(node, to)))));
                let uplinks = Vec::from_iter((load.wire > 0.0).then_some((0, load.wire)));
                Path { uplinks, crosses: load.crossings / f64::from(self.nodes) }
            }
            None => {
                let number = |uplink| {
                    let next = numbers.len();
                    (*numbers.entry(uplink).or_insert(next), 1.0)
                };
                let uplinks: Vec<_> = network.uplinks(node_at(from), node_at(to)).map(number).collect();
                Path { crosses: uplinks.len().min(1) as f64, uplinks }
            }
        };
        for send in 0..self.steps.len() {
            let Vertex { node, work: Work::Send { to }, ref users, .. } = self.steps[send] else { continue };
            let Some(&receive) = users.first() else { continue };
            self.steps[receive as usize].path = *known.entry((node, to)).or_insert_with(|| {
                self.paths.push(path(node.0, to.0));
                self.paths.len() as u32 - 1
            });
        }
        Graph { uplinks: numbers.len().max(1), ..self }
    }

    /// `link` gives the ends of the link that stands for one between two nodes.
    fn join(
        signature: &Signature,
        placement: &Placement,
        schedules: Vec<Schedule>,
        link: impl Fn(Node, Node) -> (Node, Node),
    ) -> Graph {
        let (mut steps, simulated) = (Vec::<Vertex>::new(), schedules.len() as u32);
        let (mut sends, mut receives) = (Vec::new(), FxHashMap::default());
        for (node, schedule) in (0..).map(Node).zip(schedules) {
            let base = steps.len();
            for step in schedule.steps {
                let id = steps.len() as u32;
                let (work, mut part, inputs) = match step {
                    Step::Read { part, .. } => (Work::Read, part, Vec::new()),
                    Step::Recv { from, message, part } => {
                        receives.insert((link(from, node), message), id);
                        (Work::Recv, part, Vec::new())
                    }
                    Step::Combine { inputs, .. } => (Work::Combine, Part::WHOLE, inputs),
                    Step::Send { to, message, value } => {
                        sends.push((id, ((node, to), message)));
                        (Work::Send { to }, Part::WHOLE, vec![value])
                    }
                    Step::Write { value, .. } => (Work::Write, Part::WHOLE, vec![value]),
                };
                for input in &inputs {
                    let input = &mut steps[base + input.0 as usize];
                    input.users.push(id);
                    part = input.part;
                }
                let inputs = inputs.len() as u32 + u32::from(work == Work::Recv);
                steps.push(Vertex { node, work, part, inputs, users: Vec::new(), path: 0 });
            }
        }
        for (send, message) in sends {
            steps[send as usize].users.extend(receives.get(&message));
        }
        let input_blocks = signature.kind.input_blocks(signature.root, signature.root, placement.size());
        let (paths, nodes) = (vec![Path::default()], placement.nodes());
        Graph { steps, paths, uplinks: 0, simulated, nodes, mesh: None, input_blocks }
    }

    pub(super) fn transfers(&self) -> Vec<Transfer> {
        let mut rounds = vec![0; self.steps.len()];
        let mut missing: Vec<u32> = self.steps.iter().map(|step| step.inputs).collect();
        let mut ready: Vec<usize> = (0..self.steps.len()).filter(|&id| missing[id] == 0).collect();
        while let Some(id) = ready.pop() {
            rounds[id] += u32::from(matches!(self.steps[id].work, Work::Send { .. }));
            for user in self.steps[id].users.iter().map(|&user| user as usize) {
                rounds[user] = rounds[user].max(rounds[id]);
                missing[user] -= 1;
                ready.extend((missing[user] == 0).then_some(user));
            }
        }
        let sends = self.steps.iter().zip(rounds).filter_map(|(step, round)| match step.work {
            Work::Send { to } => Some(Transfer { round, from: step.node, to, part: step.part }),
            _ => None,
        });
        sends.collect()
    }
}

/// One message of a schedule.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Transfer {
    /// One more than the latest round whose data it needs, from 1.
    pub round: u32,
    /// The sender.
    pub from: Node,
    /// The receiver.
    pub to: Node,
    /// Which part of a block it carries.
    pub part: Part,
}
