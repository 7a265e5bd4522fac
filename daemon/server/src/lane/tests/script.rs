//! What the ranks of a simulated job do. All call in one common order, so no script can deadlock by itself.

use std::time::Duration;

use muster_api::{ANY, Count, Dtype, Kind, Node, Rank, Reduction, Signature, Vote};
use muster_schedule::{CostModel, Placement, candidates};
use rand::{prelude::*, rngs::SmallRng};
use strum::VariantArray;

use super::operation::Operation;

/// Where a call's data lies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Apart,
    InPlace,
    /// It passes through windows of this many of the largest slabs.
    Windows(u64),
}

#[derive(Clone, Debug)]
pub struct Posting {
    pub operation: Operation,
    pub layout: Layout,
    /// Whether the input becomes ready bit by bit.
    pub gradual: bool,
    pub blocking: bool,
    /// What a receive leaves open.
    pub any_source: bool,
    pub any_tag: bool,
}

impl Posting {
    pub fn plain(operation: Operation) -> Posting {
        Posting { operation, layout: Layout::Apart, gradual: false, blocking: true, any_source: false, any_tag: false }
    }

    pub fn peer_and_tag(&self) -> (u32, u32) {
        let Operation { kind, root, source, tag, .. } = self.operation;
        let peer = if kind == Kind::Recv { source } else { root };
        (if self.any_source { ANY } else { peer }, if self.any_tag { ANY } else { tag })
    }
}

#[derive(Clone, Debug)]
pub enum Step {
    Form(usize),
    Call(Posting),
    Sleep(Duration),
    Free(usize),
    Abort(usize),
    /// Votes on the world, and waits for the decision.
    Vote(Vote),
    /// Waits for all its calls.
    Wait,
    Go {
        crashed: bool,
    },
}

/// Something that happens at a set time, whatever the ranks are doing.
#[derive(Clone, Copy, Debug)]
pub enum Blow {
    Go { rank: u32, crashed: bool },
    LoseNode(usize),
}

/// Something that befalls a node, or all of them.
#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    Reset(usize),
    Outage(usize, Duration),
    StopDaemon(usize, Duration),
    /// All ranks are stopped.
    Suspend {
        with_daemons: bool,
        length: Duration,
    },
    /// The node's jobs stay with their daemon, so all that they meet is that calls wait for a moment. Its connections
    /// are reset just then.
    TakeOver(usize),
    KillRank(u32),
    KillDaemon {
        node: usize,
        with_host: bool,
    },
}

#[derive(Clone, Debug)]
pub struct Script {
    pub nodes: Vec<Node>,
    /// The first is the world.
    pub groups: Vec<Vec<u32>>,
    pub programs: Vec<Vec<Step>>,
    pub early_budget: u64,
    pub reproducible: bool,
    pub timeout: Option<Duration>,
    pub blow: Option<(Duration, Blow)>,
    /// Whether links add frames and notices that make no sense.
    pub garbage: bool,
    /// Each comes after so many writes to the network. If there are any, links carry real records.
    pub troubles: Vec<(u32, Trouble)>,
    /// Whether a link that resumes leaves a record out, as it never may.
    pub drops_records: bool,
    /// The larger job that follows on the same links, if all have voted to commit and nothing has died.
    pub next: Option<Box<Script>>,
}

/// What a random script may hold.
#[derive(Clone, Copy)]
pub struct Mix {
    pub subgroups: bool,
    pub sends: bool,
    pub any_source: bool,
    /// Whether only their order tells some messages apart.
    pub ordered_messages: bool,
    pub sleeps: bool,
    pub operations: u32,
    /// The elements in the largest buffers.
    pub largest: u64,
}

impl Mix {
    pub const ALL: Mix = Mix {
        subgroups: true,
        sends: true,
        any_source: true,
        ordered_messages: true,
        sleeps: true,
        operations: 12,
        largest: 100_000,
    };
}

impl Script {
    pub fn new(nodes: impl IntoIterator<Item = u32>) -> Script {
        let nodes: Vec<Node> = nodes.into_iter().map(Node).collect();
        let (groups, programs) = (vec![(0..nodes.len() as u32).collect()], vec![Vec::new(); nodes.len()]);
        Script {
            nodes,
            groups,
            programs,
            early_budget: 64 << 20,
            reproducible: false,
            timeout: None,
            blow: None,
            garbage: false,
            troubles: Vec::new(),
            drops_records: false,
            next: None,
        }
    }

    pub fn placement(&self, group: usize) -> Placement {
        Placement::new(self.groups[group].iter().map(|&rank| self.nodes[rank as usize]))
    }

    /// An operation on the world, with root 0.
    pub fn operation(&self, kind: Kind, count: u64) -> Operation {
        Operation {
            salt: self.programs.iter().map(Vec::len).sum::<usize>() as u32,
            group: 0,
            size: self.nodes.len() as u32,
            kind,
            dtype: Dtype::U32,
            reduction: Reduction::Sum,
            root: 0,
            source: 0,
            tag: 0,
            count,
            counts: Vec::new(),
            forced: 0,
            reproducible: self.reproducible,
        }
    }

    pub fn push_all(&mut self, step: Step) {
        self.programs.iter_mut().for_each(|program| program.push(step.clone()));
    }

    pub fn random(random: &mut SmallRng, mix: Mix) -> Script {
        let count = random.random_range(1..=6);
        let mut nodes: Vec<u32> = (0..count).collect();
        nodes.extend((0..random.random_range(0..4) + u32::from(count == 1)).map(|_| random.random_range(0..count)));
        if random.random_bool(0.5) {
            nodes.shuffle(random)
        } else {
            nodes.sort_unstable()
        }
        Script::random_on(nodes, random, mix)
    }

