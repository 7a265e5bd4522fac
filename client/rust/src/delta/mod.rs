//! The machinery of delta calls: operations that start before their input exists, and whose output is used before it is
//! whole.

pub(crate) mod faults;
mod increment;
pub(crate) mod marking;
pub(crate) mod pages;
