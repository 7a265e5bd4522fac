//! An error in shared memory.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use muster_api::{Error, ErrorKind, v1};
use prost::Message;

use crate::mapping::Shared;

const WORDS: usize = 511;
const MOST_TEXT: usize = 1024;
/// A rank takes at most three bytes.
const MOST_RANKS: usize = 960;

/// Whoever stores an error publishes it through some other word.
#[repr(C)]
pub(crate) struct ErrorCell {
    len: AtomicU64,
    words: [AtomicU64; WORDS],
}

// SAFETY: atomics alone.
unsafe impl Shared for ErrorCell {}

impl ErrorCell {
    #[cold]
    pub(crate) fn store(&self, error: &Error) {
        let mut message = v1::Error::from(error.clone());
        message.ranks.truncate(MOST_RANKS);
        while message.message.len() > MOST_TEXT {
            message.message.pop();
        }
        let mut bytes = message.encode_to_vec();
        self.len.store(bytes.len() as u64, Relaxed);
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        for (word, bytes) in self.words.iter().zip(bytes.as_chunks().0) {
            word.store(u64::from_le_bytes(*bytes), Relaxed);
        }
    }

    #[cold]
    pub(crate) fn load(&self) -> Error {
        let bytes = self.words.iter().flat_map(|word| word.load(Relaxed).to_le_bytes());
        let bytes: Vec<u8> = bytes.take(self.len.load(Relaxed) as usize).collect();
        match v1::Error::decode(&bytes[..]) {
            Ok(error) if !error.message.is_empty() => error.into(),
            _ => Error::new(ErrorKind::Aborted, "the group has failed, and the reason was overwritten"),
        }
    }
}
