//! Direct links: connections that this daemon opens and authenticates, and then hands to a group's leader rank.
//!
//! A link is opened only when the leaders at both ends have asked for it. The daemon of the lower node dials; the
//! other confirms with one byte once its own leader has asked. Each daemon keeps the socket and the leader's replay ring
//! until the group has ended on all nodes. So a rank that exits cannot reset a connection that still carries its last
//! data, and after a reset the daemon sends again what was lost, wherever the leader is.
//!
//! Leaders may ask for several subflows to one node. Here each is a link of its own, which belongs on one route and
//! takes another while that fails.

mod links;
mod open;
mod repair;
mod socket;
mod table;

pub(crate) use self::{links::DirectLinks, open::Delivery};
