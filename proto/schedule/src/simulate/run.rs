//! The clock: what each frame and each combine waits for.

use std::{cmp::Reverse, collections::BinaryHeap};

use muster_api::Node;

use super::graph::{Graph, Path, Work};
use crate::{
    algorithms::FRAME_SHARE,
    select::{
        choice::Choice,
        cost::{CostModel, HEADER, LINK_WORK, PACED_SLOWDOWN, SWITCH},
    },
};

/// One slab of one step. Ports serve the lowest slab first, and then the earliest step.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Task {
    slab: u32,
    step: u32,
}

/// At equal times they happen in this order, so a port chooses among all that is ready.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// The ranks have copied this slab of their inputs.
    Staged(u32),
    /// A frame's first byte has passed so many uplinks, and reaches the next or else the receiver's port. The flag says
    /// that it opens a batch.
    Reached(Task, bool, u8),
    /// Its last byte has passed that port.
    Landed(Task, bool),
    /// A value exists.
    Yielded(Task),
    /// A frame may be sent.
    Allowed(Task),
    /// A node may prepare its next frame.
    Free(u32),
}

/// What does one thing at a time.
#[derive(Clone, Copy, Default)]
struct Server {
    free: f64,
    busy: f64,
}

impl Server {
    /// Returns when it is done.
    fn serve(&mut self, now: f64, seconds: f64) -> f64 {
        self.busy += seconds;
        self.free = self.free.max(now) + seconds;
        self.free
    }
}

#[derive(Clone, Default)]
struct Station {
    processor: Server,
    outward: Server,
    inward: Server,
    /// The frames to send, with the bits of the time since when.
    waiting: BinaryHeap<Reverse<(Task, u64)>>,
    sending: bool,
    /// Where the last batch went, and when it began. It holds the frames that were waiting then.
    batch: Option<(Node, f64)>,
}

pub(super) struct Outcome {
    pub seconds: f64,
    /// The most that any port or processor was busy.
    pub busiest: f64,
}

pub(super) struct Run<'a> {
    graph: &'a Graph,
    model: &'a CostModel,
    choice: &'a Choice,
    block: u64,
    slabs: u32,
    /// Times are never negative, so their bits are in their order.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    /// For each task, how many of its inputs exist.
    arrived: Vec<u32>,
    /// For each send, when its receiver's first grant is there.
    granted: Vec<f64>,
    stations: Vec<Station>,
    uplinks: Vec<Server>,
    /// The cores of each machine as one server, if they are fewer than its nodes.
    machines: Vec<Server>,
    end: f64,
}

impl<'a> Run<'a> {
    pub(super) fn new(graph: &'a Graph, model: &'a CostModel, choice: &'a Choice, block: u64) -> Self {
        let slabs = block.div_ceil(choice.slab).max(1) as u32;
        let machines = if model.crowding(graph.nodes) > 1.0 { graph.simulated.div_ceil(model.sharers) } else { 0 };
        Run {
            graph,
            model,
            choice,
            block,
            slabs,
            events: BinaryHeap::new(),
            arrived: vec![0; graph.steps.len() * slabs as usize],
            granted: vec![0.0; graph.steps.len()],
            stations: vec![Station::default(); graph.simulated as usize],
            uplinks: vec![Server::default(); graph.uplinks],
            machines: vec![Server::default(); machines as usize],
            end: 0.0,
        }
    }

    pub(super) fn finish(mut self) -> Outcome {
        let reads = (0..).zip(&self.graph.steps).filter(|(_, step)| step.work == Work::Read);
        let reads: Vec<u32> = reads.map(|(step, _)| step).collect();
        self.stage(0.0, 0);
        while let Some(Reverse((bits, event))) = self.events.pop() {
            let now = f64::from_bits(bits);
            match event {
                Event::Staged(slab) => {
                    reads.iter().for_each(|&step| self.pass_on(now, Task { slab, step }));
                    self.stage(now, slab + 1);
                }
                Event::Reached(task, opens, passed) => self.reach(now, task, opens, passed),
                Event::Landed(task, opens) => {
                    let taken = self.handle_frame(now, task, opens);
                    self.at(taken, Event::Yielded(task));
                }
                Event::Yielded(task) => self.pass_on(now, task),
                Event::Allowed(task) => self.enqueue(now, task),
                Event::Free(node) => self.send(now, node as usize),
            }
        }
        let servers = self.stations.iter().flat_map(|station| [station.processor, station.outward, station.inward]);
        Outcome {
            seconds: self.end,
            busiest: servers.chain(self.machines).chain(self.uplinks).map(|server| server.busy).fold(0.0, f64::max),
        }
    }

    fn at(&mut self, time: f64, event: Event) {
        self.events.push(Reverse((time.to_bits(), event)));
    }

    fn node(&self, task: Task) -> usize {
        self.graph.steps[task.step as usize].node.index()
    }

    fn slab_bytes(&self, slab: u32) -> f64 {
        (self.block - u64::from(slab) * self.choice.slab).min(self.choice.slab) as f64
    }

    fn bytes(&self, task: Task) -> f64 {
        self.slab_bytes(task.slab) / f64::from(self.graph.steps[task.step as usize].part.of)
    }

