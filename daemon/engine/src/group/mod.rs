pub(crate) mod arrivals;
pub(crate) mod ending;
pub(crate) mod state;
pub(crate) mod waits;
