//! Any words in a board's header, marks and entries while operations run: no panic, and no stray write.

#![no_main]

#[path = "../../../proto/shm/tests/harness/mod.rs"]
mod harness;

use std::sync::LazyLock;

use harness::garbage::{Scribble, control_words, scribble_on_board};

static WORDS: LazyLock<Vec<(usize, u64)>> = LazyLock::new(control_words);

libfuzzer_sys::fuzz_target!(|input: (u8, [(u8, u8); 3], Vec<Scribble>)| {
    let (seed, operations, scribbles) = input;
    scribble_on_board(&WORDS, seed.into(), operations, &scribbles);
});
