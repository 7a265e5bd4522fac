//! `muster manual` and `muster completions`.

use std::{fs, io, path::PathBuf};

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

use crate::output;

/// Where each shell looks, under `/usr/share`.
const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "muster"),
    (Shell::Zsh, "zsh/vendor-completions", "_muster"),
    (Shell::Fish, "fish/vendor_completions.d", "muster.fish"),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The folder to write under, laid out as /usr/share is, such as ~/.local/share
    folder: PathBuf,
}

#[derive(clap::Args)]
pub(crate) struct Completions {
    /// The shell to write them for
    shell: Shell,
}

pub(crate) fn main(args: Args, command: &Command) -> Result<()> {
    let make = |part: &str| fs::create_dir_all(args.folder.join(part)).map(|()| args.folder.join(part));
    let write = || -> io::Result<()> {
        clap_mangen::generate_to(command.clone(), make("man/man1")?)?;
        COMPLETIONS
            .iter()
            .try_for_each(|&(shell, folder, name)| fs::write(make(folder)?.join(name), script(shell, command.clone())))
    };
    write().with_context(|| format!("cannot write under {}", args.folder.display()))
}

pub(crate) fn completions(args: Completions, command: Command) -> Result<()> {
    output::print(String::from_utf8(script(args.shell, command))?.trim_end())
}

fn script(shell: Shell, mut command: Command) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "muster", &mut script);
    script
}
