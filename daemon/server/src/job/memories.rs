//! The segments in which the data of a job's local ranks lies. They outlive their ranks, whose inputs may still be read.

use std::{collections::BTreeMap, os::fd::OwnedFd, sync::Arc};

use muster_api::{Error, ErrorKind, Rank, Result};
use muster_shm::{Arena, Mapping, Memfds, Memory, Registry, Segments};
use parking_lot::RwLock;

use super::limits::{Allowance, Claim, Permit};

struct Segment {
    mapping: Arc<Mapping>,
    fd: Arc<OwnedFd>,
    _permits: Vec<Permit>,
}

pub(crate) struct Memories {
    allowance: Allowance,
    max_arena: u64,
    inline_limit: u64,
    /// By the memory's [id](Memory::id) and the segment's number.
    segments: RwLock<BTreeMap<(u32, u32), Segment>>,
}

impl Memories {
    pub(crate) fn new(allowance: Allowance, max_arena: u64, inline_limit: u64) -> Arc<Self> {
        Arc::new(Memories { allowance, max_arena, inline_limit, segments: RwLock::default() })
    }

    pub(crate) fn mapping(&self, memory: u32, segment: u32) -> Option<Arc<Mapping>> {
        self.segments.read().get(&(memory, segment)).map(|segment| segment.mapping.clone())
    }

    pub(crate) fn descriptor(&self, memory: u32, segment: u32) -> Option<Arc<OwnedFd>> {
        self.segments.read().get(&(memory, segment)).map(|segment| segment.fd.clone())
    }

    /// Maps a segment that `rank` has made.
    pub(crate) fn add(self: &Arc<Self>, rank: Rank, number: u32, fd: OwnedFd) -> Result<RankArena> {
        let (id, files) = (Memory::Arena.id(rank), Memfds::open(&fd)?);
        if self.mapping(id, number).is_some() {
            return Err(Error::invalid("session", format!("its arena has a segment {number} already")));
        }
        let held: u64 = self.segments.read().range((id, 0)..=(id, u32::MAX)).map(|(_, it)| it.mapping.size()).sum();
        let (size, most) = (held + files.size(), self.max_arena);
        if size > most {
            let message = format!("an arena of {size} bytes is past the daemon's max-arena of {most}");
            return Err(Error::new(ErrorKind::Limit, message));
        }
        let _permits = self.allowance.shared_memory(files.size(), files.count())?;
        let mapping = Arc::new(Mapping::new(&files, true)?.numbered(number));
        Ok(self.insert(id, mapping, Arc::new(fd), _permits))
    }

    pub(crate) fn insert(
        self: &Arc<Self>,
        id: u32,
        known: Arc<Mapping>,
        fd: Arc<OwnedFd>,
        _permits: Vec<Permit>,
    ) -> RankArena {
        self.segments.write().insert((id, known.segment()), Segment { mapping: known.clone(), fd, _permits });
        RankArena { memories: self.clone(), id, known }
    }

    pub(crate) fn remove(&self, memory: u32, segment: u32) {
        // Unmapping takes a while, so it happens after the lock is released.
        let _removed = self.segments.write().remove(&(memory, segment));
    }

    /// Makes the arena in which the daemon keeps the bytes of a rank's gRPC calls.
    pub(crate) fn add_inline(self: &Arc<Self>, rank: Rank) -> Result<Arc<Arena>> {
        let (arena, registry) =
            (Arena::sparse(self.inline_limit)?, Inline { memories: self.clone(), id: Memory::Inline.id(rank) });
        let (mapping, fd) = arena.first();
        registry.add(mapping, fd)?;
        arena.register(Arc::new(registry));
        Ok(arena)
    }

    pub(crate) fn clear(&self) {
        let _removed = std::mem::take(&mut *self.segments.write());
    }
}

/// One rank's arena.
#[derive(Clone)]
pub(crate) struct RankArena {
    memories: Arc<Memories>,
    id: u32,
    /// The first segment, which is found without a lock.
    known: Arc<Mapping>,
}

impl Segments for RankArena {
    #[inline]
    fn get(&self, segment: u32) -> Option<Arc<Mapping>> {
        if segment == self.known.segment() { Some(self.known.clone()) } else { self.memories.mapping(self.id, segment) }
    }
}

struct Inline {
    memories: Arc<Memories>,
    id: u32,
}

impl Registry for Inline {
    fn add(&self, mapping: &Arc<Mapping>, fd: &Arc<OwnedFd>) -> Result<()> {
        Claim::Running.check()?;
        let allowance = &self.memories.allowance;
        let mut _permits = allowance.shared_memory(mapping.size(), mapping.files())?;
        _permits.push(allowance.inline_bytes(mapping.size())?);
        self.memories.insert(self.id, mapping.clone(), fd.clone(), _permits);
        Ok(())
    }

    fn remove(&self, segment: u32) {
        self.memories.remove(self.id, segment);
    }
}
