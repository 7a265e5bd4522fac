//! Trees, meshes and patterns over numbered places. They know nothing of operations or costs.

pub(crate) mod alpha;
pub(crate) mod domain;
pub(crate) mod double;
pub(crate) mod mesh;
pub(crate) mod nested;
pub(crate) mod pattern;
pub(crate) mod spanning;
pub(crate) mod tree;
