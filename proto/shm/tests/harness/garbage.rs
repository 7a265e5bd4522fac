//! What a broken rank can do to those who read its words.

use std::{ptr, sync::Arc};

use muster_api::{Extent, Kind};
use muster_shm::{
    Descriptor, Mapping,
    rings::{Command, Rings, SLOTS, Slot},
};

use super::{Table, Way, kinds};

/// The operations in a run, which use as many entries.
const OPERATIONS: usize = 3;
const SIZE: u32 = 3;
const LINE: usize = 128;
/// The bytes of the arena in which descriptors are opened.
pub const ARENA: u64 = 1 << 16;

fn write(mapping: &Mapping, offset: u64, word: u64) {
    mapping.span_mut(Extent { offset, len: 8 }).unwrap().copy_from(word.to_le_bytes()[..].into());
}

fn read(mapping: &Mapping, offset: u64) -> u64 {
    u64::from_le_bytes(mapping.span(Extent { offset, len: 8 }).unwrap().to_vec().try_into().unwrap())
}

/// Where the control words of a board and its record lie: in every line that a clean run leaves changed.
pub fn control_words() -> Vec<(usize, u64)> {
    let mut table = Table::new(SIZE, 0);
    for _ in 0..OPERATIONS {
        let case = table.case(Kind::Barrier, 0);
        (0..SIZE).for_each(|me| table.call_as(me, &case, Way::Shared, false));
    }
    table.run_right("barriers");
    table.board.set_daemon_active(true);
    // A failure shows where a member's error lies.
    table.board.fail(muster_api::Rank(0), 0, &muster_api::Error::invalid("nothing", "no reason"));
    let mut words = Vec::new();
    for (memory, raw) in table.raw.iter().enumerate() {
        let bytes = raw.span(Extent { offset: 0, len: raw.size() }).unwrap().to_vec();
        let used = bytes.chunks(LINE).enumerate().filter(|(_, line)| line.iter().any(|&byte| byte != 0));
        words.extend(used.flat_map(|(line, _)| (0..12).map(move |word| (memory, (line * LINE + word * 8) as u64))));
    }
    words
}

/// One write to a board: after so many steps, to that control word, this value or this change of bits.
pub type Scribble = (u8, u16, u64, bool);

/// Runs a few operations on a board that is scribbled on, and asks it all that a daemon does.
pub fn scribble_on_board(
    words: &[(usize, u64)],
    seed: u64,
    operations: [(u8, u8); OPERATIONS],
    scribbles: &[Scribble],
) -> Table {
    let (mut table, kinds) = (Table::new(SIZE, seed), kinds().collect::<Vec<_>>());
    for (kind, count) in operations {
        let count = [0, 1, 90, 300, 300, 1400, 1400, 17_000][usize::from(count) % 8];
        let case = table.case(kinds[usize::from(kind) % kinds.len()], count);
        table.all_call(&case);
    }
    for &(steps, word, value, flip) in scribbles {
        (0..steps % 4).for_each(|_| _ = table.step());
        let (memory, offset) = words[usize::from(word) % words.len()];
        write(&table.raw[memory], offset, if flip { read(&table.raw[memory], offset) ^ value } else { value });
        table.ring();
        let sequence = table.board.finished_by_all();
        let _ = (table.board.called(sequence), table.board.check(sequence));
        assert!(table.board.timeout(sequence, Default::default()).ranks().iter().all(|&rank| rank < SIZE));
    }
    table.run();
    table
}

/// A rank's rings and arena, as the rank can write to them.
pub struct Queue {
    rings: Rings,
    raw: Mapping,
    arena: Arc<Mapping>,
}

impl Queue {
    pub fn new() -> Queue {
        let (rings, fd) = Rings::create().unwrap();
        let arena = Arc::new(Mapping::create("arena", ARENA).unwrap().0);
        Queue { rings, raw: Mapping::open(&fd, true).unwrap(), arena }
    }

    /// Writes `slot` over a slot and `table` to the arena and the slot's error, then reads them as
    /// either side does. Returns how many descriptors opened.
    pub fn scribble(&self, slot: &[u64], table: &[u64], size: u32) -> usize {
        // The event comes first, and the errors follow the slots.
        let start = (ptr::from_ref(self.rings.slot(0)).addr() - ptr::from_ref(self.rings.event()).addr()) as u64;
        let errors = start + (SLOTS * size_of::<Slot>()) as u64;
        let padded =
            |words: &[u64], len| words.iter().copied().chain([0].into_iter().cycle()).take(len).collect::<Vec<_>>();
        for (offset, word) in (0..).step_by(8).zip(padded(slot, size_of::<Slot>() / 8)) {
            write(&self.raw, start + offset, word);
        }
        for (offset, word) in (0..).step_by(8).zip(padded(table, 32)) {
            write(&self.arena, offset, word);
            write(&self.raw, errors + offset, word);
        }
        let _ = self.rings.outcome(0).map(|outcome| outcome.map_err(|error| error.to_string()));
        let Some(Command::Post { signature, input, output, .. }) = self.rings.slot(0).command() else { return 0 };
        let _ = (signature.check(size), signature.to_string());
        let from = self.rings.slot(0).rank_marks().0;
        [input, output]
            .into_iter()
            .flat_map(|side| [1, size].map(|count| self.open(side, count, from)))
            .flatten()
            .count()
    }

    fn open(&self, descriptor: Descriptor, count: u32, from: u64) -> Option<()> {
        let region = descriptor.open("input", &self.arena, count).ok()?;
        for (block, start) in (0..=count).flat_map(|block| [(block, 0), (block, from)]) {
            let bytes = region.span(block, start..u64::MAX).as_payload();
            let offset = (bytes.as_ptr().addr() as u64).wrapping_sub(self.arena.address());
            assert!(bytes.is_empty() || Extent { offset, len: bytes.len() as u64 }.end() <= ARENA, "{region:?}");
        }
        Some(())
    }
}
