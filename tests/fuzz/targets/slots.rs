//! Any words in a slot, in its error and in a table of blocks: no panic, and no span outside the arena.

#![no_main]

#[path = "../../../proto/shm/tests/harness/mod.rs"]
mod harness;

use std::sync::LazyLock;

use harness::garbage::Queue;

static PORT: LazyLock<Queue> = LazyLock::new(Queue::new);

libfuzzer_sys::fuzz_target!(|input: (u8, [u64; 15], [u64; 2], Vec<u64>)| {
    let (size, command, [mark, state], table) = input;
    // The command, the rank's marks and the daemon's each start a line of 16 words.
    let mut slot = [0; 48];
    slot[..15].copy_from_slice(&command);
    (slot[16], slot[32]) = (mark, state);
    PORT.scribble(&slot, &table, u32::from(size % 16) + 1);
});
