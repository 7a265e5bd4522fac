//! Runs all nodes' schedules on symbols instead of bytes, to prove them right for any data and length.

mod flaw;
mod graph;
mod symbol;

use std::ops::Range;

pub use flaw::{Fault, Flaw};
use graph::Vertex;
use muster_api::{Kind, Node, Rank, Signature};
use rustc_hash::{FxHashMap, FxHashSet};
use symbol::{Symbol, require};

use crate::model::{Arithmetic, Part, Placement, Schedule, Step};

/// Proves that `schedules`, one for each node, finish and give every rank the result that the signature
/// asks for, under its arithmetic rules and with no wasted step. They finish even if each node takes
/// its receives strictly in order.
pub fn check(signature: &Signature, placement: &Placement, schedules: &[Schedule]) -> Result<(), Flaw> {
    if schedules.len() != placement.nodes() as usize {
        let node = Node(placement.nodes().min(schedules.len() as u32));
        return Err(Flaw { node, step: None, fault: Fault::ScheduleCount });
    }
    let graph = graph::join(schedules)?;
    let mut run = Run {
        signature,
        placement,
        symbols: Vec::new(),
        symbol_of: vec![0; graph.len()],
        expressions: FxHashMap::default(),
        results: FxHashMap::default(),
        read: Coverage::default(),
        written: Coverage::default(),
    };
    for id in graph::order(&graph)? {
        run.symbol_of[id] = run.step(&graph[id]).map_err(|fault| graph[id].flaw(fault))?;
    }
    run.check_all_written()?;
    graph::check_all_used(&graph)
}

/// Which parts of which ranks' blocks have been touched.
#[derive(Default)]
struct Coverage {
    /// How many parts a block has, and how many of them have been touched.
    blocks: FxHashMap<(Rank, u32), (u32, u32)>,
    parts: FxHashSet<(Rank, u32, u32)>,
}

impl Coverage {
    /// Whether the part is new, and from the same cut as the block's others.
    fn add(&mut self, rank: Rank, block: u32, part: Part) -> bool {
        let (of, touched) = self.blocks.entry((rank, block)).or_insert((part.of, 0));
        *touched += 1;
        *of == part.of && *touched <= *of && (part.of == 1 || self.parts.insert((rank, block, part.index)))
    }

    fn is_whole(&self, rank: Rank, block: u32) -> bool {
        self.blocks.get(&(rank, block)).is_some_and(|(of, touched)| of == touched)
    }
}

struct Run<'a> {
    signature: &'a Signature,
    placement: &'a Placement,
    symbols: Vec<Symbol>,
    /// For each vertex that has run, the symbol that it yields or passes on.
    symbol_of: Vec<usize>,
    /// In an allreduce, the first symbol to be combined from these. No input is read twice, so equal
    /// expressions come to have one symbol.
    expressions: FxHashMap<(Vec<usize>, Option<u32>), usize>,
    /// In an allreduce, the symbol that all ranks must get for each part.
    results: FxHashMap<Part, usize>,
    read: Coverage,
    written: Coverage,
}

impl Run<'_> {
    fn step(&mut self, vertex: &Vertex) -> Result<usize, Fault> {
        let Signature { kind, root, .. } = *self.signature;
        match *vertex.step {
            Step::Read { rank, block, part } => {
                self.check_block(vertex.node, rank, block, kind.input_blocks(rank, root, self.placement.size()))?;
                require(part.index < part.of, Fault::NoSuchPart)?;
                require(self.read.add(rank, block, part), Fault::ReadTwice)?;
                self.symbols.push(Symbol::read(vertex.node, rank, block, part));
                Ok(self.symbols.len() - 1)
            }
            Step::Recv { part, .. } => {
                let symbol = self.symbol_of[vertex.sender.ok_or(Fault::NeverSent)?];
                require(self.symbols[symbol].part == part, Fault::WrongPart)?;
                Ok(symbol)
            }
            Step::Combine { ref inputs, terms } => {
                let ids: Vec<usize> = inputs.iter().map(|&input| self.symbol_of[vertex.source(input)]).collect();
                let inputs: Vec<&Symbol> = ids.iter().map(|&id| &self.symbols[id]).collect();
                let symbol = Symbol::combine(kind, Arithmetic::of(self.signature), vertex.node, &inputs, terms)?;
                let id = self.symbols.len();
                self.symbols.push(symbol);
                Ok(if kind == Kind::Allreduce { *self.expressions.entry((ids, terms)).or_insert(id) } else { id })
            }
            Step::Send { value, .. } => Ok(self.symbol_of[vertex.source(value)]),
            Step::Write { rank, block, value } => {
                self.check_block(vertex.node, rank, block, kind.output_blocks(rank, root, self.placement.size()))?;
                let id = self.symbol_of[vertex.source(value)];
                let (symbol, (ranks, source)) = (&self.symbols[id], self.expected(rank, block));
                require(self.written.add(rank, block, symbol.part), Fault::WrittenTwice)?;
                require(symbol.block == source, Fault::WrongBlock)?;
                symbol.holds(ranks)?;
                require(symbol.complete == kind.reduces(), Fault::Incomplete)?;
                if kind == Kind::Allreduce {
                    require(*self.results.entry(symbol.part).or_insert(id) == id, Fault::DifferentBits)?;
                }
                Ok(id)
            }
        }
    }

    fn check_block(&self, node: Node, rank: Rank, block: u32, blocks: u32) -> Result<(), Fault> {
        require(rank.0 < self.placement.size() && self.placement.node_of(rank) == node, Fault::ForeignRank(rank))?;
        require(block < blocks, Fault::NoSuchBlock(rank, block))
    }

    /// The ranks whose inputs make up an output block, and which of their blocks it is.
    fn expected(&self, rank: Rank, block: u32) -> (Range<u32>, u32) {
        let Signature { kind, root, .. } = *self.signature;
        let ranks = match kind {
            Kind::Broadcast | Kind::Scatter | Kind::Scatterv => root.0..root.0.saturating_add(1),
            Kind::Scan => 0..rank.0 + 1,
            Kind::Exscan => 0..rank.0,
            _ if kind.splits_output() => block..block + 1,
            _ => 0..self.placement.size(),
        };
        (ranks, if kind.splits_input() { rank.0 } else { 0 })
    }

    fn check_all_written(&self) -> Result<(), Flaw> {
        let size = self.placement.size();
        for rank in (0..size).map(Rank) {
            let mut blocks = 0..self.signature.kind.output_blocks(rank, self.signature.root, size);
            if let Some(block) = blocks.find(|&block| !self.written.is_whole(rank, block)) {
                let node = self.placement.node_of(rank);
                return Err(Flaw { node, step: None, fault: Fault::NeverWritten(rank, block) });
            }
        }
        Ok(())
    }
}
