//! `muster bench`.

mod args;
pub(crate) mod case;
mod pattern;
mod report;
mod sweep;
mod timing;

use std::ffi::OsString;

use anyhow::Result;
use muster::{Group, Kind};

pub(crate) use self::args::Args;
use self::{case::Case, report::Report};
use crate::{output, run};

pub(crate) fn main(args: Args, mut itself: Vec<OsString>) -> Result<u8> {
    if let Some(ranks) = args.launch.ranks {
        args.operations(ranks as usize, ranks as usize)?;
        itself.extend(args.for_rank());
        return run::launch(args.launch, itself);
    }
    let world = muster::init()?;
    // An error is printed before this rank leaves: after that, a launcher may kill it at any time.
    Ok(measure(&args, &world).and_then(|()| Ok(world.clone().close()?)).map_or_else(output::fail, |()| 0))
}

fn measure(args: &Args, world: &Group) -> Result<()> {
    let mut nodes = world.nodes();
    let here = nodes.iter().filter(|&&node| node == nodes[world.rank()]).count();
    let kinds = args.operations(world.size(), here)?;
    nodes.sort_unstable();
    nodes.dedup();

    let mut report = Report::new(world.size(), nodes.len(), args);
    let mut stamp = 0;
    for kind in kinds {
        for &size in if kind == Kind::Barrier { &[0] } else { &args.sizes[..] } {
            let case = Case::new(kind, size, world.rank(), world.size());
            let timings = if args.delta {
                sweep::measure(world, &case, args, &mut stamp)?
            } else {
                vec![timing::measure(world, &case, args, &mut stamp)?]
            };
            let add = |timing| report.add(&case, timing);
            let printed = if world.rank() == 0 { timings.iter().try_for_each(add) } else { Ok(()) };
            // If nobody reads the table any more, all ranks stop together.
            let mut stop = [printed.is_err()];
            world.broadcast(&mut stop, 0)?;
            if stop[0] {
                return printed;
            }
        }
    }
    if world.rank() == 0 { report.finish() } else { Ok(()) }
}