    /// Ends the programs with the votes of a grow, after which comes `next`.
    pub fn grow_into(&mut self, next: Script) {
        for program in &mut self.programs {
            let last = program.pop_if(|step| matches!(step, Step::Go { .. })).unwrap_or(Step::Free(0));
            program.retain(|step| !matches!(step, Step::Free(0)));
            let search = Vote::Search { found: 1, at_least: 1, is_late: false };
            program.extend([Step::Vote(search), Step::Vote(Vote::Commit), last]);
        }
        self.next = Some(Box::new(next));
    }

    pub fn random_on(nodes: Vec<u32>, random: &mut SmallRng, mix: Mix) -> Script {
        let mut script = Script::new(nodes);
        script.reproducible = random.random_bool(0.1);
        script.early_budget = *[0, 3000, 200_000, 64 << 20].choose(random).unwrap();
        for _ in 0..if mix.subgroups { random.random_range(0..3) } else { 0 } {
            let mut members = script.groups[0].clone();
            members.shuffle(random);
            members.truncate(random.random_range(1..=members.len()));
            script.groups.push(members);
        }
        let patience = *[0.0, 0.5, 1.0].choose(random).unwrap();
        for _ in 0..random.random_range(1..=mix.operations) {
            let operation = script.random_operation(random, mix);
            script.add(random, mix, operation, patience);
        }
        for rank in 0..script.programs.len() {
            script.frame(random, mix, rank);
        }
        script
    }

    fn random_operation(&self, random: &mut SmallRng, mix: Mix) -> Operation {
        let group = random.random_range(0..self.groups.len());
        let size = self.groups[group].len() as u32;
        let collective = *Kind::VARIANTS.iter().filter(|kind| kind.is_collective()).choose(random).unwrap();
        let kind = if mix.sends && random.random_bool(0.3) { Kind::Send } else { collective };
        let blocks = if kind.splits_input() || kind.splits_output() { size.into() } else { 1 };
        let most = *[3, 600, 600, 5000, mix.largest / blocks].choose(random).unwrap();
        let mut count = || if random.random_bool(0.15) { 0 } else { random.random_range(0..=most) };
        let (count, counts) = (count(), (0..size * size).map(|_| count()).collect());
        let mut operation = Operation {
            group,
            size,
            reduction: *[Reduction::Sum, Reduction::Bxor].choose(random).unwrap(),
            root: random.random_range(0..size),
            source: random.random_range(0..size),
            counts,
            ..self.operation(kind, count)
        };
        operation.tag = operation.salt + 1;
        if kind.is_collective() && random.random_bool(0.6) {
            let signature = Signature {
                reduction: kind.reduces().then_some(operation.reduction),
                root: Rank(operation.root),
                reproducible: operation.reproducible,
                ..Signature::new(kind, Dtype::U32, Count(count))
            };
            let choices = candidates(&CostModel::default(), &signature, &self.placement(group));
            operation.forced = choices.choose(random).unwrap().algorithm.id;
        }
        operation
    }

    fn add(&mut self, random: &mut SmallRng, mix: Mix, mut operation: Operation, patience: f64) {
        let posting = |random: &mut SmallRng, operation| Posting {
            layout: *[Layout::Apart, Layout::InPlace, Layout::Windows(1), Layout::Windows(4)].choose(random).unwrap(),
            gradual: random.random_bool(0.3),
            blocking: random.random_bool(patience),
            ..Posting::plain(operation)
        };
        let members = &self.groups[operation.group];
        if operation.kind.is_collective() {
            for &rank in members {
                self.programs[rank as usize].push(Step::Call(posting(random, operation.clone())));
            }
            return;
        }
        let any_source = mix.any_source && random.random_bool(0.3);
        let by_order = mix.ordered_messages && !any_source;
        if by_order && random.random() {
            operation.tag = 0;
        }
        let (source, dest) = (members[operation.source as usize], members[operation.root as usize]);
        let mut send = posting(random, operation.clone());
        send.blocking &= source != dest;
        let receive = posting(random, Operation { kind: Kind::Recv, ..operation });
        let receive = Posting { any_source, any_tag: by_order && random.random(), ..receive };
        self.programs[source as usize].push(Step::Call(send));
        self.programs[dest as usize].push(Step::Call(receive));
    }

    /// Puts a rank's calls between the forming and the freeing of their groups, and ends its program.
    fn frame(&mut self, random: &mut SmallRng, mix: Mix, rank: usize) {
        let (program, leaves) = (&mut self.programs[rank], random.random_bool(0.6));
        for (group, _) in self.groups.iter().enumerate().filter(|(_, members)| members.contains(&(rank as u32))) {
            let uses = |step: &Step| matches!(step, Step::Call(posting) if posting.operation.group == group);
            let first = program.iter().position(uses).unwrap_or(program.len());
            let after = program.iter().rposition(uses).map_or(first, |last| last + 1);
            if !leaves || random.random() {
                program.insert(random.random_range(after..=program.len()), Step::Free(group));
            }
            if group > 0 {
                program.insert(random.random_range(0..=first), Step::Form(group));
            }
        }
        if mix.sleeps && random.random_bool(0.25) {
            let pause = Duration::from_millis(*[2, 20, 900].choose(random).unwrap());
            program.insert(random.random_range(0..=program.len()), Step::Sleep(pause));
        }
        program.push(Step::Wait);
        program.extend(leaves.then_some(Step::Go { crashed: false }));
    }
}
