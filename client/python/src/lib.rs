//! `muster._native`: what the Python package needs from Rust. `_native.pyi` gives its types.

#![cfg(feature = "extension")]

mod array;
mod delta;
mod error;
mod group;
mod interrupt;
mod item;
mod memory;
mod operands;
mod pin;
mod queue;
mod redistribution;
mod release;
mod request;
mod signals;
mod strided;
mod tensor;
mod view;
mod watcher;

use std::{ffi::OsString, io::Write, path::PathBuf};

use pyo3::prelude::*;

/// Runs the `muster` command. `itself` is the command that starts it again.
#[pyfunction]
fn command(py: Python<'_>, itself: Vec<OsString>, args: Vec<OsString>) -> u8 {
    py.detach(|| {
        let status = muster_cli::main(itself, args);
        // Only a Rust program's own exit would do this.
        let _ = std::io::stdout().flush();
        status
    })
}

#[pyfunction]
fn default_socket() -> OsString {
    muster::default_socket().into()
}

/// Where other daemons reach the one at `socket`. Empty if it has no network port.
#[pyfunction]
fn daemon_address(py: Python<'_>, socket: PathBuf) -> error::Result<String> {
    Ok(py.detach(|| muster::daemon_address(&socket))?.unwrap_or_default())
}

/// Has the exit print a mismatch that never reached the program, and fail.
#[pyfunction]
fn fail_at_exit(mismatch: String) {
    muster::raw::fail_at_exit(muster::Error::new(muster::ErrorKind::Mismatch, mismatch));
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        command, daemon_address, default_socket,
        delta::Delta,
        fail_at_exit,
        group::{Group, join},
        memory::Memory,
        redistribution::{Axis, Distribution, Plan},
        request::Request,
        watcher::Watcher,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
