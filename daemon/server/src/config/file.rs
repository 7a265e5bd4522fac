//! Reads a config file or a profile, and says where it is wrong.

use std::collections::BTreeMap;
use std::path::Path;

use muster_api::human::{self, toml::Scalar};
use muster_api::{Error, Result};
use muster_schedule::profile::{self, Profile};
use toml::{Spanned, Value};

/// Far more than every setting with its comments, so that naming a huge file fails quickly.
const MAX_BYTES: usize = 1 << 20;

/// The one key that may have a list, which its flag takes with commas.
const LISTED: &str = "listen";

fn as_text(key: &str, value: Value) -> Result<String, String> {
    let values = match value {
        Value::Array(values) if key == LISTED => values,
        value => vec![value],
    };
    let text = |value: Value| value.try_into().map(|Scalar(text)| text).map_err(|error| error.message().to_owned());
    Ok(values.into_iter().map(text).collect::<Result<Vec<_>, _>>()?.join(","))
}

/// Hands each key of the file, which must be one of `known`, to `take` with its value.
pub(super) fn read(path: &Path, known: &[&str], mut take: impl FnMut(&str, &str) -> Result<(), String>) -> Result<()> {
    let text = human::read_text(path, MAX_BYTES)
        .map_err(|cause| Error::system(&format!("read the config file {}", path.display()), cause))?;
    let refuse = |reason| Error::invalid("config", format!("{}, {reason}", path.display()));
    let entries: BTreeMap<Spanned<String>, Value> = human::toml::parse(&text).map_err(refuse)?;
    for (key, value) in entries {
        let (span, key) = (key.span(), key.into_inner());
        let taken = as_text(&key, value).and_then(|value| {
            if known.contains(&key.as_str()) {
                return take(&key, &value).map_err(|cause| format!("{key}: {cause}"));
            }
            let nearest = known.iter().max_by(|a, b| strsim::jaro(&key, a).total_cmp(&strsim::jaro(&key, b)));
            Err(format!("unknown key `{}`; the nearest is `{}`", key.escape_debug(), nearest.unwrap_or(&"")))
        });
        taken.map_err(|reason| refuse(human::toml::at_line(&text, span, reason)))?;
    }
    Ok(())
}

/// Reads and checks the profile that `muster tune` wrote.
pub fn read_profile(path: &Path) -> Result<Profile> {
    let text = human::read_text(path, profile::MAX_BYTES)
        .map_err(|cause| Error::system(&format!("read the profile {}", path.display()), cause))?;
    text.parse().map_err(|refusal| Error::invalid("profile", format!("{}: {refusal}", path.display())))
}
