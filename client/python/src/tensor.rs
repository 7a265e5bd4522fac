//! Views of PyTorch's tensors.

use std::ptr;

use muster::Dtype;
use pyo3::{intern, prelude::*, sync::PyOnceLock};

use crate::{
    error::{Result, invalid},
    item::Item,
    pin::{Borrower, Pin, Storage, number},
    strided::Axis,
    view::{Owner, Role, View},
};

/// What identifies tensors and their dtypes.
pub(crate) struct Torch {
    tensor: Py<PyAny>,
    dtypes: Vec<(Py<PyAny>, Dtype)>,
    /// Older releases have none.
    borrower: Option<Borrower>,
}

impl Torch {
    /// Torch, if `object` is a tensor. Never imports it: a program that has not done so has no tensors.
    #[inline]
    pub(crate) fn of(object: &Bound<'_, PyAny>) -> Option<&'static Torch> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        let py = object.py();
        let find = || -> PyResult<Torch> {
            use Dtype::*;
            let torch = py.import("sys")?.getattr("modules")?.get_item("torch")?;
            let floats = [("float32", F32), ("bfloat16", Bf16), ("float16", F16), ("float64", F64)];
            let signed = [("int64", I64), ("int32", I32), ("int16", I16), ("int8", I8)];
            let unsigned = [("uint8", U8), ("uint16", U16), ("uint32", U32), ("uint64", U64)];
            let others = [("bool", Bool), ("complex64", ComplexF32), ("complex128", ComplexF64)];
            let names = floats.into_iter().chain(signed).chain(unsigned).chain(others);
            let dtypes = names.filter_map(|(name, dtype)| Some((torch.getattr(name).ok()?.unbind(), dtype))).collect();
            Ok(Torch { tensor: torch.getattr("Tensor")?.unbind(), dtypes, borrower: Borrower::find(&torch).ok() })
        };
        let torch = TORCH.get_or_try_init(py, find).ok()?;
        object.is_instance(torch.tensor.bind(py)).ok()?.then_some(torch)
    }

    /// Finds and pins a tensor's elements.
    #[inline]
    pub(crate) fn view(&self, tensor: &Bound<'_, PyAny>, role: Role) -> Result<View> {
        let (py, Role { name, written }) = (tensor.py(), role);
        if !tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            return Err(invalid(name, format!("it is on {}, not on the CPU", tensor.getattr("device")?)));
        }
        let dtype = tensor.getattr(intern!(py, "dtype"))?;
        let (item, item_size) = match self.dtypes.iter().find(|(known, _)| dtype.is(known)) {
            Some(&(_, dtype)) => (Item::Number(dtype), dtype.size() as usize),
            None => (Item::Opaque(dtype.to_string()), number(tensor, intern!(py, "element_size"))?),
        };
        let maybe_complex = !matches!(item, Item::Number(dtype) if !dtype.is_complex());
        if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
            || maybe_complex && tensor.call_method0("is_conj")?.is_truthy()?
        {
            return Err(invalid(name, "its memory does not hold its values: use resolve_conj().resolve_neg()"));
        }
        let count = number(tensor, intern!(py, "numel"))?;
        let len = count.saturating_mul(item_size);
        let no_memory = || invalid(name, "it is not a dense tensor with memory of its own");
        let address = number(tensor, intern!(py, "data_ptr")).map_err(|_| no_memory())?;
        let storage = Storage::of(tensor).map_err(|_| no_memory())?;
        let axes: Option<Vec<Axis>> = if tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()? {
            None
        } else {
            let shape: Vec<usize> = tensor.getattr("shape")?.extract()?;
            let strides: Vec<isize> = tensor.call_method0("stride")?.extract()?;
            Some(
                shape.into_iter().zip(strides.iter().map(|stride| stride.saturating_mul(item_size as isize))).collect(),
            )
        };

        // The address of a wrapper, or of a tensor whose storage was freed, is its offset from null.
        let reach =
            |span: usize, &(length, stride): &Axis| span.saturating_add((length - 1).saturating_mul(stride as usize));
        let span = axes.as_ref().filter(|_| len > 0).map_or(len, |axes| axes.iter().fold(item_size, reach));
        let start = address.wrapping_sub(storage.address);
        if len > 0 && storage.address == 0 {
            return Err(no_memory());
        } else if len > 0 && start.saturating_add(span) > storage.len {
            return Err(invalid(name, format!("it reaches past the {} bytes of its storage", storage.len)));
        }
        let written = if written && len > 0 { start..start + span } else { 0..0 };
        let pin = Pin::new(tensor, count, storage, written, self.borrower.as_ref())?;
        let address = ptr::with_exposed_provenance_mut(address);
        View { address, len, item, item_size, strided: None, owner: Owner::Tensor(pin) }.along(axes, role)
    }
}
