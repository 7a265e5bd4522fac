//! What programs call: groups, their operations, requests and buffers.

pub(crate) mod buffer;
pub(crate) mod collectives;
pub(crate) mod group;
pub(crate) mod request;
