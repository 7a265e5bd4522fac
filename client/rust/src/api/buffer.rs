//! The types that operations carry, and buffers of them.

use std::{
    fmt,
    marker::PhantomData,
    mem,
    ops::{Deref, DerefMut},
    ptr, slice,
    sync::Arc,
};

use half::{bf16, f16};
use muster_api::{Dtype, Result};
use muster_shm::Lease;
use num_complex::Complex;

use crate::{
    delta::pages::{LEAST_GUARDED_PAGES, page_size},
    session::{Session, pins::Pins},
};

mod sealed {
    pub trait Sealed {}
}

/// A type that operations can carry. All zero bytes are a value of each.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// Its dtype; for a [`Located`], that of the value.
    const DTYPE: Dtype;
}

/// A value with its index, for [`MinLoc`](crate::Reduction::MinLoc) and [`MaxLoc`](crate::Reduction::MaxLoc).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C, align(8))]
pub struct Located<T> {
    /// What is compared.
    pub value: T,
    /// Where it came from, in whatever terms the program likes.
    pub index: i64,
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),* $(,)?) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: Dtype = Dtype::$dtype;
        }
    )*};
    (ordered $($type:ty => $dtype:ident),* $(,)?) => {
        elements!($($type => $dtype, Located<$type> => $dtype),*);
    };
}

elements!(Complex<f32> => ComplexF32, Complex<f64> => ComplexF64);
elements!(ordered
    i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    bool => Bool, f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64,
);

/// A buffer that a non-blocking call can own: a `Vec`, a boxed slice or an [`ArenaBuffer`].
///
/// Because the [`Request`](crate::Request) owns it, nothing can free or reuse it too soon:
///
/// ```compile_fail,E0382
/// # fn too_soon(world: muster::Group) -> muster::Result<()> {
/// let mut x = vec![1.0_f32; 8];
/// let request = world.iallreduce(x, muster::Reduction::Sum)?;
/// x[0] = 2.0;
/// # Ok(()) }
/// ```
pub trait Buffer: sealed::Sealed + Send + 'static {
    /// The type of its elements.
    type Item: Element;

    /// Its elements, which stay where they are when the buffer is moved.
    fn elements(&mut self) -> &mut [Self::Item];
}

macro_rules! buffers {
    ($($type:ty),*) => {$(
        impl<T: Element> sealed::Sealed for $type {}
        impl<T: Element> Buffer for $type {
            type Item = T;

            fn elements(&mut self) -> &mut [T] {
                self
            }
        }
    )*};
}

buffers!(Vec<T>, Box<[T]>, ArenaBuffer<T>);

/// Elements in the rank's shared memory, which operations use where they lie. See [`Group::alloc`](crate::Group::alloc).
pub struct ArenaBuffer<T: Element> {
    /// Present until it is dropped.
    lease: Option<Lease>,
    pins: Arc<Pins>,
    address: u64,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> ArenaBuffer<T> {
    pub(crate) fn zeroed(Session { arena, pins, .. }: &Session, len: usize) -> Result<Self> {
        let (bytes, page) = ((len as u64).saturating_mul(mem::size_of::<T>() as u64), page_size());
        // A buffer whose pages may be protected shares none of them.
        let alignment = if bytes >= LEAST_GUARDED_PAGES * page { page } else { 1 };
        let lease = arena.lease(bytes.div_ceil(alignment).saturating_mul(alignment).saturating_add(alignment - 1))?;
        let buffer = ArenaBuffer {
            address: lease.address().next_multiple_of(alignment),
            lease: Some(lease),
            pins: pins.clone(),
            len,
            element: PhantomData,
        };
        // SAFETY: the lease holds `len` elements, and nobody else has it yet.
        unsafe { ptr::write_bytes(buffer.as_raw(), 0, len) };
        Ok(buffer)
    }

    /// The first element, aligned to 128 bytes, without borrowing any.
    pub fn as_raw(&self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.address as usize)
    }
}

impl<T: Element> Drop for ArenaBuffer<T> {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take() {
            self.pins.free(lease);
        }
    }
}

impl<T: Element> Deref for ArenaBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the lease holds `len` initialised elements, which the daemon writes only while a
        // call borrows the buffer mutably or a request owns it.
        unsafe { slice::from_raw_parts(self.as_raw(), self.len) }
    }
}

impl<T: Element> DerefMut for ArenaBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.as_raw(), self.len) }
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for ArenaBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}
