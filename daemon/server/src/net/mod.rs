//! Everything between daemons: authenticated connections, and the links that carry frames over them.

pub(crate) mod direct;
pub(crate) mod link;
pub(crate) mod transport;
