pub(crate) mod credit;
pub(crate) mod pacer;
