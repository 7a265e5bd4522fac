//! Distributions of an array over ranks, and plans that move it from one to another.

use std::ptr;

use muster::redistribution::{self, Order, RawPlan};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::{
    error::{Result, invalid, signed_number, whole_number},
    group::Group,
    item::Item,
    operands::{Argument, carrier, view_of},
    release::drop_without_gil,
    signals::{answering_signals, lock_interruptibly},
    view::{Role, View},
};

type Value<'a, 'py> = &'a Bound<'py, PyAny>;

fn whole_numbers(name: &str, values: Value) -> Result<Vec<usize>> {
    let values = values.try_iter().map_err(|_| invalid(name, format!("expected whole numbers, not {values:?}")))?;
    values.map(|value| whole_number(name, &value?)).collect()
}

fn order(name: &str, value: Value) -> Result<Order> {
    match value.extract::<&str>() {
        Ok("C") => Ok(Order::RowMajor),
        Ok("F") => Ok(Order::ColumnMajor),
        _ => Err(invalid(name, format!(r#"expected "C" for row-major or "F" for column-major, not {value:?}"#))),
    }
}

#[pyclass(frozen, module = "muster._native")]
pub(crate) struct Axis(redistribution::Axis);

#[pymethods]
impl Axis {
    #[staticmethod]
    fn block(length: Value, parts: Value) -> Result<Axis> {
        Ok(Axis(redistribution::Axis::block(whole_number("length", length)?, whole_number("parts", parts)?)))
    }

    #[staticmethod]
    fn cyclic(length: Value, parts: Value, block: Value) -> Result<Axis> {
        let (length, parts) = (whole_number("length", length)?, whole_number("parts", parts)?);
        Ok(Axis(redistribution::Axis::cyclic(length, parts, whole_number("block", block)?)))
    }

    #[staticmethod]
    fn irregular(counts: Value) -> Result<Axis> {
        Ok(Axis(redistribution::Axis::irregular(whole_numbers("counts", counts)?)))
    }

    fn first(&self, part: Value) -> Result<Axis> {
        Ok(Axis(self.0.clone().first(whole_number("first", part)?)))
    }

    fn subscript(&self, stride: Value, offset: Value, count: Value) -> Result<Axis> {
        let (stride, offset) = (signed_number("subscript", stride)?, signed_number("subscript", offset)?);
        Ok(Axis(self.0.clone().subscript(stride, offset, whole_number("subscript", count)?)))
    }
}

#[pyclass(frozen, module = "muster._native")]
pub(crate) struct Distribution(redistribution::Distribution);

#[pymethods]
impl Distribution {
    #[new]
    fn new(
        rows: &Axis,
        columns: Option<&Axis>,
        ranks: Argument,
        grid: Value,
        storage: Value,
        leading: Argument,
    ) -> Result<Distribution> {
        let mut whole = match columns {
            Some(columns) => redistribution::Distribution::matrix(rows.0.clone(), columns.0.clone()),
            None => redistribution::Distribution::vector(rows.0.clone()),
        };
        whole = whole.grid(order("grid", grid)?).storage(order("order", storage)?);
        if let Some(ranks) = ranks {
            whole = whole.ranks(whole_numbers("ranks", ranks)?);
        }
        if let Some(leading) = leading {
            whole = whole.leading(whole_number("leading", leading)?);
        }
        Ok(Distribution(whole))
    }

    fn local_shape(&self, rank: Value) -> Result<(usize, usize)> {
        Ok(self.0.local_shape(whole_number("rank", rank)?)?.into())
    }

    /// The whole array's index of each of the rank's rows or else of each of its columns.
    fn indices(&self, rank: usize, of_columns: bool) -> Result<Vec<usize>> {
        let dimension = usize::from(of_columns);
        let global = |index| self.0.global_index(rank, [[index, 0], [0, index]][dimension]).map(|at| at[dimension]);
        Ok((0..self.0.local_shape(rank)?[dimension]).map(global).collect::<muster::Result<_>>()?)
    }
}

#[pyclass(frozen, module = "muster._native")]
pub(crate) struct Plan {
    /// Present until dropped.
    raw: Mutex<Option<RawPlan>>,
    group: Py<Group>,
    item: (Item, usize),
    /// The fewest elements in the output, and in the input.
    needed: [usize; 2],
}

const X: Role = Role { name: "x", written: false };
const OUT: Role = Role { name: "out", written: true };

impl Plan {
    fn view(&self, buffer: Argument, role: Role, needed: usize) -> Result<Option<View>> {
        let view = buffer.map(|buffer| view_of(buffer, role)).transpose()?;
        if let Some(view) = view.as_ref().filter(|view| (&view.item, view.item_size) != (&self.item.0, self.item.1)) {
            return Err(invalid(role.name, format!("its dtype is {}, but the plan's is {}", view.item, self.item.0)));
        }
        let held = view.as_ref().and_then(|view| view.len.checked_div(view.item_size)).unwrap_or(0);
        if held < needed {
            return Err(invalid(role.name, format!("it holds {held} elements, but this rank's part has {needed}")));
        }
        Ok(view)
    }
}

#[pymethods]
impl Plan {
    /// Plans for buffers of the dtype of `like`, which the caller knows as `name`.
    #[new]
    fn new(
        py: Python<'_>,
        group: Py<Group>,
        target: &Distribution,
        source: &Distribution,
        like: Value,
        name: &str,
    ) -> Result<Plan> {
        let name = [X.name, OUT.name].into_iter().find(|&known| known == name).unwrap_or("dtype");
        let like = view_of(like, Role { name, ..X })?;
        let ((dtype, _), size) = (carrier(&like, name, None)?, like.item_size);
        let raw = py.detach(|| RawPlan::new(&group.get().get()?, &target.0, &source.0, dtype, size))?;
        let needed = [raw.output_len(), raw.input_len()];
        Ok(Plan { raw: Mutex::new(Some(raw)), group, item: (like.item.clone(), size), needed })
    }

    fn run(&self, py: Python<'_>, out: Argument, x: Argument) -> Result<()> {
        let views = || -> Result<_> { Ok([self.view(out, OUT, self.needed[0])?, self.view(x, X, self.needed[1])?]) };
        let mut views = views().inspect_err(|_| self.group.get().count_refusal(py))?;
        answering_signals(py, self, |idle| {
            let mut raw = lock_interruptibly(&self.raw, idle)?;
            // An output is packed too, since a subscript leaves some of it alone.
            views.iter_mut().flatten().for_each(View::pack);
            let [output, input] = views.each_ref().map(|view| {
                let (address, len) = view.as_ref().map_or((ptr::null_mut(), 0), |view| (view.address, view.len));
                ptr::slice_from_raw_parts_mut(address, len)
            });
            // SAFETY: the views keep their buffers, and the output's was found writable.
            unsafe {
                raw.as_mut().expect("only dropping empties a plan").run(output, input, Some(idle))?;
                views[0].iter_mut().filter_map(|view| view.strided.as_mut()).for_each(|strided| strided.unpack());
            }
            Ok(())
        })
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        // It may hold the last of its group, and leaving waits for the daemon.
        drop_without_gil(self.raw.get_mut().take());
    }
}