    fn wire_time(&self, task: Task) -> f64 {
        (self.bytes(task) + HEADER) / self.model.bandwidth * if self.choice.paced { PACED_SLOWDOWN } else { 1.0 }
    }

    fn path(&self, receive: u32) -> &'a Path {
        &self.graph.paths[self.graph.steps[receive as usize].path as usize]
    }

    fn latency(&self, receive: u32) -> f64 {
        self.model.latency + self.path(receive).crosses * self.model.uplink_latency
    }

    fn reach(&mut self, now: f64, task: Task, opens: bool, passed: u8) {
        let (node, seconds) = (self.node(task), self.wire_time(task));
        let Some(&(uplink, frames)) = self.path(task.step).uplinks.get(usize::from(passed)) else {
            let landed = self.stations[node].inward.serve(now, seconds);
            return self.at(landed, Event::Landed(task, opens));
        };
        let busy = seconds * frames / self.model.uplink_width;
        let done = self.uplinks[uplink].serve(now, busy);
        // It goes on as it comes, but no sooner than lets the next link take it in one piece.
        self.at(done - busy.min(seconds), Event::Reached(task, opens, passed + 1));
    }

    fn stage(&mut self, now: f64, slab: u32) {
        if slab < self.slabs {
            let seconds = self.slab_bytes(slab) * f64::from(self.graph.input_blocks) / self.model.combine_rate;
            self.at(now + seconds, Event::Staged(slab));
        }
    }

    /// Returns when a node has done `seconds` of work. Shared cores have `unseen` more to do for it.
    fn work(&mut self, now: f64, node: usize, seconds: f64, unseen: f64) -> f64 {
        let processor = &mut self.stations[node].processor;
        processor.serve(now, seconds);
        if let Some(machine) = self.machines.get_mut(node / self.model.sharers as usize) {
            let stands_for = f64::from(self.model.sharers.min(self.graph.nodes / self.graph.simulated));
            let done = machine.serve(now, (seconds + unseen) * stands_for / f64::from(self.model.cores));
            processor.free = processor.free.max(done);
        }
        processor.free
    }

    /// The processor's share in sending or receiving a frame.
    fn handle_frame(&mut self, now: f64, task: Task, opens_batch: bool) -> f64 {
        let (share, switch) = if opens_batch { (1.0, SWITCH) } else { (FRAME_SHARE, 0.0) };
        let unseen = switch + self.bytes(task) * LINK_WORK / self.model.combine_rate;
        let gap = if task.slab == 0 { self.model.gap } else { self.model.stream_gap() };
        self.work(now, self.node(task), share * gap, unseen)
    }

    /// Starts the steps that were waiting only for this value.
    fn pass_on(&mut self, now: f64, Task { slab, step }: Task) {
        let graph = self.graph;
        for &step in &graph.steps[step as usize].users {
            let (task, user) = (Task { slab, step }, &graph.steps[step as usize]);
            let arrived = &mut self.arrived[slab as usize * graph.steps.len() + step as usize];
            *arrived += 1;
            if *arrived < user.inputs {
                continue;
            }
            if let Work::Send { .. } = user.work {
                self.offer(now, task);
                continue;
            }
            let seconds = self.bytes(task) * f64::from(user.inputs) / self.model.combine_rate;
            let done = self.work(now, user.node.index(), seconds, 0.0);
            self.end = self.end.max(done);
            if user.work == Work::Combine {
                self.at(done, Event::Yielded(task));
            }
        }
    }

    fn offer(&mut self, now: f64, task: Task) {
        if self.choice.paced && task.slab == 0 {
            let latency = self.graph.steps[task.step as usize].users.first().map_or(0.0, |&step| self.latency(step));
            self.granted[task.step as usize] = now + 2.0 * (latency + 2.0 * self.model.gap);
        }
        match self.granted[task.step as usize] {
            granted if granted > now => self.at(granted, Event::Allowed(task)),
            _ => self.enqueue(now, task),
        }
    }

    fn enqueue(&mut self, now: f64, task: Task) {
        let node = self.node(task);
        self.stations[node].waiting.push(Reverse((task, now.to_bits())));
        if !std::mem::replace(&mut self.stations[node].sending, true) {
            self.at(now, Event::Free(node as u32));
        }
    }

    fn send(&mut self, now: f64, node: usize) {
        let (graph, station) = (self.graph, &mut self.stations[node]);
        let Some(Reverse((task, since))) = station.waiting.pop() else {
            return station.sending = false;
        };
        let step = &graph.steps[task.step as usize];
        let Work::Send { to } = step.work else { return };
        let opens = !station.batch.is_some_and(|(peer, began)| peer == to && f64::from_bits(since) <= began);
        if opens {
            station.batch = Some((to, now));
        }
        let (prepared, seconds) = (self.handle_frame(now, task, opens), self.wire_time(task));
        let port = &mut self.stations[node].outward;
        let leaves = port.free.max(prepared);
        port.serve(prepared, seconds);
        // The next frame is prepared while this one is on the wire.
        self.at(leaves, Event::Free(node as u32));
        for &step in &step.users {
            self.at(leaves + self.latency(step), Event::Reached(Task { step, ..task }, opens, 0));
        }
    }
}
