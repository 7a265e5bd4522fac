//! The memory in which a rank's buffers and staged data lie.
//!
//! An arena starts as one small segment, and gains and loses others as it is used. So it takes about as much address
//! space as its leases do, here and in every process that maps it. A segment's number is never used again.

use std::{
    fmt,
    ops::Range,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use muster_api::{Blocks, Error, ErrorKind, Extent, Result};
use parking_lot::Mutex;
use rustix::mm::Advice;

use crate::{
    mapping::Mapping,
    region::{Descriptor, Region, TABLE_ENTRY, WHOLE, write_table},
    segment::Segment,
};

/// A rank that needs no result stages an input of up to this size whole, and leaves at once.
pub const LEAVE_LIMIT: u64 = 32 << 20;

/// How much such data a rank may have left behind before it must wait for some to be taken.
pub const LEAVE_BUDGET: u64 = 64 << 20;

/// Two cache lines, since processors fetch them in pairs.
const ALIGNMENT: u64 = 128;

/// The least room in a segment. Each of a node's ranks may map the first segments of all the others.
const LEAST_ROOM: u64 = 4 << 20;

/// Freed memory is kept, because a page's first touch costs many copies of it; but a lease of this size or more is more
/// than a program would expect to stay. It has a segment of its own, which goes with it.
const ALONE_FROM: u64 = 256 << 20;

/// Whoever must know an arena's segments before anything names them.
pub trait Registry: Send + Sync {
    /// There is a new segment, unless this refuses it.
    fn add(&self, mapping: &Arc<Mapping>, fd: &Arc<OwnedFd>) -> Result<()>;

    /// Nothing will name this segment again.
    fn remove(&self, segment: u32);
}

/// Segments of shared memory, from which bytes are leased.
pub struct Arena {
    /// The segment that always stays.
    first: (Arc<Mapping>, Arc<OwnedFd>),
    limit: u64,
    /// Whether a lease's new pages are touched at once. A page counts against the memory limit of whoever touches it
    /// first, which for an output would otherwise be the daemon.
    touches: bool,
    /// A forked child must not release its parent's segments.
    owner: u32,
    frozen: AtomicBool,
    registry: OnceLock<Arc<dyn Registry>>,
    state: Mutex<State>,
}

struct State {
    /// Oldest first.
    segments: Vec<Segment>,
    last_number: u32,
    leased: u64,
}

/// Bytes of an arena, until dropped.
#[derive(Debug)]
pub struct Lease {
    arena: Arc<Arena>,
    mapping: Arc<Mapping>,
    extent: Extent,
}

/// A region in an arena, with whatever was leased for it.
#[derive(Debug)]
pub struct Staged {
    /// Where the blocks lie.
    pub region: Region,
    /// The same, for another process.
    pub descriptor: Descriptor,
    /// Must be kept until nobody uses the region.
    pub lease: Option<Lease>,
}

impl Staged {
    /// No blocks.
    pub const NONE: Staged = Staged { region: Region::NONE, descriptor: Descriptor([0; 4]), lease: None };
}

impl Arena {
    /// The machine's memory.
    pub fn default_size() -> u64 {
        let machine = rustix::system::sysinfo();
        machine.totalram as u64 * u64::from(machine.mem_unit)
    }

    /// A rank's arena, of which at most `limit` bytes are leased at a time.
    pub fn new(limit: u64) -> Result<Arc<Arena>> {
        Arena::create(limit, true)
    }

    /// An arena whose pages take no memory until they are written.
    pub fn sparse(limit: u64) -> Result<Arc<Arena>> {
        Arena::create(limit, false)
    }

    fn create(limit: u64, touches: bool) -> Result<Arc<Arena>> {
        let limit = limit.clamp(ALIGNMENT, 1 << 47);
        let first = Segment::new(0, LEAST_ROOM.min(limit.next_multiple_of(ALIGNMENT)))?;
        Ok(Arc::new(Arena {
            first: (first.mapping.clone(), first.fd.clone()),
            limit,
            touches,
            owner: std::process::id(),
            frozen: AtomicBool::new(false),
            registry: OnceLock::new(),
            state: Mutex::new(State { segments: vec![first], last_number: 0, leased: 0 }),
        }))
    }

    /// The most bytes that are leased at a time.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The descriptor of its first segment.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.first.1.as_fd()
    }

    /// Its first segment.
    pub fn first(&self) -> &(Arc<Mapping>, Arc<OwnedFd>) {
        &self.first
    }

    /// Has `registry`, which knows the first segment, told of all later ones. Only the first call counts.
    pub fn register(&self, registry: Arc<dyn Registry>) {
        self.registry.get_or_init(|| registry);
    }

    /// The segment with this number.
    pub fn segment(&self, number: u32) -> Option<Arc<Mapping>> {
        self.find(|segment| segment.mapping.segment() == number)
    }

    #[inline]
    fn find(&self, wanted: impl Fn(&Segment) -> bool) -> Option<Arc<Mapping>> {
        self.state.lock().segments.iter().find(|segment| wanted(segment)).map(|segment| segment.mapping.clone())
    }

    /// From now on, what is freed is neither reused nor discarded, because others may still be using
    /// it and nobody will hear when they are done.
    pub fn freeze(&self) {
        self.frozen.store(true, Relaxed);
    }

    /// Cuts the pages of these ranges, which are addresses, off from all other processes. Their bytes stay as they are,
    /// but from now on neither side sees what the other writes. It must be called at most once.
    pub fn unshare(&self, mut ranges: Vec<Extent>) {
        self.freeze();
        ranges.sort_unstable();
        let page = rustix::param::page_size() as u64;
        for segment in &self.state.lock().segments {
            // A page that is mapped a second time would lose what this process has written since the first.
            let mut done = 0;
            for range in ranges.iter().filter(|&&range| range.len > 0 && segment.holds(range)) {
                let offset = range.offset - segment.mapping.address();
                let (start, end) = ((offset / page * page).max(done), (offset + range.len).next_multiple_of(page));
                if start < end {
                    // Without memory or mappings to spare, there is nothing more to try.
                    let _ = segment.mapping.unshare(&segment.fd, start..end);
                    done = end;
                }
            }
        }
    }

    /// Whether blocks at these addresses lie inside one segment.
    #[inline]
    pub fn holds(&self, blocks: &Blocks) -> bool {
        let hull = blocks.hull(WHOLE);
        hull.len > 0 && self.state.lock().segments.iter().any(|segment| segment.holds(hull))
    }

    /// The region of blocks at these addresses, if the arena [holds](Arena::holds) them.
    pub fn region(&self, blocks: &Blocks) -> Option<Region> {
        let hull = blocks.hull(WHOLE);
        let mapping = self.find(|segment| segment.holds(hull))?;
        Region::new("buffer", &mapping, blocks.rebased(mapping.address()), WHOLE).ok()
    }

    /// Takes `len` bytes, with whatever they last held.
    #[inline]
    pub fn lease(self: &Arc<Self>, len: u64) -> Result<Lease> {
        let mut state = self.state.lock();
        let rounded = len.max(1).checked_next_multiple_of(ALIGNMENT).filter(|&len| len <= self.limit - state.leased);
        let len = rounded.ok_or_else(|| self.no_room(len))?;
        let take = |segment: &mut Segment| segment.take(len).map(|taken| (segment.mapping.clone(), taken));
        let found = if len < ALONE_FROM { state.segments.iter_mut().find_map(take) } else { None };
        let (mapping, (extent, Range { start, end })) = match found {
            Some(found) => found,
            None => take(self.grow(&mut state, len)?).ok_or_else(|| self.no_room(len))?,
        };
        state.leased += len;
        drop(state);
        if start < end && self.touches {
            mapping.advise(start, end, Advice::LinuxPopulateWrite);
        }
        Ok(Lease { arena: self.clone(), mapping, extent })
    }

    #[cold]
    fn no_room(&self, len: u64) -> Error {
        Error::new(ErrorKind::Limit, format!("no room for {len} more bytes in an arena of {}", self.limit))
    }

    /// Adds a segment with room for `len` bytes.
    #[cold]
    fn grow<'a>(&self, state: &'a mut State, len: u64) -> Result<&'a mut Segment> {
        let room = if len < ALONE_FROM {
            // The new segment takes over from the empty ones, which are all too small.
            self.release_empty(state);
            // Growing by at least a quarter keeps segments few, and their replacement rare.
            let wanted = len.max(LEAST_ROOM).max(state.leased / 4);
            wanted.next_multiple_of(1 << (wanted.ilog2() - 2))
        } else {
            len
        };
        state.last_number = state.last_number.checked_add(1).ok_or_else(|| self.no_room(len))?;
        let add = || -> Result<Segment> {
            let segment = Segment::new(state.last_number, room)?;
            self.registry.get().map_or(Ok(()), |registry| registry.add(&segment.mapping, &segment.fd))?;
            Ok(segment)
        };
        let added = add();
        if added.is_err() && self.release_empty(state) {
            return self.grow(state, len);
        }
        state.segments.push(added?);
        state.segments.last_mut().ok_or_else(|| self.no_room(len))
    }

    /// Returns whether there were any.
    fn release_empty(&self, state: &mut State) -> bool {
        self.release(state, |segment| segment.mapping.segment() != 0 && segment.free.is_empty())
    }

    #[cold]
    fn release(&self, state: &mut State, unwanted: impl FnMut(&mut Segment) -> bool) -> bool {
        let before = state.segments.len();
        if self.owner == std::process::id() {
            for segment in state.segments.extract_if(.., unwanted) {
                if let Some(registry) = self.registry.get() {
                    registry.remove(segment.mapping.segment());
                }
                segment.release();
            }
        }
        state.segments.len() < before
    }

    /// Makes room for blocks of these lengths, with at most `window` bytes of each at a time.
    pub fn stage(self: &Arc<Self>, blocks: &Blocks, window: u64) -> Result<Staged> {
        let table = table_len(blocks).next_multiple_of(ALIGNMENT);
        let len = blocks.packed_len(window).saturating_add(table);
        let lease = if len == 0 { None } else { Some(self.lease(len)?) };
        let (mapping, start) = lease.as_ref().map_or((&self.first.0, 0), |lease| (&lease.mapping, lease.extent.offset));
        Ok(describe(Region::new("buffer", mapping, blocks.packed(start + table, window), window)?, lease))
    }

    /// Describes no blocks, or blocks that the arena already [holds](Arena::holds).
    pub fn share(self: &Arc<Self>, blocks: &Blocks) -> Result<Staged> {
        if blocks.count() == 0 {
            return Ok(Staged::NONE);
        }
        let region = self.region(blocks).ok_or_else(|| Error::invalid("buffer", "it lies outside the arena"))?;
        let table = table_len(blocks);
        Ok(describe(region, if table == 0 { None } else { Some(self.lease(table)?) }))
    }

    /// Stages a list of numbers, as one block of little-endian words.
    pub fn store(self: &Arc<Self>, numbers: impl Iterator<Item = u32>) -> Result<Staged> {
        let bytes: Vec<u8> = numbers.flat_map(u32::to_le_bytes).collect();
        let staged = self.stage(&Blocks::single(Extent { offset: 0, len: bytes.len() as u64 }), WHOLE)?;
        staged.region.span_mut(0, 0..u64::MAX).copy_from(bytes[..].into());
        Ok(staged)
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena").field("limit", &self.limit).finish_non_exhaustive()
    }
}

