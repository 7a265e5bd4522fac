//! Runs of bytes that another process may be changing, and the few things that can be done with them.

use std::{marker::PhantomData, ops::Range, ptr, slice};

use muster_api::Extent;
use muster_reduce::{Codec, Kernel, Term};
use smallvec::SmallVec;

use crate::copy::{Target, copy};

/// Bytes to read.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    pointer: *const u8,
    len: usize,
    life: PhantomData<&'a [u8]>,
}

/// Bytes to write, which may also be visible through [`Span`]s.
#[derive(Debug)]
pub struct SpanMut<'a> {
    pointer: *mut u8,
    len: usize,
    kind: Target,
    life: PhantomData<&'a mut [u8]>,
}

impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Span { pointer: bytes.as_ptr(), len: bytes.len(), life: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for SpanMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        SpanMut { pointer: bytes.as_mut_ptr(), len: bytes.len(), kind: Target::Private, life: PhantomData }
    }
}

impl<'a> Span<'a> {
    /// # Safety
    /// `len` bytes at `pointer` stay readable for `'a`.
    #[inline]
    pub(crate) unsafe fn from_raw(pointer: *const u8, len: usize) -> Self {
        Span { pointer, len, life: PhantomData }
    }

    /// Its length in bytes.
    #[inline]
    pub fn size(self) -> usize {
        self.len
    }

    /// A copy that nobody else can change.
    pub fn to_vec(self) -> Vec<u8> {
        let mut copy = vec![0; self.len];
        SpanMut::from(&mut copy[..]).copy_from(self);
        copy
    }

    /// The bytes, to be copied to a socket or a cipher and never to be parsed.
    #[inline]
    pub fn as_payload(self) -> &'a [u8] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: readable for `'a`. A rank that writes to its buffer during an operation changes
        // which bytes are copied, and nothing branches on them.
        unsafe { slice::from_raw_parts(self.pointer, self.len) }
    }
}

impl SpanMut<'_> {
    /// # Safety
    /// `len` bytes at `pointer` stay writable for the span's life.
    #[inline]
    pub(crate) unsafe fn from_raw(pointer: *mut u8, len: usize, kind: Target) -> Self {
        SpanMut { pointer, len, kind, life: PhantomData }
    }

    /// With true, what is copied to it goes straight to memory.
    #[inline]
    pub(crate) fn past_cache(self, past_cache: bool) -> Self {
        SpanMut { kind: if past_cache { Target::PastCache } else { self.kind }, ..self }
    }

    /// Copies as many bytes as both have.
    #[inline]
    pub fn copy_from(self, source: Span<'_>) {
        let len = self.len.min(source.len);
        if len > 0 && !ptr::eq(self.pointer, source.pointer) {
            // SAFETY: both are valid for `len` bytes, and `copy` allows overlap.
            unsafe { copy(source.pointer, self.pointer, len, self.kind) }
        }
    }

    pub(crate) fn normalise_bools(self) {
        for byte in (0..self.len).map(|index| self.pointer.wrapping_add(index)) {
            // SAFETY: each of the span's bytes is readable and writable.
            unsafe { byte.write((byte.read() != 0).into()) }
        }
    }

    /// Stores the left fold of `inputs`, over as many bytes as all have.
    #[inline]
    pub fn fold<'a>(self, kernel: Kernel, inputs: impl Iterator<Item = Span<'a>>, terms: Option<u32>) {
        let mut len = self.len;
        let shorten = |input: Span<'_>| {
            len = len.min(input.len);
            input.pointer
        };
        let pointers: SmallVec<[*const u8; 64]> = inputs.map(shorten).collect();
        if len > 0 && !pointers.is_empty() {
            // SAFETY: every pointer is valid for `len` bytes. The kernel uses raw pointers alone, so
            // an overlap that a rank arranged spoils its own numbers and nothing else.
            unsafe { kernel.fold(self.pointer, &pointers, len, terms) }
        }
    }

    /// As [`SpanMut::fold`] over `len` bytes of f32, where each span comes with whether it is compressed. It does
    /// nothing if one is too short.
    pub fn fold_compressed<'a>(
        self,
        (codec, is_compressed): (Codec, bool),
        inputs: impl Iterator<Item = (Span<'a>, bool)>,
        len: u64,
        terms: Option<u32>,
    ) {
        let term = |(span, is_compressed): (Span<'_>, bool)| {
            let form = codec.form(is_compressed);
            (span.len as u64 >= Codec::size(form, len)).then_some((span.pointer, form))
        };
        let (form, inputs) = (codec.form(is_compressed), inputs.map(term).collect::<Option<SmallVec<[Term; 16]>>>());
        if let Some(inputs) = inputs.filter(|_| self.len as u64 >= Codec::size(form, len)) {
            // SAFETY: every pointer is valid for that many elements in its form.
            unsafe { codec.fold((self.pointer, form), &inputs, len as usize / 4, terms) }
        }
    }
}

/// Calls a task once with each number below a count, on several threads, and returns when all are done.
pub type Spread = dyn Fn(usize, &(dyn Fn(usize) + Sync));

/// The input bytes in one thread's share of a fold. Less would not pay for waking the thread.
const SHARE: usize = 512 << 10;

/// The spans of a fold, whose shares go to different threads.
struct Fold<'a>(SpanMut<'a>, SmallVec<[Span<'a>; 64]>);

// SAFETY: the spans are valid from any thread, and each thread writes a share of its own.
unsafe impl Sync for Fold<'_> {}

impl Fold<'_> {
    fn share(&self, kernel: Kernel, range: Range<usize>, terms: Option<u32>) {
        let cut = |len: usize| (range.start.min(len), range.end.min(len) - range.start.min(len));
        let inputs = self.1.iter().map(|input| {
            let (start, len) = cut(input.len);
            Span { pointer: input.pointer.wrapping_add(start), len, life: PhantomData }
        });
        let (start, len) = cut(self.0.len);
        SpanMut { pointer: self.0.pointer.wrapping_add(start), len, ..self.0 }.fold(kernel, inputs, terms);
    }
}

impl<'a> SpanMut<'a> {
    /// As [`SpanMut::fold`], over several threads if it is large.
    pub fn fold_spread(
        self,
        kernel: Kernel,
        inputs: impl Iterator<Item = Span<'a>>,
        terms: Option<u32>,
        spread: &Spread,
    ) {
        let (len, fold) = (self.len, Fold(self, inputs.collect()));
        // A page holds whole elements of every type.
        let share = (SHARE / fold.1.len().max(1)).next_multiple_of(4096).max(4096);
        if len <= share {
            return fold.share(kernel, 0..len, terms);
        }
        spread(len.div_ceil(share), &|index| fold.share(kernel, index * share..(index + 1) * share, terms));
    }
}

/// The part of `range` that lies in a block of `len` bytes and in one turn of its `window`, as an
/// extent from the block's start in memory.
#[inline]
pub(crate) fn within(range: Range<u64>, len: u64, window: u64) -> Extent {
    let (start, end) = (range.start.min(len), range.end.min(len));
    let offset = start & (window - 1);
    Extent { offset, len: end.saturating_sub(start).min(window - offset) }
}
