//! Each operation's arguments as a raw call, in a blocking, a non-blocking and perhaps a delta function.

use std::{
    ffi::{c_int, c_void},
    ptr, slice,
};

use client::{
    Dtype, Kind, Result,
    raw::{ANY, Call, Side},
};

use crate::{
    argument::{self, Out, natural, present},
    group::Group,
    request::{Received, Request, describe},
    status::{Status, guard},
};

/// A buffer. C does not say how long it is, so only NULL can be too short.
type Data = *const c_void;

#[inline]
fn side<'a>(data: Data) -> Side<'a> {
    if data.is_null() { Side::new(ptr::dangling::<u128>().cast(), 0) } else { Side::new(data.cast(), usize::MAX) }
}

/// Counts or displacements. Only C makes one, so its pointer carries the header's promise.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct List(*const u64);

impl List {
    const NONE: List = List(ptr::null());

    fn of(self, group: &Group) -> &[u64] {
        // SAFETY: a list that the rank needs is NULL, or has an entry for each rank and lasts for the call.
        if self.0.is_null() { &[] } else { unsafe { slice::from_raw_parts(self.0, group.client.size()) } }
    }
}

fn listed(group: &Group, data: Data, counts: List, displacements: List) -> Side<'_> {
    Side { counts: counts.of(group), displacements: displacements.of(group), ..side(data) }
}

/// Away from the root the lists may point anywhere.
fn listed_at_root(group: &Group, root: c_int, data: Data, counts: List, displacements: List) -> Side<'_> {
    if group.client.rank() as c_int == root { listed(group, data, counts, displacements) } else { Side::default() }
}

#[inline]
fn moving<'a>(kind: Kind, input: Side<'a>, output: Side<'a>, count: u64, dtype: c_int) -> Result<Call<'a>> {
    Ok(Call { input, output, ..Call::new(kind, argument::dtype(dtype)?, count) })
}

#[inline]
fn reducing(call: Result<Call>, reduction: c_int) -> Result<Call> {
    Ok(Call { reduction: Some(argument::reduction(reduction)?), ..call? })
}

#[inline]
fn rooted(call: Result<Call>, root: c_int) -> Result<Call> {
    Ok(Call { root: natural("root", root)?, ..call? })
}

fn compressed(call: Result<Call>, compress: c_int) -> Result<Call> {
    Ok(Call { compression: argument::compression(compress)?, ..call? })
}

fn sending<'a>(data: Data, count: u64, dtype: c_int, dest: c_int, tag: c_int) -> Result<Call<'a>> {
    let call = moving(Kind::Send, side(data), Side::default(), count, dtype)?;
    Ok(Call { root: natural("dest", dest)?, tag: natural("tag", tag)?, ..call })
}

fn receiving<'a>(data: Data, count: u64, dtype: c_int, source: c_int, tag: c_int) -> Result<Call<'a>> {
    let or_any = |name, number| if number == ANY as c_int { Ok(ANY) } else { natural(name, number) };
    let call = moving(Kind::Recv, Side::default(), side(data), count, dtype)?;
    Ok(Call { root: or_any("source", source)?, tag: or_any("tag", tag)?, ..call })
}

/// One copy of the client's inlined path serves all the operations.
#[inline(never)]
unsafe fn run(group: &Group, call: &Call, received: Out<Received>) -> Result<()> {
    // SAFETY: the C caller lends buffers that are as long as the call needs.
    group.idle.during(|idle| unsafe { group.client.run(call, idle) }).map(|outcome| describe(received, outcome))
}

/// Makes a call from C's arguments. A collective that is refused on the way is counted, as the client counts its own.
#[inline]
fn checked<T>(group: &Group, is_collective: bool, check: impl FnOnce() -> Result<T>) -> Result<T> {
    let checked = check();
    if is_collective && checked.is_err() {
        group.client.count_refusal();
    }
    checked
}

macro_rules! posting {
    ($post:ident, [], $($rest:tt)*) => {};
    ($post:ident, [$name:ident], $collective:literal, ($group:ident $(, $argument:ident: $type:ty)*), $call:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($group: Option<&Group> $(, $argument: $type)*, request: Out<*mut Request>) -> Status {
            guard(|| {
                let request = present("request", request).map(|request| request.write(ptr::null_mut()));
                let $group = present("group", $group)?;
                let (request, call) = checked($group, $collective, || Ok((request?, $call)))?;
                // SAFETY: the header's promises. The caller lends the buffers until the request has finished or is freed.
                let pending = unsafe { $group.client.$post(&call) }?;
                *request = Box::into_raw(Box::new(Request { pending, idle: $group.idle }));
                Ok(())
            })
        }
    };
}

macro_rules! operations {
    (is_collective: $collective:literal; $(
        $blocking:ident / $posting:ident $(/ $delta:ident)? ($group:ident $(, $argument:ident: $type:ty)*)
        $(-> $received:ident)? = $call:expr;
    )*) => {$(
        #[unsafe(no_mangle)]
        #[allow(clippy::needless_question_mark)]
        unsafe extern "C" fn $blocking(
            $group: Option<&Group> $(, $argument: $type)* $(, $received: Out<Received>)?
        ) -> Status {
            guard(|| {
                let $group = present("group", $group)?;
                let call = checked($group, $collective, || Ok($call))?;
                // SAFETY: the header's promises.
                unsafe { run($group, &call, None $(.or($received))?) }
            })
        }

        posting!(post, [$posting], $collective, ($group $(, $argument: $type)*), $call);
        posting!(post_delta, [$($delta)?], $collective, ($group $(, $argument: $type)*), $call);
    )*};
}

