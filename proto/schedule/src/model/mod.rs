//! What a schedule is, and what it is made for.

mod arithmetic;
mod compression;
mod placement;
mod schedule;

pub use arithmetic::Arithmetic;
pub use placement::Placement;
pub use schedule::{Part, Schedule, Step, Value};
