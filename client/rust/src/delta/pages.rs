//! What a fault on a bracketed buffer means, and which pages are protected next.
//!
//! All that a fault does here is safe in a signal handler: atomics, system calls and plain copies.

use std::{
    cell::UnsafeCell,
    io,
    ops::Range,
    ptr, slice,
    sync::atomic::{
        AtomicBool, AtomicU64,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
    },
    thread,
};

use muster_api::{Error, ErrorKind, Extent};
use rustix::mm::{MprotectFlags, mprotect};

use crate::path::queue::watermarks::Watermarks;

/// A shorter buffer is not protected, and moves whole. An arena buffer this long shares no page.
pub(crate) const LEAST_GUARDED_PAGES: u64 = 2;

const OPEN: MprotectFlags = MprotectFlags::READ.union(MprotectFlags::WRITE);

/// How many reading brackets of this process have failed, and how many of those are closed again.
static READS_FAILED: AtomicU64 = AtomicU64::new(0);
static FAILED_READS_CLOSED: AtomicU64 = AtomicU64::new(0);

/// Whether some loop may be computing from output that never arrived.
#[inline]
pub(crate) fn is_reading_junk() -> bool {
    FAILED_READS_CLOSED.load(SeqCst) != READS_FAILED.load(SeqCst)
}

pub(crate) fn made_from_junk() -> Error {
    Error::new(ErrorKind::Aborted, "its input was being computed while the operation of a reading bracket failed")
}

pub(crate) fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

/// Whole pages of the arena, by address.
struct PageRange(Range<u64>);

impl PageRange {
    /// Gives `access` to those of its pages that lie in `range`, whose ends are on pages or outside it.
    fn allow(&self, range: Range<u64>, access: MprotectFlags) -> io::Result<()> {
        let (start, end) = (range.start.max(self.0.start), range.end.min(self.0.end));
        if start < end {
            // SAFETY: the pages belong to the bracketed buffer, whose faults this module resolves.
            unsafe { mprotect(ptr::with_exposed_provenance_mut(start as usize), (end - start) as usize, access) }?;
        }
        Ok(())
    }

    fn open(&self) {
        // This only joins mappings that were split, so it needs no memory and cannot fail.
        let _ = self.allow(0..u64::MAX, OPEN);
    }
}

/// Why a writing bracket must not finish its operation.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Spoiled {
    /// This byte of the buffer was touched after it had been sent.
    At(u64),
    /// A reading bracket failed meanwhile.
    Junk,
}

/// The input of a writing bracket. Only the last two steps that were touched can be written.
pub(crate) struct Writer {
    marks: Watermarks,
    buffer: Extent,
    pages: PageRange,
    step: u64,
    /// In place, results land on what was sent, so even reading that is a mistake.
    sent_access: MprotectFlags,
    failed_reads_closed: u64,
    locked: AtomicBool,
    progress: UnsafeCell<Progress>,
}

/// Places are addresses.
struct Progress {
    /// What lies below has been sent.
    sent: u64,
    /// What lies above has not been written.
    open: u64,
    /// The start of the buffer as it was sent, if that shares its page and so cannot be protected.
    head: Box<[u8]>,
    spoiled: Option<Spoiled>,
}

// SAFETY: `progress` is used only under `locked`.
unsafe impl Sync for Writer {}

impl Writer {
    /// With no `step`, in bytes, nothing is protected or sent.
    ///
    /// # Safety
    /// `buffer` lies in the arena, and stays allocated while this lives.
    pub(crate) unsafe fn new(marks: Watermarks, buffer: Extent, step: Option<u64>, in_place: bool) -> Writer {
        let page = page_size();
        // The end of a last page that is shared needs no protection, since it is sent last.
        let (start, end) = (buffer.offset.next_multiple_of(page), buffer.end() / page * page);
        let head = vec![0; if step.is_some() { (start - buffer.offset) as usize } else { 0 }].into();
        Writer {
            marks,
            buffer,
            pages: PageRange(if step.is_some() { start..end } else { 0..0 }),
            step: step.unwrap_or(page).next_multiple_of(page),
            sent_access: if in_place { MprotectFlags::empty() } else { MprotectFlags::READ },
            failed_reads_closed: FAILED_READS_CLOSED.load(SeqCst),
            locked: AtomicBool::new(false),
            progress: UnsafeCell::new(Progress { sent: start, open: start, head, spoiled: None }),
        }
    }

    /// No library's lock is safe in a signal handler. This one is never held while the program runs.
    fn with_progress<T>(&self, work: impl FnOnce(&mut Progress) -> T) -> T {
        while self.locked.swap(true, Acquire) {
            thread::yield_now();
        }
        // SAFETY: the lock is held.
        let outcome = work(unsafe { &mut *self.progress.get() });
        self.locked.store(false, Release);
        outcome
    }

    fn head(&self, len: usize) -> &[u8] {
        // SAFETY: the bytes are the buffer's first, on a page that this bracket does not protect.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.buffer.offset as usize), len) }
    }

