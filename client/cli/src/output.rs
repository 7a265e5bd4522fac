//! What the command writes: results on stdout, and errors and logs on stderr.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use anyhow::{Context, Result};
use muster_server::LogFormat;
use serde::Serialize;
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

/// The reader of stdout wants no more, as `head` does.
#[derive(Debug, thiserror::Error)]
#[error("stdout is closed")]
struct Closed;

/// Writes `text` and a newline to stdout.
pub(crate) fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        outcome => outcome.context("cannot write to stdout"),
    }
}

pub(crate) fn print_json(value: &impl Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

/// Writes one line to stderr, in one piece, since ranks share it.
pub(crate) fn complain(message: impl Display) {
    let line = format!("muster: {}\n", plain(&message.to_string()));
    // There is nowhere else to report that this failed.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Reports the error that ends the command, and returns its exit code.
pub(crate) fn fail(error: anyhow::Error) -> u8 {
    if error.is::<Closed>() {
        return 0;
    }
    complain(format_args!("{error:#}"));
    1
}

/// Escapes whatever a terminal would obey and not show: controls, and changes of writing direction.
pub(crate) fn plain(text: &str) -> String {
    let mut shown = String::new();
    for letter in text.chars() {
        if letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(letter.escape_default());
        } else {
            shown.push(letter);
        }
    }
    shown
}

/// Lines up `rows` under `header`.
pub(crate) fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut lines = vec![header.map(String::from)];
    lines.extend(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let render = |line: &[String; N]| {
        let cells = line.iter().zip(widths).map(|(cell, width)| {
            let padding = width - cell.chars().count() + 2;
            cell.clone() + &" ".repeat(padding)
        });
        cells.collect::<String>().trim_end().to_owned()
    };
    lines.iter().map(render).collect::<Vec<_>>().join("\n")
}

/// Sends the logs that `MUSTER_LOG` selects to stderr.
pub(crate) fn start_logs(default: LevelFilter, format: LogFormat) -> Result<()> {
    let filter = EnvFilter::builder().with_default_directive(default.into()).with_env_var("MUSTER_LOG").from_env();
    let filter = filter.map_err(|cause| anyhow::anyhow!("invalid MUSTER_LOG: {cause}"))?;
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
    // Its own complaint about a closed stderr would panic.
    let logs = logs.log_internal_errors(false);
    let started = match format {
        LogFormat::Json => logs.json().flatten_event(true).try_init(),
        _ => logs.with_ansi(io::stderr().is_terminal()).try_init(),
    };
    started.map_err(anyhow::Error::from_boxed)
}
