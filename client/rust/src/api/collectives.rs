//! The typed operations. Each is described once, and gets a blocking and a non-blocking method.

use std::mem;

use muster_api::{ANY, Call, Compression, Dtype, Error, Kind, Received, Reduction, Result, Side};

use super::{
    buffer::{Buffer, Element},
    delta::typed::Delta,
    group::Group,
    request::{Failed, Request},
};

/// Where each rank's block lies in the buffer of an uneven operation, in elements.
///
/// A list of counts converts into blocks that lie back to back.
#[derive(Clone, Copy, Debug)]
pub struct Layout<'a> {
    counts: &'a [usize],
    displacements: &'a [usize],
}

impl<'a> Layout<'a> {
    /// Rank `r`'s block has `counts[r]` elements and starts at element `displacements[r]`.
    pub fn new(counts: &'a [usize], displacements: &'a [usize]) -> Self {
        Layout { counts, displacements }
    }
}

impl<'a, C: AsRef<[usize]> + ?Sized> From<&'a C> for Layout<'a> {
    fn from(counts: &'a C) -> Self {
        Layout { counts: counts.as_ref(), displacements: &[] }
    }
}

/// A slice, without its borrow.
#[derive(Clone, Copy)]
struct Data<'a> {
    side: Side<'a>,
    count: u64,
    dtype: Dtype,
    element: u64,
}

impl<'a> Data<'a> {
    fn new<T: Element>(elements: *const [T]) -> Self {
        let (count, element) = (elements.len(), mem::size_of::<T>());
        Data {
            side: Side::new(elements.cast(), count * element),
            count: count as u64,
            dtype: T::DTYPE,
            element: element as u64,
        }
    }

    fn laid_out(mut self, layout: impl Into<Layout<'a>>) -> Self {
        let Layout { counts, displacements } = layout.into();
        (self.side.counts, self.side.displacements) =
            (bytemuck::cast_slice(counts), bytemuck::cast_slice(displacements));
        self
    }

    /// The elements in each of the group's equal blocks.
    fn share(self, name: &str, group: &Group) -> Result<u64> {
        let (count, size) = (self.count, group.size() as u64);
        if count % size != 0 {
            return Err(Error::invalid(name, format!("{count} elements do not divide among {size} ranks")));
        }
        Ok(count / size)
    }

    /// The elements in this rank's block, and the block. A bad layout is refused later.
    fn own(mut self, group: &Group, count: u64) -> (u64, Self) {
        let (rank, Side { counts, displacements, .. }) = (group.rank(), self.side);
        let (start, count) = match counts.get(rank) {
            None => (count * rank as u64, count),
            Some(&count) => {
                let packed = || counts[..rank].iter().fold(0_u64, |sum, &count| sum.saturating_add(count));
                (displacements.get(rank).copied().unwrap_or_else(packed), count)
            }
        };
        let start = start.min(self.count) * self.element;
        self.side = Side { address: self.side.address + start, len: self.side.len - start, ..Side::default() };
        (count, self)
    }
}

fn call<'a>(
    kind: Kind,
    count: u64,
    input: Data<'a>,
    output: Data<'a>,
    reduction: Option<Reduction>,
) -> Result<Call<'a>> {
    if input.dtype.element_size(reduction) != input.element && !input.dtype.is_complex() {
        return Err(Error::invalid("reduction", "Located elements go with MinLoc and MaxLoc, and only with those"));
    }
    Ok(Call { reduction, input: input.side, output: output.side, ..Call::new(kind, input.dtype, count) })
}

fn rooted<'a>(root: usize, call: Result<Call<'a>>) -> Result<Call<'a>> {
    // Any rank that is too large must stay out of range, and must not turn into "any".
    Ok(Call { root: root.min(ANY as usize - 1) as u32, ..call? })
}

fn compressed<'a>(compression: Compression, call: Result<Call<'a>>) -> Result<Call<'a>> {
    Ok(Call { compression: Some(compression), ..call? })
}

fn tagged<'a>(tag: u32, call: Result<Call<'a>>) -> Result<Call<'a>> {
    Ok(Call { tag: tag.min(ANY - 1), ..call? })
}

