//! The order in which a node serves its peers in a paced operation. A turn is one place in that order.

mod counts;
mod send_order;
mod turns;

pub(crate) use counts::CountMatrices;
pub(crate) use send_order::SendOrder;
pub(crate) use turns::Turns;
