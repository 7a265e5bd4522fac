//! What NumPy's arrays need beyond the buffer protocol.

use pyo3::{
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyMemoryView, PyWeakrefReference},
};

fn is_array(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    static ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static MODULES: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = object.py();
    if let Some(array) = ARRAY.get(py) {
        return object.is_instance(array.bind(py));
    }
    // NumPy is never imported here: a program that has not done so has no arrays.
    let modules = MODULES.import(py, "sys", "modules")?;
    match modules.get_item(intern!(py, "numpy")).and_then(|numpy| numpy.getattr("ndarray")) {
        Ok(array) => object.is_instance(ARRAY.get_or_init(py, || array.unbind()).bind(py)),
        Err(_) => Ok(false),
    }
}

/// A weak reference to the array that owns the object's memory, if one does. While there is one,
/// `resize` is refused even with `refcheck=False`. An export of the buffer does not have that effect.
#[inline]
pub(crate) fn forbid_resize(object: &Bound<'_, PyAny>) -> PyResult<Option<Py<PyWeakrefReference>>> {
    let py = object.py();
    if let Ok(view) = object.cast::<PyMemoryView>() {
        return forbid_resize(&view.getattr(intern!(py, "obj"))?);
    }
    if !is_array(object)? {
        return Ok(None);
    }
    let base = object.getattr(intern!(py, "base"))?;
    if base.is_none() { Ok(Some(PyWeakrefReference::new(object)?.unbind())) } else { forbid_resize(&base) }
}

/// The memory of an array of dates or durations, or of records with some, as items of plain bytes,
/// and the name of its dtype. The buffer protocol has no format for them.
pub(crate) fn as_bytes<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<(Bound<'py, PyAny>, String)>> {
    if !is_array(object)? {
        return Ok(None);
    }
    let dtype = object.getattr("dtype")?;
    if dtype.getattr("hasobject")?.is_truthy()? || !dtype.getattr("isnative")?.is_truthy()? {
        return Ok(None);
    }
    let bytes = format!("V{}", dtype.getattr("itemsize")?);
    Ok(Some((object.call_method1("view", (bytes,))?, dtype.to_string())))
}