fn receive<'a>(data: Data<'a>, source: Option<usize>, tag: Option<u32>) -> Result<Call<'a>> {
    let any = call(Kind::Recv, data.count, data, data, None).map(|call| Call { root: ANY, tag: ANY, ..call });
    let from = source.map_or(any.clone(), |source| rooted(source, any));
    tag.map_or(from.clone(), |tag| tagged(tag, from))
}

macro_rules! operations {
    (is_collective: $collective:literal; $(
        $(#[$doc:meta])*
        $blocking:ident, $posting:ident($first:ident: $kind:ty $(, $second:ident: $_input:ty)? $(; $($name:ident: $type:ty),*)?)
            $(-> $result:ty)? = |$group:pat_param| $call:expr;
    )*) => {$(
        $(#[$doc])*
        #[allow(clippy::extra_unused_lifetimes)]
        pub fn $blocking<'a, T: Element>(
            &self,
            $first: $kind,
            $($second: &[T],)?
            $($($name: $type),*)?
        ) -> Result<operations!(@result $($result)?)> {
            let ($group, $first) = (self, Data::new::<T>($first));
            $(let $second = Data::new($second);)?
            // SAFETY: the call names only slices that are borrowed until it returns, the output exclusively.
            unsafe { self.run(&self.described($collective, $call)?, None) }.map(operations!(@keep $($result)?))
        }

        #[doc = concat!("Starts a [`Group::", stringify!($blocking), "`]. The request owns the buffers until it has finished.")]
        #[allow(clippy::extra_unused_lifetimes, unused_parens, non_camel_case_types, clippy::type_complexity)]
        pub fn $posting<'a, B: Buffer $(, $second: Buffer<Item = B::Item>)?>(
            &self,
            mut $first: B,
            $(mut $second: $second,)?
            $($($name: $type),*)?
        ) -> Result<Request<(B $(, $second)?)>, Failed<(B $(, $second)?)>> {
            let describe = |$group: &Group, $first: Data<'a> $(, $second: Data<'a>)?| $call;
            let call = describe(self, Data::new::<B::Item>($first.elements()) $(, Data::new::<B::Item>($second.elements()))?);
            // SAFETY: the request owns the buffers, whose elements do not move, until the operation has ended.
            Request::new(self.described($collective, call).and_then(|call| unsafe { self.post(&call) }), ($first $(, $second)?))
        }
    )*};
    (@result) => { () };
    (@result $result:ty) => { $result };
    (@keep) => { drop };
    (@keep $result:ty) => { |received| received };
}

