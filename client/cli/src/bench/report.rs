//! What rank 0 prints: a table that grows as results come, or JSON at the end.

use anyhow::Result;
use serde::Serialize;

use super::{
    args::Args,
    case::Case,
    sweep,
    timing::{self, Setting, Timing},
};
use crate::{
    output,
    words::{self, counted},
};

#[derive(Serialize)]
pub(super) struct Report {
    version: &'static str,
    ranks: usize,
    nodes: usize,
    dtype: &'static str,
    arena: bool,
    method: &'static str,
    results: Vec<Row>,
    #[serde(skip)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    op: &'static str,
    size: u64,
    bytes: u64,
    seconds: f64,
    min_seconds: f64,
    max_seconds: f64,
    bytes_per_second: f64,
    rounds: usize,
    batch: usize,
    #[serde(flatten)]
    setting: Option<Setting>,
}

fn print_line([op, size, time, bandwidth, rounds, batch]: [&str; 6]) -> Result<()> {
    output::print(format_args!("{op:<16}{size:>10}{time:>11}{bandwidth:>13}{rounds:>8}{batch:>7}"))
}

fn print_sweep_line([op, size, compute, increment, time, rounds]: [&str; 6]) -> Result<()> {
    output::print(format_args!("{op:<12}{size:>10}{compute:>11}{increment:>18}{time:>11}{rounds:>8}"))
}

impl Report {
    pub(super) fn new(ranks: usize, nodes: usize, &Args { arena, json, delta, .. }: &Args) -> Report {
        let method = if delta { sweep::METHOD } else { timing::METHOD };
        let version = env!("CARGO_PKG_VERSION");
        Report { version, ranks, nodes, dtype: "f32", arena, method, results: Vec::new(), json }
    }

    pub(super) fn add(&mut self, case: &Case, timing: &Timing) -> Result<()> {
        let row = Row {
            op: case.kind.into(),
            size: case.size,
            bytes: case.bytes,
            seconds: timing.median(),
            min_seconds: timing.rounds[0],
            max_seconds: timing.rounds[timing.rounds.len() - 1],
            bytes_per_second: case.bytes as f64 / timing.median(),
            rounds: timing.rounds.len(),
            batch: timing.batch,
            setting: timing.setting,
        };
        if !self.json {
            self.print(&row)?;
        }
        self.results.push(row);
        Ok(())
    }

    fn print(&self, row: &Row) -> Result<()> {
        if self.results.is_empty() {
            let (ranks, nodes) = (counted(self.ranks, "rank"), counted(self.nodes, "node"));
            let memory = if self.arena { "shared" } else { "ordinary" };
            output::print(format_args!("{ranks} on {nodes}, {} in {memory} memory\n", self.dtype))?;
            match row.setting {
                Some(_) => print_sweep_line(["operation", "size", "compute", "increment", "time", "rounds"])?,
                None => print_line(["operation", "size", "latency", "bandwidth", "rounds", "batch"])?,
            }
        }
        let (size, time) = (words::size(row.bytes), words::time(row.seconds));
        if let Some(Setting { compute_seconds, increment, chosen }) = row.setting {
            let increment = increment.map_or_else(|| "no delta".to_owned(), words::size);
            let increment = if chosen { format!("(model) {increment}") } else { increment };
            let compute = words::time(compute_seconds);
            return print_sweep_line([row.op, &size, &compute, &increment, &time, &row.rounds.to_string()]);
        }
        let bandwidth = if row.bytes == 0 { "-".to_owned() } else { words::rate(row.bytes_per_second) };
        print_line([row.op, &size, &time, &bandwidth, &row.rounds.to_string(), &row.batch.to_string()])
    }

    pub(super) fn finish(&self) -> Result<()> {
        if self.json {
            output::print_json(self)
        } else {
            output::print(format_args!("\n{}\nEvery result was checked and is right.", self.method))
        }
    }
}
