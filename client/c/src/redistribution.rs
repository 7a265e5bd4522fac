//! `muster_axis`, `muster_distribution` and `muster_plan`, which are opaque so that they can grow.

use std::{
    ffi::{c_int, c_void},
    ptr::{self, NonNull},
    slice,
};

use client::{
    Error, Result,
    redistribution::{Axis, Distribution, Order, RawPlan},
};

use crate::{
    argument::{self, Out, hand_out, index, present},
    group::{Group, muster_count_refusal, read_ranks},
    options::IdleCallback,
    status::{Status, guard},
};

pub struct Plan {
    client: RawPlan,
    element_size: usize,
    idle: IdleCallback,
}

fn order(number: c_int) -> Result<Order> {
    match number {
        1 => Ok(Order::RowMajor),
        2 => Ok(Order::ColumnMajor),
        _ => Err(Error::invalid("order", format!("{number} is not a muster_order"))),
    }
}

fn change<T: Clone>(name: &str, handle: Option<&mut T>, how: impl FnOnce(T) -> Result<T>) -> Status {
    guard(|| {
        let handle = present(name, handle)?;
        *handle = how(handle.clone())?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn muster_axis_block(length: u64, parts: c_int, axis: Out<*mut Axis>) -> Status {
    hand_out("axis", axis, || Ok(Axis::block(length as usize, index("parts", parts)?)))
}

#[unsafe(no_mangle)]
extern "C" fn muster_axis_cyclic(length: u64, parts: c_int, block: u64, axis: Out<*mut Axis>) -> Status {
    hand_out("axis", axis, || Ok(Axis::cyclic(length as usize, index("parts", parts)?, block as usize)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn muster_axis_irregular(counts: Option<NonNull<u64>>, parts: c_int, axis: Out<*mut Axis>) -> Status {
    hand_out("axis", axis, || {
        // SAFETY: the caller lists a count for each part.
        let counts = unsafe { slice::from_raw_parts(present("counts", counts)?.as_ptr(), index("parts", parts)?) };
        Ok(Axis::irregular(counts.iter().map(|&count| count as usize).collect::<Vec<_>>()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn muster_axis_set_first(axis: Option<&mut Axis>, part: c_int) -> Status {
    change("axis", axis, |axis| Ok(axis.first(index("first", part)?)))
}

#[unsafe(no_mangle)]
extern "C" fn muster_axis_set_subscript(axis: Option<&mut Axis>, stride: i64, offset: i64, count: u64) -> Status {
    change("axis", axis, |axis| Ok(axis.subscript(stride as isize, offset as isize, count as usize)))
}

#[unsafe(no_mangle)]
extern "C" fn muster_axis_free(_: Option<Box<Axis>>) {}

#[unsafe(no_mangle)]
extern "C" fn muster_distribution_vector(axis: Option<&Axis>, distribution: Out<*mut Distribution>) -> Status {
    hand_out("distribution", distribution, || Ok(Distribution::vector(present("axis", axis)?.clone())))
}

#[unsafe(no_mangle)]
extern "C" fn muster_distribution_matrix(
    rows: Option<&Axis>,
    columns: Option<&Axis>,
    distribution: Out<*mut Distribution>,
) -> Status {
    hand_out("distribution", distribution, || {
        Ok(Distribution::matrix(present("rows", rows)?.clone(), present("columns", columns)?.clone()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn muster_distribution_scalapack(
    descriptor: Option<&[c_int; 9]>,
    grid_rows: c_int,
    grid_columns: c_int,
    distribution: Out<*mut Distribution>,
) -> Status {
    hand_out("distribution", distribution, || {
        let (rows, columns) = (index("grid_rows", grid_rows)?, index("grid_columns", grid_columns)?);
        Distribution::scalapack(present("descriptor", descriptor)?, rows, columns)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn muster_distribution_set_ranks(
    distribution: Option<&mut Distribution>,
    ranks: *const c_int,
    count: c_int,
) -> Status {
    // SAFETY: the caller lists `count` ranks.
    change("distribution", distribution, |distribution| Ok(distribution.ranks(unsafe { read_ranks(ranks, count) }?)))
}

#[unsafe(no_mangle)]
extern "C" fn muster_distribution_set_grid(distribution: Option<&mut Distribution>, number: c_int) -> Status {
    change("distribution", distribution, |distribution| Ok(distribution.grid(order(number)?)))
}

#[unsafe(no_mangle)]
extern "C" fn muster_distribution_set_storage(distribution: Option<&mut Distribution>, number: c_int) -> Status {
    change("distribution", distribution, |distribution| Ok(distribution.storage(order(number)?)))
}

#[unsafe(no_mangle)]
extern "C" fn muster_distribution_set_leading(distribution: Option<&mut Distribution>, leading: u64) -> Status {
    change("distribution", distribution, |distribution| Ok(distribution.leading(leading as usize)))
}

#[unsafe(no_mangle)]
extern "C" fn muster_distribution_free(_: Option<Box<Distribution>>) {}

/// Writes what `ask` says about a rank's share.
fn answer<T>(
    distribution: Option<&Distribution>,
    rank: c_int,
    (name, out): (&str, Out<T>),
    ask: impl FnOnce(&Distribution, usize) -> Result<T>,
) -> Status {
    guard(|| {
        present(name, out)?.write(ask(present("distribution", distribution)?, index("rank", rank)?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn muster_local_count(distribution: Option<&Distribution>, rank: c_int, count: Out<u64>) -> Status {
    answer(distribution, rank, ("count", count), |distribution, rank| Ok(distribution.local_len(rank)? as u64))
}

#[unsafe(no_mangle)]
extern "C" fn muster_local_shape(distribution: Option<&Distribution>, rank: c_int, shape: Out<[u64; 2]>) -> Status {
    answer(distribution, rank, ("shape", shape), |distribution, rank| {
        Ok(distribution.local_shape(rank)?.map(|length| length as u64))
    })
}

#[unsafe(no_mangle)]
extern "C" fn muster_global_index(
    distribution: Option<&Distribution>,
    rank: c_int,
    row: u64,
    column: u64,
    index: Out<[u64; 2]>,
) -> Status {
    answer(distribution, rank, ("index", index), |distribution, rank| {
        Ok(distribution.global_index(rank, [row as usize, column as usize])?.map(|index| index as u64))
    })
}

fn plan(group: Option<&Group>, from: Option<&Distribution>, to: Option<&Distribution>, dtype: c_int) -> Result<Plan> {
    let (group, dtype) = (present("group", group)?, argument::dtype(dtype)?);
    let element_size = dtype.size() as usize;
    let client = RawPlan::new(&group.client, present("to", to)?, present("from", from)?, dtype, element_size)?;
    Ok(Plan { client, element_size, idle: group.idle })
}

impl Plan {
    /// # Safety
    /// Each buffer is NULL, or as long as its distribution says.
    unsafe fn run(&mut self, input: *const c_void, output: *mut c_void) -> Result<()> {
        // C does not say how long a buffer is, so only NULL can be too short.
        let bytes = |is_null, count: usize| if is_null { 0 } else { count.saturating_mul(self.element_size) };
        let input = ptr::slice_from_raw_parts(input.cast(), bytes(input.is_null(), self.client.input_len()));
        let output = ptr::slice_from_raw_parts_mut(output.cast(), bytes(output.is_null(), self.client.output_len()));
        // SAFETY: the caller's promise.
        self.idle.during(|idle| unsafe { self.client.run(output, input, idle) })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn muster_redistribute(
    group: Option<&Group>,
    input: *const c_void,
    from: Option<&Distribution>,
    output: *mut c_void,
    to: Option<&Distribution>,
    dtype: c_int,
) -> Status {
    // SAFETY: the header's promises.
    guard(|| unsafe { plan(group, from, to, dtype).inspect_err(|_| muster_count_refusal(group))?.run(input, output) })
}

#[unsafe(no_mangle)]
extern "C" fn muster_plan_redistribute(
    group: Option<&Group>,
    from: Option<&Distribution>,
    to: Option<&Distribution>,
    dtype: c_int,
    out: Out<*mut Plan>,
) -> Status {
    hand_out("plan", out, || plan(group, from, to, dtype))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn muster_plan_run(plan: Option<&mut Plan>, input: *const c_void, output: *mut c_void) -> Status {
    // SAFETY: the header's promises.
    guard(|| unsafe { present("plan", plan)?.run(input, output) })
}

#[unsafe(no_mangle)]
extern "C" fn muster_plan_free(plan: Option<Box<Plan>>) {
    guard(|| {
        drop(plan);
        Ok(())
    });
}
