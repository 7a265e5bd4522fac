//! Checks on what C hands over.

use std::{
    ffi::{CStr, c_char, c_int},
    mem::MaybeUninit,
    ptr,
};

use client::{Compression, Dtype, Error, Reduction, Result};

use crate::status::{Status, guard};

/// Where a function puts a result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Refuses NULL.
#[inline]
pub fn present<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| Error::invalid(name, "it is NULL"))
}

/// The body of a function that stores a new handle, or NULL if there is none or `make` fails.
pub fn hand_out<T, M: Into<Option<T>>>(name: &str, out: Out<*mut T>, make: impl FnOnce() -> Result<M>) -> Status {
    guard(|| {
        let out = present(name, out)?.write(ptr::null_mut());
        if let Some(made) = make()?.into() {
            *out = Box::into_raw(Box::new(made));
        }
        Ok(())
    })
}

/// Refuses a negative number.
#[inline]
pub fn natural(name: &str, number: c_int) -> Result<u32> {
    u32::try_from(number).map_err(|_| Error::invalid(name, format!("{number} is negative")))
}

pub fn index(name: &str, number: c_int) -> Result<usize> {
    natural(name, number).map(|number| number as usize)
}

#[inline]
pub fn dtype(number: c_int) -> Result<Dtype> {
    let known = u8::try_from(number).ok().and_then(Dtype::from_repr);
    known.ok_or_else(|| Error::invalid("dtype", format!("{number} is not a muster_dtype")))
}

#[inline]
pub fn reduction(number: c_int) -> Result<Reduction> {
    let known = u8::try_from(number).ok().and_then(Reduction::from_repr);
    known.ok_or_else(|| Error::invalid("reduction", format!("{number} is not a muster_reduction")))
}

pub fn compression(number: c_int) -> Result<Option<Compression>> {
    let known = u8::try_from(number).ok().and_then(Compression::from_repr);
    let unknown = || Error::invalid("compress", format!("{number} is not a muster_compression"));
    (number != 0).then(|| known.ok_or_else(unknown)).transpose()
}

/// A C string that may be NULL. Only C makes one, so its pointer carries the header's promise.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: a string that is not NULL ends in a zero and lasts for the call.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub fn string(&self, name: &str) -> Result<String> {
        String::from_utf8(present(name, self.bytes())?.to_vec()).map_err(|_| Error::invalid(name, "it is not UTF-8"))
    }
}

/// Writes `text` and a zero.
///
/// # Safety
/// `out` is NULL or has room for `capacity` bytes.
pub unsafe fn write_text(name: &str, text: &[u8], out: *mut c_char, capacity: usize) -> Result<()> {
    let out = present(name, ptr::NonNull::new(out))?.as_ptr();
    if text.len() >= capacity {
        return Err(Error::invalid("capacity", format!("{capacity} bytes, where the {name} needs {}", text.len() + 1)));
    }
    // SAFETY: the text and its zero fit.
    unsafe {
        out.copy_from_nonoverlapping(text.as_ptr().cast(), text.len());
        out.add(text.len()).write(0);
    }
    Ok(())
}
