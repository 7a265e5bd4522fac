//! The memory of one buffer or tensor, as bytes that lie back to back.

use std::{ffi::CStr, slice};

use pyo3::{ffi, prelude::*, types::PyWeakrefReference};

use crate::{
    array,
    error::{Result, invalid},
    item::Item,
    pin::Pin,
    release::with_python,
    strided::{Axis, Strided},
};

/// The argument that a view is taken of.
#[derive(Clone, Copy)]
pub(crate) struct Role {
    pub(crate) name: &'static str,
    pub(crate) written: bool,
}

pub(crate) struct View {
    pub(crate) address: *mut u8,
    pub(crate) len: usize,
    pub(crate) item: Item,
    pub(crate) item_size: usize,
    /// Present if `address` is that of a copy.
    pub(crate) strided: Option<Box<Strided>>,
    pub(crate) owner: Owner,
}

// SAFETY: the pointers are into memory that `owner` or `strided` keeps, on whichever thread.
unsafe impl Send for View {}

#[expect(dead_code, reason = "held for the memory that they keep")]
pub(crate) enum Owner {
    Buffer(Export, Option<Py<PyWeakrefReference>>),
    Tensor(Pin),
}

/// Boxed, since an exporter may point one field at another. pyo3's own refuses arrays of no dimensions.
pub(crate) struct Export(Box<ffi::Py_buffer>);

impl Drop for Export {
    fn drop(&mut self) {
        with_python(|_| {
            // SAFETY: the buffer was filled by `PyObject_GetBuffer`, and is released once.
            unsafe { ffi::PyBuffer_Release(&mut *self.0) };
            Ok(())
        });
    }
}

impl View {
    #[inline]
    pub(crate) fn of_buffer(object: &Bound<'_, PyAny>, role: Role) -> Result<View> {
        let mut raw = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is alive, and the GIL is held.
        if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *raw, ffi::PyBUF_RECORDS_RO) } != 0 {
            let refusal = PyErr::fetch(object.py());
            let (bytes, dtype) = array::as_bytes(object)?.ok_or_else(|| invalid(role.name, refusal))?;
            return Ok(View { item: Item::Opaque(dtype), ..View::of_buffer(&bytes, role)? });
        }
        let export = Export(raw);
        let raw = &*export.0;
        if role.written && raw.readonly != 0 {
            return Err(invalid(role.name, "it is read-only, but the result goes there"));
        }
        // SAFETY: a format is a C string that lives as long as the export.
        let format = if raw.format.is_null() { c"B" } else { unsafe { CStr::from_ptr(raw.format) } };
        let item_size = raw.itemsize as usize;
        let item = Item::parse(&format.to_string_lossy(), item_size).map_err(|reason| invalid(role.name, reason))?;
        // SAFETY: the export is valid. One that is not contiguous has a length and a stride for each dimension.
        let axes = unsafe {
            (ffi::PyBuffer_IsContiguous(raw, b'C' as _) == 0).then(|| {
                let [shape, strides] = [raw.shape, raw.strides].map(|at| slice::from_raw_parts(at, raw.ndim as usize));
                shape.iter().zip(strides).map(|(&length, &stride)| (length as usize, stride)).collect()
            })
        };
        let (address, len) = (raw.buf.cast(), raw.len as usize);
        let owner = Owner::Buffer(export, array::forbid_resize(object)?);
        View { address, len, item, item_size, strided: None, owner }.along(axes, role)
    }

    /// Moves the view to a packed copy, if the items lie along `axes`.
    #[inline]
    pub(crate) fn along(mut self, axes: Option<Vec<Axis>>, role: Role) -> Result<View> {
        let Some(axes) = axes.filter(|_| self.len > 0) else { return Ok(self) };
        let mut strided = Box::new(Strided::new(self.address, axes, self.item_size, self.len)?);
        if role.written && strided.repeats() {
            return Err(invalid(role.name, "some of its elements share memory, but the result goes there"));
        }
        self.address = strided.address();
        self.strided = Some(strided);
        Ok(self)
    }

    /// Fills the copy, if the view is of one. Needs no GIL.
    #[inline]
    pub(crate) fn pack(&mut self) {
        if let Some(strided) = &mut self.strided {
            // SAFETY: the view keeps its array alive.
            unsafe { strided.pack() }
        }
    }

    /// Lets a tensor be resized again. The operation has ended.
    pub(crate) fn unpin(&mut self) {
        if let Owner::Tensor(pin) = &mut self.owner {
            pin.unpin();
        }
    }

    /// Moves the view to a copy, unless it is one already.
    pub(crate) fn copied(self, role: Role) -> Result<View> {
        let axis = (self.len / self.item_size.max(1), self.item_size as isize);
        let axes = self.strided.is_none().then(|| vec![axis]);
        self.along(axes, role)
    }
}
