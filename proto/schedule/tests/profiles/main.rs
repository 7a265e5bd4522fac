//! Profiles as text, and the choices that they lead to.

mod choices;
mod text;

/// What the first release with profiles wrote. Every later one must read it, so it is never changed.
const VERSION_1: &str = include_str!("version-1.toml");
