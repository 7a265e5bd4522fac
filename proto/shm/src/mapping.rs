//! Sealed shared memory, mapped into this process.

use std::{
    mem,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    ptr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use muster_api::{Error, ErrorKind, Extent, Result};
use rustix::{
    fs::SealFlags,
    io::Errno,
    mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags},
    param::page_size,
    process::{Resource, getrlimit},
};

use crate::{
    copy::Target,
    memfd::Memfds,
    span::{Span, SpanMut},
};

/// Types that other processes may write while we hold a reference.
///
/// # Safety
/// The type consists of atomic integers alone.
pub(crate) unsafe trait Shared: Sync {}

// SAFETY: it is an atomic integer.
unsafe impl Shared for AtomicU64 {}
// SAFETY: they are atomic integers.
unsafe impl<const N: usize> Shared for [AtomicU64; N] {}

/// Shared memory that can never shrink, so that no access within its length faults.
#[derive(Debug)]
pub struct Mapping {
    address: usize,
    len: u64,
    writable: bool,
    files: usize,
    segment: u32,
}

fn cannot_map(len: u64, cause: Errno) -> Error {
    let limit = match cause {
        Errno::NOMEM => getrlimit(Resource::As).current.map(|limit| (limit, "-v")),
        Errno::AGAIN => getrlimit(Resource::Memlock).current.map(|limit| (limit, "-l")),
        _ => None,
    };
    let Some((limit, flag)) = limit else { return Error::system("map shared memory", cause) };
    let message = format!("cannot map {len} more bytes of shared memory under a `ulimit {flag}` of {limit} bytes");
    Error::new(ErrorKind::Limit, message)
}

impl Mapping {
    /// Makes `len` bytes of zeros, which take no memory until they are touched.
    pub fn create(name: &str, len: u64) -> Result<(Mapping, OwnedFd)> {
        Mapping::create_sealed(name, len, SealFlags::empty())
    }

    /// As [`Mapping::create`], with more `seals`, which bind all mappings but this one.
    pub(crate) fn create_sealed(name: &str, len: u64, seals: SealFlags) -> Result<(Mapping, OwnedFd)> {
        let files = Memfds::create(name, len)?;
        Ok((Mapping::new(&files, true)?, files.into_descriptor(seals)?))
    }

    /// Maps the memory that another process made.
    pub fn open(fd: &impl AsFd, writable: bool) -> Result<Mapping> {
        Mapping::new(&Memfds::open(fd)?, writable)
    }

    /// Maps `files` back to back.
    pub fn new(files: &Memfds, writable: bool) -> Result<Mapping> {
        let (len, failed) = (files.size(), |cause| cannot_map(files.size(), cause));
        let mut mapping = Mapping { address: 0, len, writable, files: files.count(), segment: 0 };
        // After `mlockall` the kernel would fill every page of an accessible mapping, so access comes last.
        for (file, offset) in files.iter() {
            let (place, rest) = (mapping.start().wrapping_add(offset as usize), (len - offset) as usize);
            let flags = if offset == 0 { MapFlags::SHARED } else { MapFlags::SHARED | MapFlags::FIXED };
            // SAFETY: the first file goes to free addresses, and each later one replaces the rest of those.
            let start = unsafe { mm::mmap(place.cast(), rest, ProtFlags::empty(), flags, file, 0) }.map_err(failed)?;
            mapping.address = start.expose_provenance() - offset as usize;
            // SAFETY: the range was just mapped. If the call fails, its pages are merely locked.
            let _ = unsafe { mm::munlock(start, rest) };
        }
        let access = if writable { MprotectFlags::READ | MprotectFlags::WRITE } else { MprotectFlags::READ };
        // SAFETY: the range is this mapping's.
        unsafe { mm::mprotect(mapping.start().cast(), len as usize, access) }.map_err(failed)?;
        // A core dump would fill in every untouched page.
        mapping.advise(0, len, Advice::LinuxDontDump);
        Ok(mapping)
    }

    /// Makes it the segment of an arena that has this number.
    pub fn numbered(mut self, segment: u32) -> Mapping {
        self.segment = segment;
        self
    }

    /// Its number in its arena.
    #[inline]
    pub fn segment(&self) -> u32 {
        self.segment
    }

    /// Its length in bytes.
    #[inline]
    pub fn size(&self) -> u64 {
        self.len
    }

    /// How many files it is made of, each of which counts against `vm.max_map_count`.
    pub fn files(&self) -> usize {
        self.files
    }

