//! `muster keygen`.

use std::path::PathBuf;

use anyhow::Result;
use muster_server::Key;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to write it. Copy this file to each node; one that exists is never overwritten
    file: PathBuf,
    /// Add a key to a file that exists, to rotate the key. SIGHUP makes a daemon read the file again
    #[arg(long)]
    add: bool,
}

pub(crate) fn main(args: Args) -> Result<()> {
    Ok(if args.add { Key::add_to_file(args.file) } else { Key::create_file(args.file) }?)
}
