//! `muster tune`: measures a cluster and writes its profile.
//!
//! The ranks join several jobs, each of which brings its own profile. So the daemons need no restart, their
//! own profiles play no part, and trees and slabs are timed in the shape that the new costs give them. An
//! algorithm gets a rule only where it beats a job with no profile beyond the noise, and the costs decide nothing else.

mod clock;
mod costs;
mod destination;
mod duel;
mod gains;
mod progress;
mod race;
mod rules;
mod search;
mod stopwatch;
mod subgroup;

use std::{ffi::OsString, io::Write, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use muster::{Group, Kind, Options, Way};
use muster_api::link::Facts;
use muster_schedule::{
    Placement, Table, algorithms,
    profile::{Costs, KINDS, Profile},
};
use tempfile::NamedTempFile;

use self::{progress::Progress, search::Target, stopwatch::Stopwatch, subgroup::Subgroup};
use crate::{
    output,
    run::{self, Launch},
    words,
};

/// The shares of the time by which the costs are measured, and by which the algorithms are.
const COSTS_BY: f64 = 0.05;
const SEARCH_BY: f64 = 0.88;
/// The whole job's share of the search. Smaller groups divide the rest.
const WHOLE_JOB: f64 = 0.7;

#[derive(clap::Args)]
#[command(
    after_help = "Without -n this is one rank of a job that another launcher starts, and rank 0 writes and prints."
)]
#[command(mut_arg("profile", |profile| profile.hide(true)))]
pub(crate) struct Args {
    #[command(flatten)]
    launch: Launch,
    /// Where to write the profile, for `muster daemon --profile`
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// How long to measure at most; with too little, the largest sizes are left to the cost model
    #[arg(long, value_name = "DURATION", default_value = "2min", value_parser = parse_time)]
    time: Duration,
    /// The operations to tune, such as broadcast,allreduce [default: all that have several algorithms]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[arg(value_parser = |text: &str| words::parse_name(text, operations()))]
    ops: Vec<Kind>,
}

fn operations() -> impl Iterator<Item = Kind> + Clone {
    KINDS.into_iter().filter(|&kind| algorithms(kind).count() > 1)
}

fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let time = text.trim().parse().map(Duration::from_secs).or_else(|_| muster_api::human::parse_duration(text)).ok();
    time.filter(|time| (1..=24 * 3600).contains(&time.as_secs())).ok_or("expected from 1s to 24h, such as 30s or 5min")
}

pub(crate) fn main(args: Args, mut itself: Vec<OsString>) -> Result<u8> {
    if args.launch.ranks.is_some() {
        destination::check(&args.output)?;
        let mut output = OsString::from("--output=");
        output.push(&args.output);
        itself.extend(["tune".into(), output, format!("--time={}ms", args.time.as_millis()).into()]);
        itself.extend(args.ops.iter().map(|kind| format!("--ops={kind}").into()));
        return run::launch(args.launch, itself);
    }
    let mut options = Options::from_env()?;
    (options.algorithm, options.reproducible, options.way) = (String::new(), false, Way::Rings);
    let world = join(&options, "", &Profile::default())?;
    // An error is printed before this rank leaves: after that, a launcher may kill it at any time.
    let refusal = if world.rank() == 0 { destination::check(&args.output).err().map(output::fail) } else { None };
    let mut stop = [refusal.is_some()];
    world.broadcast(&mut stop, 0)?;
    if stop[0] {
        return Ok(1);
    }
    Ok(tune(&args, &options, &world).and_then(|()| Ok(world.clone().close()?)).map_or_else(output::fail, |()| 0))
}

/// Joins a job of the same ranks that runs under `profile`.
fn join(options: &Options, suffix: &str, profile: &Profile) -> Result<Group> {
    let draft = || NamedTempFile::new().and_then(|mut file| write!(file, "{profile}").map(|()| file));
    let file = (options.rank == 0).then(draft).transpose().context("cannot write a draft (TMPDIR says where)")?;
    let mut options = options.clone();
    options.job += suffix;
    options.profile = file.as_ref().map(|file| file.path().to_owned());
    Ok(options.join()?)
}

fn tune(args: &Args, options: &Options, world: &Group) -> Result<()> {
    let (placement, first) = (Placement::new(world.nodes()), world.rank() == 0);
    let save = |profile: &Profile| if first { destination::write(&args.output, &profile.to_string()) } else { Ok(()) };
    let say = |text: String| if first { output::print(text) } else { Ok(()) };
    let (nodes, path) = (placement.nodes(), output::plain(&args.output.to_string_lossy()));
    let mut profile = Profile { rules_only: true, ..Profile::default() };
    if nodes == 1 {
        save(&profile)?;
        return say(format!("Wrote {path} with no rules: algorithms run between nodes, and this job has only one."));
    }

    let kinds: Vec<Kind> = operations().filter(|kind| args.ops.is_empty() || args.ops.contains(kind)).collect();
    let budget = args.time.as_secs_f64();
    let shapes = Subgroup::shapes(&placement);
    let mut progress = Progress::new(first, 1 + shapes.len() * search::SIZES.len() + gains::SIZES.len())?;
    let watch = &mut Stopwatch::new(world.clone())?;
    progress.step("latency, gap and bandwidth".into());
    profile.costs = costs::measure(watch, world, nodes, COSTS_BY * budget)?;

    let model = Table::new(Some(&profile), &Facts::default()).model;
    ensure!(model.check().is_ok(), "the links are too slow or too unsteady to measure: {}", describe(&profile.costs));
    let (shaped, default) = (join(options, "/shaped", &profile)?, join(options, "/default", &Profile::default())?);
    for (nth, &(nodes, ranks_each)) in shapes.iter().enumerate() {
        let share = if nth == 0 && shapes.len() > 1 { WHOLE_JOB } else { 1.0 / (shapes.len() - nth) as f64 };
        let until = watch.now() + share * (SEARCH_BY * budget - watch.now());
        let target = Target {
            subgroup: Subgroup::new(&shaped, nodes, ranks_each)?,
            default: Subgroup::new(&default, nodes, ranks_each)?,
        };
        profile.tuned.extend(search::search(watch, &target, &kinds, until, &mut progress)?);
    }
    shaped.close()?;
    save(&profile)?;

    let tuned = join(options, "/tuned", &profile)?;
    let gains = gains::measure(watch, &tuned, &default, &kinds, budget, &mut progress)?;
    [tuned, default].into_iter().try_for_each(Group::close)?;
    drop(progress);

    let rules = profile.tuned.iter().flat_map(|tuned| &tuned.rules).filter(|rule| rule.algorithm.is_some());
    let rules = words::counted(rules.count(), "rule");
    say(format!(
        "{} ranks on {nodes} nodes: {}\n\n{}\nWrote {path}, with {rules}, after {:.0} s. Give it to `muster daemon --profile`.",
        world.size(),
        describe(&profile.costs),
        gains::report(&gains),
        watch.now(),
    ))
}

fn describe(costs: &Costs) -> String {
    let [latency, gap] = [costs.latency_us, costs.gap_us].map(|us| words::time(us.unwrap_or_default() / 1e6));
    format!(
        "latency {latency}, gap {gap}, bandwidth {}",
        words::rate(costs.bandwidth_mb_per_s.unwrap_or_default() * 1e6)
    )
}
