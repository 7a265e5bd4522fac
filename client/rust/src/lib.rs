//! Collective operations through the Muster daemon.
//!
//! ```no_run
//! use muster::Reduction;
//!
//! # fn main() -> muster::Result<()> {
//! let world = muster::init()?;
//! let mut x = vec![world.rank() as f32; 1024];
//! world.allreduce(&mut x, Reduction::Sum)?;
//!
//! // A non-blocking call owns its buffer until it is done. The daemon needs nothing more from us.
//! let request = world.iallreduce(x, Reduction::Max)?;
//! let x = request.wait()?;
//! world.close()
//! # }
//! ```
//!
//! Start the program with `muster run -n 4 -- PROGRAM`, or under torchrun, mpirun or Slurm on
//! nodes that run `muster daemon`.
//!
//! Every rank of a [`Group`] makes the same collective calls in the same order; blocking and
//! non-blocking calls match each other. Any slice will do as a buffer. One from [`Group::alloc`]
//! lies in shared memory already, and is not copied. A [`Delta`] call starts before its data exists,
//! so that computing and sending overlap.

mod api;
mod delta;
mod errors;
mod path;
pub mod redistribution;
mod session;
mod staging;
mod trace;
mod wait;

pub use api::buffer::{ArenaBuffer, Buffer, Element, Located};
pub use api::collectives::Layout;
pub use api::delta::typed::Delta;
pub use api::group::Group;
pub use api::request::{Failed, Request};
pub use half::{bf16, f16};
pub use muster_api::{Compression, Dtype, Error, ErrorKind, Kind, Received, Reduction, Result};
pub use num_complex::Complex;
pub use session::connection::{daemon_address, daemon_status};
pub use session::options::{Options, Way, default_socket};

/// Untyped calls on raw memory, for bindings to other languages. See [`Group::run`] and [`Group::post`].
pub mod raw {
    pub use muster_api::{ANY, Call, Side};

    pub use crate::{
        api::{group::ForeignCall, job::fail_at_exit, pending::Pending},
        wait::{Idle, idle_within},
    };
}

/// What [`daemon_status`] returns.
pub mod status {
    pub use muster_api::v1::{
        JobFailure, JobStatus, LateRank, LinkStatus, OperationStatus, PastOperation, SilentNode, StatusReply, Traffic,
    };
}

/// Joins the job that the environment describes, and returns the group of all its ranks.
///
/// It returns when every rank has joined. [`Options::from_env`] lists the variables.
pub fn init() -> Result<Group> {
    Options::from_env()?.join()
}
