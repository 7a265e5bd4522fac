//! `muster manual` and `muster completions`.

use std::{collections::HashSet, fs, io, path::PathBuf};

use anyhow::{Context, Result};
use clap::{Arg, Command};
use clap_complete::Shell;

use crate::output;

/// Where each shell looks, under `/usr/share`.
const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "muster"),
    (Shell::Zsh, "zsh/vendor-completions", "_muster"),
    (Shell::Fish, "fish/vendor_completions.d", "muster.fish"),
];

const PREFACE: &str = "\
# Commands and settings

`muster manual --markdown` generates this page. `muster COMMAND --help` adds each command's methods, signals and JSON.
The flags of `muster daemon` from `--socket` on are its [settings](configuration.md). Sizes are binary. The exit code is
2 for a command line that cannot be parsed, and 1 for other failures.";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The folder to write under, laid out as /usr/share is, such as ~/.local/share
    #[arg(required_unless_present = "markdown")]
    folder: Option<PathBuf>,
    /// Print the reference of all commands and flags instead
    #[arg(long, conflicts_with = "folder")]
    markdown: bool,
}

#[derive(clap::Args)]
pub(crate) struct Completions {
    /// The shell to write them for
    shell: Shell,
}

pub(crate) fn main(args: Args, command: &Command) -> Result<()> {
    let Some(root) = args.folder else {
        let mut page = vec![PREFACE.to_owned()];
        describe(command, "muster", &mut page, &mut HashSet::new());
        return output::print(page.join("\n\n"));
    };
    let make = |part: &str| fs::create_dir_all(root.join(part)).map(|()| root.join(part));
    let write = || -> io::Result<()> {
        clap_mangen::generate_to(command.clone(), make("man/man1")?)?;
        COMPLETIONS
            .iter()
            .try_for_each(|&(shell, folder, name)| fs::write(make(folder)?.join(name), script(shell, command.clone())))
    };
    write().with_context(|| format!("cannot write under {}", root.display()))
}

/// Adds a section for each subcommand. A flag that an earlier one has described in the same words is only named.
fn describe(parent: &Command, path: &str, page: &mut Vec<String>, described: &mut HashSet<String>) {
    for command in parent.get_subcommands() {
        let path = format!("{path} {}", command.get_name());
        let (mut items, mut repeated) = (Vec::new(), Vec::new());
        for arg in command.get_arguments().filter(|arg| !arg.is_hide_set()) {
            let item = item(arg);
            match arg.get_long() {
                Some(long) if !described.insert(item.clone()) => repeated.push(format!("`--{long}`")),
                _ => items.push(item),
            }
        }
        items.extend((!repeated.is_empty()).then(|| format!("- As above: {}", repeated.join(", "))));
        page.push(format!("## {path}\n\n{}.\n\n{}", command.get_about().unwrap_or_default(), items.join("\n")));
        describe(command, &path, page, described);
    }
}

fn item(arg: &Arg) -> String {
    let choices = arg.get_possible_values().into_iter().filter(|choice| !choice.is_hide_set());
    let choices: Vec<String> = choices.map(|choice| choice.get_name().to_owned()).collect();
    let value = match arg.get_value_names() {
        _ if !choices.is_empty() && !arg.is_hide_possible_values_set() => choices.join("|"),
        Some([name, ..]) => name.to_string(),
        _ => arg.get_id().as_str().to_uppercase(),
    };
    let short = arg.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
    let usage = match arg.get_long() {
        None => value,
        Some(long) if arg.is_require_equals_set() => format!("{short}--{long}[={value}]"),
        Some(long) if arg.get_action().takes_values() => format!("{short}--{long} {value}"),
        Some(long) => format!("{short}--{long}"),
    };
    let default = arg.get_default_values().first().map(|value| format!(" [default: {}]", value.display()));
    let variable = arg.get_env().map(|name| format!(" [variable: {}]", name.display()));
    let help = arg.get_help().unwrap_or_default();
    format!("- `{usage}`: {help}{}{}", default.unwrap_or_default(), variable.unwrap_or_default())
}

pub(crate) fn completions(args: Completions, command: Command) -> Result<()> {
    output::print(String::from_utf8(script(args.shell, command))?.trim_end())
}

fn script(shell: Shell, mut command: Command) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "muster", &mut script);
    script
}
