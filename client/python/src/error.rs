//! Muster's errors as Python exceptions.

use std::fmt::Display;

use pyo3::prelude::*;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// A failure of either side, so that `?` works on both.
pub(crate) enum Error {
    Muster(muster::Error),
    Python(PyErr),
}

/// Refuses the Python argument of this name.
#[cold]
pub(crate) fn invalid(argument: &str, reason: impl Display) -> Error {
    muster::Error::invalid(argument, reason).into()
}

/// A count or an index.
#[inline]
pub(crate) fn whole_number(name: &str, value: &Bound<'_, PyAny>) -> Result<usize> {
    value.extract().map_err(|_| invalid(name, format!("expected a whole number from 0 to 2**64 - 1, not {value:?}")))
}

pub(crate) fn signed_number(name: &str, value: &Bound<'_, PyAny>) -> Result<isize> {
    value.extract().map_err(|_| invalid(name, format!("expected a 64-bit whole number, not {value:?}")))
}

impl From<muster::Error> for Error {
    fn from(error: muster::Error) -> Self {
        Error::Muster(error)
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Error::Python(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            Error::Python(error) => error,
            Error::Muster(error) => Python::attach(|py| {
                let parts = (error.kind().to_string(), error.to_string(), error.ranks(), error.argument());
                let built = py.import("muster._errors").and_then(|errors| errors.call_method1("build", parts));
                built.map_or_else(|failure| failure, PyErr::from_value)
            }),
        }
    }
}
