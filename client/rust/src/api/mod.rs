//! What programs call: groups, their operations, requests and buffers.

pub(crate) mod buffer;
pub(crate) mod collectives;
pub(crate) mod delta;
pub(crate) mod group;
mod grow;
mod handle;
pub(crate) mod job;
pub(crate) mod pending;
mod raw;
pub(crate) mod request;
mod unwaited;
