//! Everything between daemons: authenticated connections, and the links that carry frames over them.

pub(crate) mod direct;
pub(crate) mod link;
mod task;
pub(crate) mod transport;
