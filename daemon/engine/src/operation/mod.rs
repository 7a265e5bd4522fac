pub(crate) mod paced;
pub(crate) mod plan;
pub(crate) mod state;