    /// Where it starts in this process.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address as u64
    }

    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    #[inline]
    fn pointer(&self, extent: Extent) -> Option<*mut u8> {
        (extent.end() <= self.size()).then(|| self.start().wrapping_add(extent.offset as usize))
    }

    /// The bytes of `extent`, if they lie inside.
    #[inline]
    pub fn span(&self, extent: Extent) -> Option<Span<'_>> {
        // SAFETY: `pointer` checked the bounds, and the span borrows the mapping.
        self.pointer(extent).map(|pointer| unsafe { Span::from_raw(pointer, extent.len as usize) })
    }

    /// The bytes of `extent`, if they lie inside and may be written.
    #[inline]
    pub fn span_mut(&self, extent: Extent) -> Option<SpanMut<'_>> {
        let pointer = self.pointer(extent).filter(|_| self.writable)?;
        // SAFETY: `pointer` checked the bounds, the pages are writable, and the span borrows the mapping.
        Some(unsafe { SpanMut::from_raw(pointer, extent.len as usize, Target::Shared) })
    }

    /// The control words at `offset`, which comes from our own layout and never from shared memory.
    #[inline]
    pub(crate) fn at<T: Shared>(&self, offset: u64) -> &T {
        let pointer = self.pointer(Extent { offset, len: mem::size_of::<T>() as u64 });
        let pointer = pointer.expect("the layout fits a mapping whose size was checked").cast::<T>();
        debug_assert!(pointer.is_aligned());
        // SAFETY: in bounds; mappings start on a page and layouts keep alignment; `Shared` types
        // are valid with any bits and under concurrent writes.
        unsafe { &*pointer }
    }

    /// Replaces whole `pages` with private copies. `fd` is what it was mapped from.
    pub(crate) fn unshare(&self, fd: &impl AsFd, pages: Range<u64>) -> Result<()> {
        // Opening the files takes descriptors, of which the process may have none left.
        if self.files == 1 {
            return self.map_private(fd, 0, pages);
        }
        let files = Memfds::open(fd)?;
        let ends = files.iter().skip(1).map(|(_, offset)| offset).chain([self.len]);
        for ((file, offset), end) in files.iter().zip(ends) {
            self.map_private(file, offset, pages.start.max(offset)..pages.end.min(end))?;
        }
        Ok(())
    }

    /// The same, for pages of the one `file` that is mapped at `offset`.
    fn map_private(&self, file: impl AsFd, offset: u64, pages: Range<u64>) -> Result<()> {
        let (start, end) = (pages.start, pages.end.min(self.len));
        if start < end {
            let (place, len) = (self.start().wrapping_add(start as usize), (end - start) as usize);
            let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
            // SAFETY: the range is this mapping's, and shows the same bytes afterwards. The change is atomic, so
            // no other thread loses a write.
            unsafe { mm::mmap(place.cast(), len, access, flags, file, start - offset) }
                .map_err(|cause| cannot_map(end - start, cause))?;
        }
        // Until a private page is written, it still shows what others write. The kernel may refuse advice to
        // populate it, and the compiler may turn an addition of zero into a load, so a word is exchanged.
        for page in (start..end).step_by(page_size()) {
            let _always_stored = self.at::<AtomicU64>(page).fetch_update(Relaxed, Relaxed, Some);
        }
        Ok(())
    }

    /// Gives advice on the bytes from `start`, which is on a page, up to `end`. If the kernel does not take it,
    /// only the use of memory suffers.
    pub(crate) fn advise(&self, start: u64, end: u64, advice: Advice) {
        if let Some(pointer) = self.pointer(Extent { offset: start, len: end - start }) {
            // SAFETY: in bounds. At worst the pages turn to zeros, which are valid for atomics and raw spans.
            let _ = unsafe { mm::madvise(pointer.cast(), (end - start) as usize, advice) };
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.address != 0 {
            // SAFETY: the range is this mapping's, and every span borrows it.
            let _ = unsafe { mm::munmap(self.start().cast(), self.len as usize) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_in_several_files_is_one_run_of_bytes_for_all_who_open_it() {
        let page = page_size() as u64;
        let files = Memfds::create_in_parts("test", 5 * page + 1, 2 * page).unwrap();
        let (maker, fd) = (Mapping::new(&files, true).unwrap(), files.into_descriptor(SealFlags::empty()).unwrap());
        let (all, bytes) = (Extent { offset: 0, len: maker.size() }, (0..=5 * page).map(|n| (n % 251) as u8));
        let bytes: Vec<u8> = bytes.collect();
        maker.span_mut(all).unwrap().copy_from(bytes[..].into());
        for _ in 0..2 {
            let reader = Mapping::open(&fd, false).unwrap();
            assert_eq!((reader.files(), reader.span(all).unwrap().to_vec()), (3, bytes.clone()));
        }
    }
}