/// The table of listed blocks goes at the start of `lease`.
#[inline]
fn describe(region: Region, lease: Option<Lease>) -> Staged {
    let mut table = (0, 0);
    if let Some(Lease { mapping, extent, .. }) = lease.as_ref().filter(|_| table_len(region.blocks()) > 0) {
        write_table(mapping, extent.offset, region.blocks());
        table = (mapping.segment(), extent.offset);
    }
    Staged { descriptor: Descriptor::new(&region, table), region, lease }
}

fn table_len(blocks: &Blocks) -> u64 {
    if let Blocks::Listed(list) = blocks { list.len() as u64 * TABLE_ENTRY } else { 0 }
}

impl Lease {
    /// The segment that it lies in.
    #[inline]
    pub fn mapping(&self) -> &Arc<Mapping> {
        &self.mapping
    }

    /// Its place in that segment, which may be a little longer than was asked for.
    #[inline]
    pub fn extent(&self) -> Extent {
        self.extent
    }

    /// Where it starts in this process.
    #[inline]
    pub fn address(&self) -> u64 {
        self.mapping.address() + self.extent.offset
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.arena.frozen.load(Relaxed) {
            return;
        }
        let mut state = self.arena.state.lock();
        state.leased -= self.extent.len;
        let is_mine = |segment: &mut Segment| Arc::ptr_eq(&segment.mapping, &self.mapping);
        if self.extent.len >= ALONE_FROM {
            self.arena.release(&mut state, is_mine);
        } else if let Some(segment) = state.segments.iter_mut().find_map(|it| is_mine(it).then_some(it)) {
            segment.free.free_range(self.extent.offset..self.extent.end());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// The size of each segment after the first, of which it allows this many bytes in all.
    struct Known(Mutex<Vec<(u32, u64)>>, u64);

    impl Registry for Known {
        fn add(&self, mapping: &Arc<Mapping>, _: &Arc<OwnedFd>) -> Result<()> {
            let mut known = self.0.lock();
            if known.iter().map(|(_, size)| size).sum::<u64>() + mapping.size() > self.1 {
                return Err(Error::new(ErrorKind::Limit, "refused"));
            }
            known.push((mapping.segment(), mapping.size()));
            Ok(())
        }

        fn remove(&self, segment: u32) {
            self.0.lock().retain(|&(other, _)| other != segment);
        }
    }

    fn registered(most: u64) -> (Arc<Arena>, Arc<Known>) {
        let (arena, known) = (Arena::sparse(1 << 40).unwrap(), Arc::new(Known(Mutex::default(), most)));
        arena.register(known.clone());
        (arena, known)
    }

    #[test]
    fn ever_longer_leases_take_little_more_room_than_the_longest() {
        let (arena, known) = registered(330 * MIB);
        (1..=320).for_each(|len| drop(arena.lease(len * MIB).unwrap()));
        assert_eq!(*known.0.lock(), []);
        assert_eq!(arena.lease(331 * MIB).unwrap_err().to_string(), "refused");
    }

    #[test]
    fn a_repeated_pattern_of_leases_stops_making_segments() {
        let (arena, known) = registered(u64::MAX);
        let round = || {
            for (count, len) in [(1000, MIB), (1, 60 * MIB), (2, 100 * MIB), (1, 150 * MIB)] {
                drop((0..count).map(|_| arena.lease(len).unwrap()).collect::<Vec<_>>());
            }
            known.0.lock().clone()
        };
        let [.., settled] = [(); 4].map(|()| round());
        assert_eq!(round(), settled);
        assert!(settled.len() < 25, "{settled:?}");
    }

    #[test]
    fn a_neighbour_can_tell_that_a_segment_is_released() {
        let arena = Arena::sparse(1 << 40).unwrap();
        let lease = arena.lease(ALONE_FROM).unwrap();
        let neighbours = Mapping::open(&arena.state.lock().segments[1].fd, false).unwrap().numbered(1);
        assert!(!neighbours.is_released());
        drop(lease);
        assert!(neighbours.is_released() && arena.segment(1).is_none());
    }

    #[test]
    fn unshared_bytes_keep_their_values_and_part_from_a_neighbours() {
        let arena = Arena::new(MIB).unwrap();
        let (lease, neighbours) = (arena.lease(MIB).unwrap(), Mapping::open(&arena.fd(), true).unwrap());
        let at = |offset| Extent { offset, len: 1 };
        let write =
            |mapping: &Mapping, offset, byte| mapping.span_mut(at(offset)).unwrap().copy_from([byte][..].into());
        let read = |mapping: &Mapping, offset| mapping.span(at(offset)).unwrap().to_vec()[0];
        write(&neighbours, 100, 1);
        arena.unshare([100, 200].map(|offset| at(lease.address() + offset)).into());
        write(&neighbours, 100, 2);
        write(lease.mapping(), 200, 3);
        write(&neighbours, MIB - 1, 4);
        assert_eq!([read(lease.mapping(), 100), read(&neighbours, 200), read(lease.mapping(), MIB - 1)], [1, 0, 4]);
    }

    #[test]
    fn every_page_is_unshared_even_if_the_kernel_takes_no_advice_and_gives_no_descriptor() {
        let arena = Arena::new(MIB).unwrap();
        let (lease, neighbours) = (arena.lease(MIB).unwrap(), Mapping::open(&arena.fd(), true).unwrap());
        let unshare = || {
            refuse_in_this_thread(libc::SYS_madvise, libc::EINVAL);
            refuse_in_this_thread(libc::SYS_fcntl, libc::EMFILE);
            arena.unshare(vec![Extent { offset: lease.address(), len: MIB }]);
        };
        std::thread::scope(|scope| scope.spawn(unshare).join().unwrap());
        neighbours.span_mut(lease.extent()).unwrap().copy_from(vec![1; MIB as usize][..].into());
        assert!(!lease.mapping().span(lease.extent()).unwrap().to_vec().contains(&1));
    }

    fn refuse_in_this_thread(system_call: libc::c_long, error: libc::c_int) {
        use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};

        let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut steps = [
            step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
            step(BPF_JMP | BPF_JEQ, system_call as u32, 1),
            step(BPF_RET, libc::SECCOMP_RET_ERRNO | error as u32, 0),
            step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        ];
        let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        rustix::thread::set_no_new_privs(true).unwrap();
        // SAFETY: the kernel only reads the filter, which outlives the call.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const filter) }, 0);
    }

    #[test]
    fn a_ranks_lease_has_its_pages_before_anybody_writes_it() {
        let arena = Arena::new(4 * MIB).unwrap();
        let allocated = || rustix::fs::fstat(arena.fd()).unwrap().st_blocks as u64 * 512;
        let _lease = arena.lease(3 * MIB).unwrap();
        assert!(allocated() >= 3 * MIB);
        assert!(arena.lease(2 * MIB).unwrap_err().to_string().contains("no room"));
    }
}
