//! How both forms of the status show a reply's fields.

use muster::status::JobFailure;
use muster_api::{Error, Kind};

pub(super) fn kind(number: i32) -> &'static str {
    u8::try_from(number).ok().and_then(Kind::from_repr).map_or("unknown", Into::into)
}

/// Text, since many JSON readers would round a 64-bit number.
pub(super) fn group(id: u64) -> String {
    format!("{id:016x}")
}

pub(super) fn seconds(milliseconds: u64) -> f64 {
    milliseconds as f64 / 1e3
}

pub(super) fn error(failure: &JobFailure) -> Error {
    failure.error.clone().unwrap_or_default().into()
}