    fn has_seen_junk(&self) -> bool {
        READS_FAILED.load(SeqCst) != self.failed_reads_closed
    }

    fn fault(&self, address: u64) {
        self.with_progress(|progress| {
            if address < progress.sent {
                progress.spoiled.get_or_insert(Spoiled::At(address - self.buffer.offset));
                progress.open = u64::MAX;
                self.pages.open();
            } else if address >= progress.open {
                // A loop that jumps, or runs on several threads, shows nothing about what is final.
                let in_order = address < progress.open + self.step && !self.has_seen_junk();
                if !in_order || self.advance(progress).is_err() {
                    progress.open = u64::MAX;
                    if self.pages.allow(progress.sent..u64::MAX, OPEN).is_err() {
                        self.pages.open();
                    }
                }
            }
        });
    }

    /// Opens the next step. A store may straddle that and the one before, so only earlier ones are final.
    fn advance(&self, progress: &mut Progress) -> io::Result<()> {
        let sent = progress.open.saturating_sub(self.step);
        if sent > progress.sent {
            self.pages.allow(progress.sent..sent, self.sent_access)?;
            if progress.sent == self.pages.0.start {
                let head = self.head(progress.head.len());
                progress.head.copy_from_slice(head);
            }
            progress.sent = sent;
            self.marks.give(sent - self.buffer.offset);
        }
        self.pages.allow(progress.open..progress.open + self.step, OPEN)?;
        progress.open += self.step;
        Ok(())
    }

    fn spoiled(&self) -> Option<Spoiled> {
        self.with_progress(|progress| {
            let sent_head = if progress.sent > self.pages.0.start { &progress.head[..] } else { &[] };
            let changed = sent_head.iter().zip(self.head(sent_head.len())).position(|(then, now)| then != now);
            let junk = self.has_seen_junk().then_some(Spoiled::Junk);
            junk.or(progress.spoiled).or(changed.map(|byte| Spoiled::At(byte as u64)))
        })
    }
}

/// The output of a reading bracket. Only what has arrived can be touched.
pub(crate) struct Reader {
    marks: Watermarks,
    buffer: Extent,
    pages: PageRange,
    step: u64,
    page: u64,
    failed: AtomicBool,
}

impl Reader {
    /// What lies before the buffer's first whole page has arrived. `step` is in bytes.
    ///
    /// # Safety
    /// `buffer` and the rest of its last page lie in one arena buffer, which stays allocated while this lives.
    pub(crate) unsafe fn new(marks: Watermarks, buffer: Extent, step: u64) -> Reader {
        let page = page_size();
        let pages = PageRange(buffer.offset.next_multiple_of(page)..buffer.end().next_multiple_of(page));
        Reader { marks, buffer, pages, step, page, failed: AtomicBool::new(false) }
    }

    fn fault(&self, address: u64) {
        let (start, len) = (self.buffer.offset, self.buffer.len);
        let page_end = (address + 1).next_multiple_of(self.page);
        let wanted = (address + 1 - start).next_multiple_of(self.step).max(page_end - start).min(len);
        match self.marks.await_output(wanted) {
            Some(arrived) if arrived < len => {
                if self.pages.allow(0..(start + arrived) / self.page * self.page, OPEN).is_err() {
                    // The process is out of mappings, and one that is whole again needs none.
                    self.marks.await_output(len).map_or_else(|| self.fail(), |_| self.pages.open());
                }
            }
            Some(_) => self.pages.open(),
            None => self.fail(),
        }
    }

    fn fail(&self) {
        if !self.failed.swap(true, Relaxed) {
            READS_FAILED.fetch_add(1, SeqCst);
        }
        self.pages.open();
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        FAILED_READS_CLOSED.fetch_add((*self.failed.get_mut()).into(), SeqCst);
    }
}

/// The protected pages of one bracket.
pub(crate) enum Pages {
    Writer(Writer),
    Reader(Reader),
}

impl Pages {
    fn pages(&self) -> &PageRange {
        match self {
            Pages::Writer(Writer { pages, .. }) | Pages::Reader(Reader { pages, .. }) => pages,
        }
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.pages().0.clone()
    }

    pub(crate) fn protect(&self) -> io::Result<()> {
        let access = if matches!(self, Pages::Writer(_)) { MprotectFlags::READ } else { MprotectFlags::empty() };
        self.pages().allow(0..u64::MAX, access)
    }

    pub(crate) fn unprotect(&self) {
        self.pages().open();
    }

    /// Makes the access at `address`, which is in its range, succeed when it is tried again.
    pub(crate) fn fault(&self, address: u64) {
        match self {
            Pages::Writer(writer) => writer.fault(address),
            Pages::Reader(reader) => reader.fault(address),
        }
    }

    pub(crate) fn spoiled(&self) -> Option<Spoiled> {
        if let Pages::Writer(writer) = self { writer.spoiled() } else { None }
    }
}
