//! Which algorithm runs an operation: by the cost model, by a profile, or because a user forces it.

pub(crate) mod choice;
pub(crate) mod cost;
pub(crate) mod forced;
pub mod profile;
pub(crate) mod table;
