//! `muster daemon --check`.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use humantime::format_duration;
use muster_api::ErrorKind;
use muster_server::Settings;

use crate::{output, words::size};

pub(super) fn main(file: Option<PathBuf>, settings: Settings) -> Result<()> {
    let config = settings.clone().into_config()?;
    let address = match config.address() {
        Ok(address) => address.map(|address| address.to_string()),
        Err(error) if error.kind() == ErrorKind::Unreachable => Some("unknown until the network is up".to_owned()),
        Err(error) => return Err(error.into()),
    };
    let path = |path: Option<&Path>| path.map(|path| path.display().to_string());
    let listens: Vec<String> = config.listens().iter().map(ToString::to_string).collect();
    let drain_timeout = Some(config.drain_timeout).filter(|&limit| limit != Duration::MAX);
    let rows = [
        ("config", path(file.as_deref())),
        ("socket", path(Some(&config.socket))),
        ("key-file", path(settings.key_file.as_deref())),
        ("listen", config.key.as_ref().map(|_| listens.join(", "))),
        ("advertise", address),
        ("location", (!config.location.is_empty()).then(|| config.location.to_string())),
        ("transport", Some(format!("{:?}", config.transport).to_lowercase())),
        ("plaintext", Some(config.plaintext.to_string())),
        ("direct-links", Some(format!("{:?}", config.direct_links).to_lowercase())),
        ("threads", Some(config.threads.to_string())),
        ("profile", path(settings.profile.as_deref())),
        ("early-budget", Some(size(config.early_budget))),
        ("failure-timeout", Some(format_duration(config.failure_timeout).to_string())),
        ("drain-timeout", drain_timeout.map(|limit| format_duration(limit).to_string())),
        ("inline-limit", Some(size(config.inline_limit))),
        ("max-ranks", Some(config.max_ranks.to_string())),
        ("max-groups", Some(config.max_groups.to_string())),
        ("max-boards", Some(config.max_boards.to_string())),
        ("max-in-flight", Some(config.max_in_flight.to_string())),
        ("max-arena", Some(size(config.max_arena))),
        ("metrics", config.metrics.map(|address| address.to_string())),
        ("log-format", Some(format!("{:?}", config.log_format).to_lowercase())),
    ];
    let rows = rows.map(|(name, value)| [name.to_owned(), value.unwrap_or_else(|| "none".to_owned())]);
    output::print(output::table(["setting", "value"], rows))
}
