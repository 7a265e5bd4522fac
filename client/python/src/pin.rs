//! Keeps a tensor's memory where it is while an operation uses it.
//!
//! A reference to a storage is not enough, since `resize_` and `share_memory_` free the memory under it.
//! So another storage, the keeper, takes the allocation over, and the tensor's own is left with the same
//! address, which it neither owns nor may resize. The last pin gives the allocation back.

use std::{collections::BTreeMap, mem, ops::Range};

use parking_lot::Mutex;
use pyo3::{intern, prelude::*, types::PySlice};

use crate::release::with_python;

struct Kept {
    keeper: Py<PyAny>,
    pins: usize,
    /// The bytes that the storage must have once it can grow again.
    needed: usize,
}

/// By the storage's object and its memory. No Python code runs under this lock.
static KEPT: Mutex<BTreeMap<(usize, usize), Kept>> = Mutex::new(BTreeMap::new());

/// A tensor's storage, as it was when the call began.
pub(crate) struct Storage<'py> {
    object: Bound<'py, PyAny>,
    pub(crate) address: usize,
    pub(crate) len: usize,
}

impl<'py> Storage<'py> {
    #[inline]
    pub(crate) fn of(tensor: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        let object = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let address = number(&object, intern!(py, "data_ptr"))?;
        Ok(Storage { address, len: number(&object, intern!(py, "nbytes"))?, object })
    }
}

#[inline]
pub(crate) fn number<'py>(object: &Bound<'py, PyAny>, method: &Bound<'py, pyo3::types::PyString>) -> PyResult<usize> {
    object.call_method0(method)?.extract()
}

/// What makes a storage that does not own its memory: torch's function, and the device that it is told.
pub(crate) struct Borrower {
    construct: Py<PyAny>,
    cpu: Py<PyAny>,
}

impl Borrower {
    pub(crate) fn find(torch: &Bound<'_, PyAny>) -> PyResult<Borrower> {
        torch.getattr("UntypedStorage")?.getattr("_swap_data_ptr_")?;
        let construct = torch.getattr("_C")?.getattr("_construct_storage_from_data_pointer")?.unbind();
        Ok(Borrower { construct, cpu: torch.call_method1("device", ("cpu",))?.unbind() })
    }
}

pub(crate) struct Pin {
    tensor: Py<PyAny>,
    elements: usize,
    storage: Py<PyAny>,
    address: usize,
    /// The bytes of the storage that the operation writes.
    written: Range<usize>,
    has_keeper: bool,
}

impl Pin {
    /// Without a `borrower` it only holds the storage, which is enough for `set_`.
    #[inline]
    pub(crate) fn new(
        tensor: &Bound<'_, PyAny>,
        elements: usize,
        Storage { object: storage, address, len }: Storage<'_>,
        written: Range<usize>,
        borrower: Option<&Borrower>,
    ) -> PyResult<Pin> {
        let py = tensor.py();
        let mut has_keeper = false;
        // Shared memory cannot move, and torch knows it by its allocation.
        if let Some(Borrower { construct, cpu }) = borrower
            && elements > 0
            && !storage.call_method0(intern!(py, "is_shared"))?.is_truthy()?
        {
            let keeper = construct.bind(py).call1((address, cpu, len))?;
            let mut all = KEPT.lock();
            let key = (storage.as_ptr().addr(), address);
            let kept = all.entry(key).or_insert_with(|| Kept { keeper: keeper.clone().unbind(), pins: 0, needed: 0 });
            kept.pins += 1;
            let is_first = kept.pins == 1;
            drop(all);
            if is_first && let Err(error) = storage.call_method1(intern!(py, "_swap_data_ptr_"), (&keeper,)) {
                KEPT.lock().remove(&key);
                return Err(error);
            }
            has_keeper = true;
        }
        Ok(Pin { tensor: tensor.clone().unbind(), elements, storage: storage.unbind(), address, written, has_keeper })
    }

    /// The bytes that the tensor now claims to have. torch changes its shape before it refuses to resize it.
    fn needed(&self, py: Python<'_>) -> PyResult<usize> {
        let tensor = self.tensor.bind(py);
        let elements = number(tensor, intern!(py, "numel"))?;
        if elements <= self.elements || !tensor.call_method0("untyped_storage")?.is(&self.storage) {
            return Ok(0);
        }
        let end = number(tensor, intern!(py, "storage_offset"))?.saturating_add(elements);
        let is_resized = tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?;
        Ok(if is_resized { end.saturating_mul(number(tensor, intern!(py, "element_size"))?) } else { 0 })
    }

    /// Lets the storage be resized again. The operation has ended.
    pub(crate) fn unpin(&mut self) {
        if mem::take(&mut self.has_keeper) {
            with_python(|py| self.release(py));
        }
    }

    fn release(&self, py: Python<'_>) -> PyResult<()> {
        let (storage, needed) = (self.storage.bind(py), self.needed(py).unwrap_or(0));
        let has_moved = number(storage, intern!(py, "data_ptr"))? != self.address;
        let mut all = KEPT.lock();
        let key = (storage.as_ptr().addr(), self.address);
        let Some(kept) = all.get_mut(&key) else { return Ok(()) };
        kept.pins -= 1;
        kept.needed = kept.needed.max(needed);
        let (keeper, needed) = (kept.keeper.bind(py).clone(), kept.needed);
        let last = (kept.pins == 0).then(|| all.remove(&key));
        drop(all);
        if has_moved {
            // `share_memory_` has copied the memory before the result was in it.
            let part = PySlice::new(py, self.written.start as isize, self.written.end as isize, 1);
            if !self.written.is_empty() {
                storage.get_item(&part)?.call_method1("copy_", (keeper.get_item(&part)?,))?;
            }
        } else if last.is_some() {
            storage.call_method1(intern!(py, "_swap_data_ptr_"), (keeper,))?;
            if needed > 0 && needed > number(storage, intern!(py, "nbytes"))? {
                storage.call_method1("resize_", (needed,))?;
            }
        }
        Ok(())
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.unpin();
    }
}
