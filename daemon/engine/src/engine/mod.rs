pub(crate) mod calls;
pub(crate) mod forecast;
pub(crate) mod refusal;
pub(crate) mod state;
pub(crate) mod status;
