//! Moves an array from one distribution over the ranks to another.
//!
//! Describe the two, and Muster works out who sends what, packs, exchanges and unpacks.
//!
//! ```no_run
//! use muster::redistribution::{Axis, Distribution, Plan};
//!
//! # fn main() -> muster::Result<()> {
//! let world = muster::init()?;
//! let from = Distribution::vector(Axis::block(1000, world.size()));
//! let to = Distribution::vector(Axis::cyclic(1000, world.size(), 8));
//! let input = vec![1.0_f64; from.local_len(world.rank())?];
//! let mut output = vec![0.0; to.local_len(world.rank())?];
//! world.redistribute(&mut output, &to, &input, &from)?;
//!
//! // A plan keeps its patterns and its shared memory from one run to the next.
//! let mut plan = Plan::new(&world, &to, &from)?;
//! for _ in 0..10 {
//!     plan.run(&mut output, &input)?;
//! }
//! # Ok(()) }
//! ```

mod axis;
mod copy;
mod distribution;
mod fingerprint;
mod pairing;
mod pattern;
mod plan;
mod routes;
#[cfg(test)]
mod tests;

use muster_api::Result;
use std::{marker::PhantomData, mem, ptr};

pub use axis::Axis;
pub use distribution::{Distribution, Order};
pub use plan::RawPlan;

use crate::api::{buffer::Element, group::Group};

/// A redistribution of elements `T`, planned once to be run many times.
#[derive(Debug)]
pub struct Plan<T> {
    raw: RawPlan,
    element: PhantomData<T>,
}

impl<T: Element> Plan<T> {
    /// Checks the two distributions and works out this rank's share. It sends nothing and waits for nobody.
    pub fn new(group: &Group, to: &Distribution, from: &Distribution) -> Result<Self> {
        Ok(Plan { raw: RawPlan::new(group, to, from, T::DTYPE, mem::size_of::<T>())?, element: PhantomData })
    }

    /// A collective of the whole group, ranks that hold nothing included. Elements of `output` that
    /// the subscripts leave out, and its padding, stay as they were.
    ///
    /// If the ranks' plans differ, it fails with [`Mismatch`](crate::ErrorKind::Mismatch) and writes nothing.
    pub fn run(&mut self, output: &mut [T], input: &[T]) -> Result<()> {
        let input = ptr::slice_from_raw_parts(input.as_ptr().cast(), mem::size_of_val(input));
        let output = ptr::slice_from_raw_parts_mut(output.as_mut_ptr().cast(), mem::size_of_val(output));
        // SAFETY: both slices are borrowed until it returns, the output exclusively.
        unsafe { self.raw.run(output, input, None) }
    }
}

impl Group {
    /// Moves an array whose share here is `input`, distributed as `from`, so that it is distributed
    /// as `to` with `output` as the share here. It makes a [`Plan`] and runs it once.
    pub fn redistribute<T: Element>(
        &self,
        output: &mut [T],
        to: &Distribution,
        input: &[T],
        from: &Distribution,
    ) -> Result<()> {
        Plan::new(self, to, from).inspect_err(|_| self.count_refusal())?.run(output, input)
    }
}
