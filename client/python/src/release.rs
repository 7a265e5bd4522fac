//! Calling Python from a destructor.

use std::ptr;

use pyo3::{ffi, prelude::*};

/// Runs `release` with the GIL, unless the interpreter has gone.
///
/// Objects are also dropped while an exception unwinds. Python's API must not be called with one set,
/// and the interpreter expects to find it again afterwards, so it is put aside meanwhile.
pub(crate) fn with_python(release: impl FnOnce(Python<'_>) -> PyResult<()>) {
    Python::try_attach(|py| {
        let [mut kind, mut value, mut traceback] = [ptr::null_mut(); 3];
        // SAFETY: the GIL is held, and the references that this takes are given back below.
        #[allow(deprecated, reason = "its successor needs Python 3.12")]
        unsafe {
            ffi::PyErr_Fetch(&raw mut kind, &raw mut value, &raw mut traceback);
        }
        if let Err(error) = release(py) {
            error.write_unraisable(py, None);
        }
        // SAFETY: as above.
        #[allow(deprecated, reason = "its successor needs Python 3.12")]
        unsafe {
            ffi::PyErr_Restore(kind, value, traceback);
        }
    });
}

/// Lets other threads run during what may wait for the daemon, or for one of them.
pub(crate) fn without_gil(release: impl Send + FnOnce()) {
    let mut release = Some(release);
    with_python(|py| {
        py.detach(release.take().expect("it is called once"));
        Ok(())
    });
    // While the interpreter is going, no other thread can take the GIL anyway.
    if let Some(release) = release {
        release();
    }
}

pub(crate) fn drop_without_gil(value: impl Send) {
    without_gil(|| drop(value));
}
