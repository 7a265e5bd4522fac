//! The records that links carry once their handshake is over. There is no I/O here.
//!
//! Each direction of a link is a stream of records, numbered by the position of their first byte:
//!
//! | Bytes | Field |
//! |---|---|
//! | 3 | the length of the payload |
//! | 1 | the channel, by which a user may keep several streams apart |
//! | 4 | a check on those two and the position, so that a damaged length is not waited for |
//! | 8 | how many bytes of the other direction have been opened |
//! | up to [`MAX_PAYLOAD`] | the payload, in AEGIS-128X2 with the position as its nonce |
//! | 16 | the tag, over all of the above; zeros on a plaintext link |
//!
//! A [`Sealer`] keeps what it has sealed until the peer's [`Opener`] has acknowledged it. So a stream outlives its
//! connection: [`Sealer::rewind`] and [`Opener::restart`] carry it on over another, with the same sealed bytes.
//!
//! A link may have several such pairs of streams, its subflows. [`Flows`] says how many, and a [`Striper`] what each carries.

#![forbid(unsafe_code)]

mod cipher;
mod flows;
mod header;
mod opener;
mod replay;
mod sealer;
mod striper;
#[cfg(test)]
mod tests;

pub use cipher::{Keys, SECRET_LEN};
pub use flows::{Flows, MOST_SUBFLOWS};
pub use header::{MAX_PAYLOAD, MAX_RECORD, RecordError};
pub use opener::Opener;
pub use replay::SharedRing;
pub use sealer::Sealer;
pub use striper::{Load, Striper};

/// The two directions of a link. Without keys its records are neither encrypted nor protected from change.
///
/// Keys must never be used for a second link, since its nonces would start again.
pub fn records(keys: Option<Keys>) -> (Sealer, Opener) {
    let (send, receive) = keys.map(|keys| (keys.send, keys.receive)).unzip();
    (Sealer::new(send.map(cipher::Cipher::new)), Opener::new(receive.map(cipher::Cipher::new)))
}
