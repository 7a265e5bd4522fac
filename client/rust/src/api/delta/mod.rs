//! What a delta call offers the program: marks, brackets, and a typed face on both.

mod brackets;
mod marks;
pub(crate) mod typed;
