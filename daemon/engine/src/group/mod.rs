//! What one node knows of one group, and what calls, frames, notices and time do to it.
//!
//! `state` holds the parts, and `ending` decides what ends or fails. The other files each take one kind of event.

mod arrivals;
mod calls;
mod direct;
mod ending;
mod redirects;
mod state;
mod status;
mod waits;

pub(crate) use arrivals::Arrival;
pub(crate) use state::Group;
