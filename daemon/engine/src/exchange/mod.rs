pub(crate) mod counts;
pub(crate) mod send_order;
pub(crate) mod turns;