operations! {
    is_collective: true;

    muster_barrier / muster_ibarrier(group) = Call::new(Kind::Barrier, Dtype::U8, 0);

    muster_broadcast / muster_ibroadcast / muster_delta_broadcast(group, data: Data, count: u64, dtype: c_int, root: c_int)
        = rooted(moving(Kind::Broadcast, side(data), side(data), count, dtype), root)?;

    muster_reduce / muster_ireduce / muster_delta_reduce(
        group, input: Data, output: Data, count: u64, dtype: c_int, how: c_int, root: c_int
    ) = rooted(reducing(moving(Kind::Reduce, side(input), side(output), count, dtype), how), root)?;

    muster_allreduce / muster_iallreduce / muster_delta_allreduce(
        group, input: Data, output: Data, count: u64, dtype: c_int, how: c_int
    ) = reducing(moving(Kind::Allreduce, side(input), side(output), count, dtype), how)?;

    muster_allreduce_compressed / muster_iallreduce_compressed(
        group, input: Data, output: Data, count: u64, dtype: c_int, how: c_int, compress: c_int
    ) = compressed(reducing(moving(Kind::Allreduce, side(input), side(output), count, dtype), how), compress)?;

    muster_reduce_compressed / muster_ireduce_compressed(
        group, input: Data, output: Data, count: u64, dtype: c_int, how: c_int, root: c_int, compress: c_int
    ) = compressed(rooted(reducing(moving(Kind::Reduce, side(input), side(output), count, dtype), how), root), compress)?;

    muster_reduce_scatter_compressed / muster_ireduce_scatter_compressed(
        group, input: Data, output: Data, count: u64, dtype: c_int, how: c_int, compress: c_int
    ) = compressed(reducing(moving(Kind::ReduceScatter, side(input), side(output), count, dtype), how), compress)?;

    muster_gather / muster_igather(group, input: Data, output: Data, count: u64, dtype: c_int, root: c_int)
        = rooted(moving(Kind::Gather, side(input), side(output), count, dtype), root)?;

    muster_gatherv / muster_igatherv(
        group, input: Data, count: u64, output: Data, counts: List, displacements: List, dtype: c_int, root: c_int
    ) = {
        let output = listed_at_root(group, root, output, counts, displacements);
        rooted(moving(Kind::Gatherv, side(input), output, count, dtype), root)?
    };

    muster_scatter / muster_iscatter(group, input: Data, output: Data, count: u64, dtype: c_int, root: c_int)
        = rooted(moving(Kind::Scatter, side(input), side(output), count, dtype), root)?;

    muster_scatterv / muster_iscatterv(
        group, input: Data, counts: List, displacements: List, output: Data, count: u64, dtype: c_int, root: c_int
    ) = {
        let input = listed_at_root(group, root, input, counts, displacements);
        rooted(moving(Kind::Scatterv, input, side(output), count, dtype), root)?
    };

    muster_allgather / muster_iallgather(group, input: Data, output: Data, count: u64, dtype: c_int)
        = moving(Kind::Allgather, side(input), side(output), count, dtype)?;

    muster_allgatherv / muster_iallgatherv(
        group, input: Data, count: u64, output: Data, counts: List, displacements: List, dtype: c_int
    ) = moving(Kind::Allgatherv, side(input), listed(group, output, counts, displacements), count, dtype)?;

    muster_reduce_scatter / muster_ireduce_scatter(
        group, input: Data, output: Data, count: u64, dtype: c_int, how: c_int
    ) = reducing(moving(Kind::ReduceScatter, side(input), side(output), count, dtype), how)?;

    muster_reduce_scatterv / muster_ireduce_scatterv(
        group, input: Data, output: Data, counts: List, dtype: c_int, how: c_int
    ) = {
        let input = listed(group, input, counts, List::NONE);
        let count = input.counts.get(group.client.rank()).copied().unwrap_or(0);
        reducing(moving(Kind::ReduceScatterv, input, side(output), count, dtype), how)?
    };

    muster_alltoall / muster_ialltoall(group, input: Data, output: Data, count: u64, dtype: c_int)
        = moving(Kind::Alltoall, side(input), side(output), count, dtype)?;

    muster_alltoallv / muster_ialltoallv(
        group, input: Data, input_counts: List, input_displacements: List,
        output: Data, output_counts: List, output_displacements: List, dtype: c_int
    ) = {
        let input = listed(group, input, input_counts, input_displacements);
        moving(Kind::Alltoallv, input, listed(group, output, output_counts, output_displacements), 0, dtype)?
    };

    muster_scan / muster_iscan(group, input: Data, output: Data, count: u64, dtype: c_int, how: c_int)
        = reducing(moving(Kind::Scan, side(input), side(output), count, dtype), how)?;

    muster_exscan / muster_iexscan(group, input: Data, output: Data, count: u64, dtype: c_int, how: c_int)
        = reducing(moving(Kind::Exscan, side(input), side(output), count, dtype), how)?;
}

operations! {
    is_collective: false;

    muster_send / muster_isend / muster_delta_send(group, data: Data, count: u64, dtype: c_int, dest: c_int, tag: c_int)
        = sending(data, count, dtype, dest, tag)?;

    muster_recv / muster_irecv / muster_delta_recv(
        group, data: Data, count: u64, dtype: c_int, source: c_int, tag: c_int
    ) -> received = receiving(data, count, dtype, source, tag)?;
}
