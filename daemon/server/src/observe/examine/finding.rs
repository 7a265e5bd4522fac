//! Makes findings.

use std::fmt::Display;

use muster_api::v1::{Finding, finding::Level};

fn new(level: Level, subject: &str, message: impl Display, fix: impl Display) -> Finding {
    Finding { level: level.into(), subject: subject.to_owned(), message: message.to_string(), fix: fix.to_string() }
}

/// All is well.
pub fn ok(subject: &str, message: impl Display) -> Finding {
    new(Level::Ok, subject, message, "")
}

/// Jobs run, but slower or less far than they could; or something could not be checked.
pub fn warning(subject: &str, message: impl Display, fix: impl Display) -> Finding {
    new(Level::Warning, subject, message, fix)
}

/// Jobs will fail.
pub fn problem(subject: &str, message: impl Display, fix: impl Display) -> Finding {
    new(Level::Problem, subject, message, fix)
}