impl Group {
    /// Counts a collective that is refused before it becomes a raw call.
    #[inline]
    fn described<'a>(&self, is_collective: bool, call: Result<Call<'a>>) -> Result<Call<'a>> {
        if is_collective && call.is_err() {
            self.count_refusal();
        }
        call
    }

    fn delta<B: Buffer>(
        &self,
        is_collective: bool,
        mut data: B,
        describe: impl FnOnce(Data<'static>) -> Result<Call<'static>>,
    ) -> Result<Delta<B>, Failed<B>> {
        let elements: *mut [B::Item] = data.elements();
        let call = self.described(is_collective, describe(Data::new(elements)));
        // SAFETY: the `Delta` owns the buffer until the operation has ended, and lends only the parts that marks allow.
        unsafe { Delta::new(call.and_then(|call| self.post_delta(&call)), data, elements) }
    }

    /// Starts a [`Group::send`] of data that is still to be computed.
    pub fn delta_send<B: Buffer>(&self, data: B, dest: usize, tag: u32) -> Result<Delta<B>, Failed<B>> {
        self.delta(false, data, |data| tagged(tag, rooted(dest, call(Kind::Send, data.count, data, data, None))))
    }

    /// Starts a [`Group::recv`] whose message can be used as it arrives.
    pub fn delta_recv<B: Buffer>(
        &self,
        data: B,
        source: Option<usize>,
        tag: Option<u32>,
    ) -> Result<Delta<B>, Failed<B>> {
        self.delta(false, data, |data| receive(data, source, tag))
    }

    /// Starts a [`Group::broadcast`] that the root produces, and the others consume, bit by bit.
    pub fn delta_broadcast<B: Buffer>(&self, data: B, root: usize) -> Result<Delta<B>, Failed<B>> {
        self.delta(true, data, |data| rooted(root, call(Kind::Broadcast, data.count, data, data, None)))
    }

    /// Starts a [`Group::reduce`] of data that is still to be computed.
    pub fn delta_reduce<B: Buffer>(&self, data: B, reduction: Reduction, root: usize) -> Result<Delta<B>, Failed<B>> {
        self.delta(true, data, |data| rooted(root, call(Kind::Reduce, data.count, data, data, Some(reduction))))
    }

    /// Starts a [`Group::allreduce`] of data that is still to be computed.
    pub fn delta_allreduce<B: Buffer>(&self, data: B, reduction: Reduction) -> Result<Delta<B>, Failed<B>> {
        self.delta(true, data, |data| call(Kind::Allreduce, data.count, data, data, Some(reduction)))
    }

    /// Returns when every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        // SAFETY: the call names no memory.
        unsafe { self.run(&Call::new(Kind::Barrier, Dtype::U8, 0), None) }.map(drop)
    }

    /// Starts a [`Group::barrier`].
    pub fn ibarrier(&self) -> Result<Request<()>, Failed<()>> {
        // SAFETY: the call names no memory.
        Request::new(unsafe { self.post(&Call::new(Kind::Barrier, Dtype::U8, 0)) }, ())
    }

    operations! {
        is_collective: true;

        /// Copies the root's `data` to every other rank's.
        broadcast, ibroadcast(data: &mut [T]; root: usize) =
            |_| rooted(root, call(Kind::Broadcast, data.count, data, data, None));

        /// Combines all ranks' `data` into the root's. The others' stays as it was, and they return at once.
        reduce, ireduce(data: &mut [T]; reduction: Reduction, root: usize) =
            |_| rooted(root, call(Kind::Reduce, data.count, data, data, Some(reduction)));

        /// Combines all ranks' `input` into the root's `output`, which may be empty elsewhere.
        reduce_into, ireduce_into(output: &mut [T], input: &[T]; reduction: Reduction, root: usize) =
            |_| rooted(root, call(Kind::Reduce, input.count, input, output, Some(reduction)));

        /// Combines all ranks' `data` into every rank's. All get the same bits.
        allreduce, iallreduce(data: &mut [T]; reduction: Reduction) =
            |_| call(Kind::Allreduce, data.count, data, data, Some(reduction));

        /// Combines all ranks' `input` into every rank's `output`.
        allreduce_into, iallreduce_into(output: &mut [T], input: &[T]; reduction: Reduction) =
            |_| call(Kind::Allreduce, input.count, input, output, Some(reduction));

        /// A [`Group::allreduce`] that sums or averages `f32`, and sends fewer bytes between nodes. All get the same bits.
        allreduce_compressed, iallreduce_compressed(data: &mut [T]; reduction: Reduction, compression: Compression) =
            |_| compressed(compression, call(Kind::Allreduce, data.count, data, data, Some(reduction)));

        /// A [`Group::reduce`] that sums or averages `f32`, and sends fewer bytes between nodes.
        reduce_compressed, ireduce_compressed(data: &mut [T]; reduction: Reduction, root: usize, compression: Compression) =
            |_| compressed(compression, rooted(root, call(Kind::Reduce, data.count, data, data, Some(reduction))));

        /// A [`Group::reduce_scatter`] that sums or averages `f32`, and sends fewer bytes between nodes.
        reduce_scatter_compressed, ireduce_scatter_compressed(output: &mut [T], input: &[T]; reduction: Reduction, compression: Compression) =
            |_| compressed(compression, call(Kind::ReduceScatter, output.count, input, output, Some(reduction)));

        /// Puts rank `r`'s `input` in block `r` of the root's `output`, which may be empty elsewhere.
        gather, igather(output: &mut [T], input: &[T]; root: usize) =
            |_| rooted(root, call(Kind::Gather, input.count, input, output, None));

        /// A [`Group::gather`] in which the root's own block is in `data` already. Elsewhere `data` is the input.
        gather_in_place, igather_in_place(data: &mut [T]; root: usize) = |group| {
            let own = if group.rank() == root { data.share("data", group).map(|share| data.own(group, share)) } else { Ok((data.count, data)) };
            own.and_then(|(count, input)| rooted(root, call(Kind::Gather, count, input, data, None)))
        };

        /// A [`Group::gather`] of blocks that differ in length. Only the root's `layout` counts.
        gatherv, igatherv(output: &mut [T], input: &[T]; layout: impl Into<Layout<'a>>, root: usize) =
            |_| rooted(root, call(Kind::Gatherv, input.count, input, output.laid_out(layout), None));

        /// A [`Group::gatherv`] in which the root's own block is in `data` already. Elsewhere `data` is the input.
        gatherv_in_place, igatherv_in_place(data: &mut [T]; layout: impl Into<Layout<'a>>, root: usize) = |group| {
            let whole = data.laid_out(layout);
            let (count, input) = if group.rank() == root { whole.own(group, 0) } else { (data.count, data) };
            rooted(root, call(Kind::Gatherv, count, input, whole, None))
        };

        /// Puts block `r` of the root's `input`, which may be empty elsewhere, in rank `r`'s `output`.
        scatter, iscatter(output: &mut [T], input: &[T]; root: usize) =
            |_| rooted(root, call(Kind::Scatter, output.count, input, output, None));

        /// A [`Group::scatter`] in which the root's own block stays in `data`. Elsewhere `data` is the output.
        scatter_in_place, iscatter_in_place(data: &mut [T]; root: usize) = |group| {
            let own = if group.rank() == root { data.share("data", group).map(|share| data.own(group, share)) } else { Ok((data.count, data)) };
            own.and_then(|(count, output)| rooted(root, call(Kind::Scatter, count, data, output, None)))
        };

        /// A [`Group::scatter`] of blocks that differ in length. Only the root's `layout` counts.
        scatterv, iscatterv(output: &mut [T], input: &[T]; layout: impl Into<Layout<'a>>, root: usize) =
            |_| rooted(root, call(Kind::Scatterv, output.count, input.laid_out(layout), output, None));

        /// A [`Group::scatterv`] in which the root's own block stays in `data`. Elsewhere `data` is the output.
        scatterv_in_place, iscatterv_in_place(data: &mut [T]; layout: impl Into<Layout<'a>>, root: usize) = |group| {
            let whole = data.laid_out(layout);
            let (count, output) = if group.rank() == root { whole.own(group, 0) } else { (data.count, data) };
            rooted(root, call(Kind::Scatterv, count, whole, output, None))
        };

        /// Puts rank `r`'s `input` in block `r` of every rank's `output`.
        allgather, iallgather(output: &mut [T], input: &[T]) =
            |_| call(Kind::Allgather, input.count, input, output, None);

        /// A [`Group::allgather`] in which this rank's own block is in `data` already.
        allgather_in_place, iallgather_in_place(data: &mut [T]) = |group| {
            let own = data.share("data", group).map(|share| data.own(group, share));
            own.and_then(|(count, input)| call(Kind::Allgather, count, input, data, None))
        };

        /// A [`Group::allgather`] of blocks that differ in length.
        allgatherv, iallgatherv(output: &mut [T], input: &[T]; layout: impl Into<Layout<'a>>) =
            |_| call(Kind::Allgatherv, input.count, input, output.laid_out(layout), None);

        /// A [`Group::allgatherv`] in which this rank's own block is in `data` already.
        allgatherv_in_place, iallgatherv_in_place(data: &mut [T]; layout: impl Into<Layout<'a>>) = |group| {
            let whole = data.laid_out(layout);
            let (count, input) = whole.own(group, 0);
            call(Kind::Allgatherv, count, input, whole, None)
        };

        /// Combines block `r` of all ranks' `input` into rank `r`'s `output`.
        reduce_scatter, ireduce_scatter(output: &mut [T], input: &[T]; reduction: Reduction) =
            |_| call(Kind::ReduceScatter, output.count, input, output, Some(reduction));

        /// A [`Group::reduce_scatter`] that leaves the result at the start of `data`.
        reduce_scatter_in_place, ireduce_scatter_in_place(data: &mut [T]; reduction: Reduction) =
            |group| data.share("data", group).and_then(|share| call(Kind::ReduceScatter, share, data, data, Some(reduction)));

        /// A [`Group::reduce_scatter`] in which rank `r` gets `counts[r]` elements.
        reduce_scatterv, ireduce_scatterv(output: &mut [T], input: &[T]; counts: &'a [usize], reduction: Reduction) = |group| {
            let input = input.laid_out(counts);
            call(Kind::ReduceScatterv, input.own(group, 0).0, input, output, Some(reduction))
        };

        /// A [`Group::reduce_scatterv`] that leaves the result at the start of `data`.
        reduce_scatterv_in_place, ireduce_scatterv_in_place(data: &mut [T]; counts: &'a [usize], reduction: Reduction) = |group| {
            let input = data.laid_out(counts);
            call(Kind::ReduceScatterv, input.own(group, 0).0, input, data, Some(reduction))
        };

        /// Puts block `b` of rank `a`'s `input` in block `a` of rank `b`'s `output`.
        alltoall, ialltoall(output: &mut [T], input: &[T]) =
            |group| input.share("input", group).and_then(|share| call(Kind::Alltoall, share, input, output, None));

        /// A [`Group::alltoall`] with one buffer.
        alltoall_in_place, ialltoall_in_place(data: &mut [T]) =
            |group| data.share("data", group).and_then(|share| call(Kind::Alltoall, share, data, data, None));

        /// A [`Group::alltoall`] of blocks that differ in length.
        alltoallv, ialltoallv(output: &mut [T], input: &[T]; output_layout: impl Into<Layout<'a>>, input_layout: impl Into<Layout<'a>>) =
            |_| call(Kind::Alltoallv, 0, input.laid_out(input_layout), output.laid_out(output_layout), None);

        /// A [`Group::alltoallv`] with one buffer, in which each pair of ranks swaps blocks of one length.
        alltoallv_in_place, ialltoallv_in_place(data: &mut [T]; layout: impl Into<Layout<'a>>) = |_| {
            let data = data.laid_out(layout);
            call(Kind::Alltoallv, 0, data, data, None)
        };

        /// Combines the `data` of ranks 0 to `r` into rank `r`'s.
        scan, iscan(data: &mut [T]; reduction: Reduction) =
            |_| call(Kind::Scan, data.count, data, data, Some(reduction));

        /// Combines the `input` of ranks 0 to `r` into rank `r`'s `output`.
        scan_into, iscan_into(output: &mut [T], input: &[T]; reduction: Reduction) =
            |_| call(Kind::Scan, input.count, input, output, Some(reduction));

        /// Combines the `data` of the ranks below `r` into rank `r`'s. Rank 0's stays as it was.
        exscan, iexscan(data: &mut [T]; reduction: Reduction) =
            |_| call(Kind::Exscan, data.count, data, data, Some(reduction));

        /// Combines the `input` of the ranks below `r` into rank `r`'s `output`. Rank 0's stays as it was.
        exscan_into, iexscan_into(output: &mut [T], input: &[T]; reduction: Reduction) =
            |_| call(Kind::Exscan, input.count, input, output, Some(reduction));

    }

    operations! {
        is_collective: false;

        /// Sends `data` to `dest`. A rank's messages to another are matched in the order in which they were sent.
        send, isend(data: &[T]; dest: usize, tag: u32) =
            |_| tagged(tag, rooted(dest, call(Kind::Send, data.count, data, data, None)));

        /// Receives the earliest message with this source and tag, where `None` is any. It may be
        /// shorter than `data`, but not longer.
        recv, irecv(data: &mut [T]; source: Option<usize>, tag: Option<u32>) -> Received =
            |_| receive(data, source, tag);
    }
}
