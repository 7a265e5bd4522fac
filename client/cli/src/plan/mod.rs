//! `muster plan`.

mod drawing;
mod picture;
mod question;
mod racks;
mod redistribute;
mod report;

use anyhow::{Context, Result};

use self::{question::Question, report::Report};
use crate::output;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true, disable_help_subcommand = true)]
pub(crate) struct Args {
    #[command(subcommand)]
    other: Option<Other>,
    #[command(flatten)]
    collective: Option<question::Args>,
    #[command(flatten)]
    racks: racks::Args,
}

#[derive(clap::Subcommand)]
enum Other {
    /// Show the steps that move an array from one block-cyclic layout to another
    Redistribute(redistribute::Args),
}

pub(crate) fn main(args: Args) -> Result<()> {
    match args.other {
        Some(Other::Redistribute(args)) => redistribute::main(args),
        None => collective(&args.collective.context("name an operation, such as allreduce")?, &args.racks),
    }
}

fn collective(args: &question::Args, racks: &racks::Args) -> Result<()> {
    let report = Report::new(args, &Question::new(args, racks)?)?;
    if let Some(path) = &args.svg {
        let drawing = report.drawing.as_ref().context("there is nothing to draw: no messages, or too many")?;
        svg::save(path, &picture::render(&report.title(), drawing))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    if args.json { output::print_json(&report) } else { output::print(report.as_text()) }
}
