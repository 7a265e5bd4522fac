//! One direction's keys, which change as its stream goes on.

use aws_lc_rs::{
    aead::{AES_128_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, Tag, UnboundKey},
    hkdf::{HKDF_SHA256, Prk},
};

use crate::header::{HEADER_LEN, TAG_LEN};

/// The bytes in the secret of one direction.
pub const SECRET_LEN: usize = 32;

/// A key serves for 16 GiB of the stream, well under the 360 GiB that TLS 1.3 allows this cipher.
pub(crate) const EPOCH_BITS: u32 = if cfg!(test) { 20 } else { 34 };

/// The secrets of one end of a link. The other end has them the other way round.
pub struct Keys {
    /// Seals what this end sends.
    pub send: [u8; SECRET_LEN],
    /// Opens what it receives.
    pub receive: [u8; SECRET_LEN],
}

pub(crate) struct Cipher {
    secret: Prk,
    key: LessSafeKey,
    epoch: u64,
}

fn nonce(position: u64) -> Nonce {
    let mut nonce = [0; NONCE_LEN];
    nonce[..8].copy_from_slice(&position.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}

impl Cipher {
    pub(crate) fn new(secret: [u8; SECRET_LEN]) -> Cipher {
        Cipher::derive(Prk::new_less_safe(HKDF_SHA256, &secret), 0)
    }

    fn derive(secret: Prk, epoch: u64) -> Cipher {
        let key = secret.expand(&[b"muster record key"], &AES_128_GCM).expect("a key is shorter than HKDF's limit");
        Cipher { key: LessSafeKey::new(UnboundKey::from(key)), secret, epoch }
    }

    /// Positions only rise, so an old key is dropped for good.
    #[inline]
    fn key_at(&mut self, position: u64) -> &LessSafeKey {
        while self.epoch < position >> EPOCH_BITS {
            let next = self.secret.expand(&[b"muster next secret"], HKDF_SHA256).expect("it is one hash long").into();
            *self = Cipher::derive(next, self.epoch + 1);
        }
        &self.key
    }

    #[inline]
    pub(crate) fn seal(&mut self, position: u64, header: [u8; HEADER_LEN], payload: &mut [u8]) -> Tag {
        let sealed = self.key_at(position).seal_in_place_separate_tag(nonce(position), Aad::from(header), payload);
        sealed.expect("a record is shorter than the cipher's limit")
    }

    /// Fills `target` with the sealed `parts` and their tag.
    #[inline]
    pub(crate) fn seal_to(&mut self, position: u64, header: [u8; HEADER_LEN], parts: [&[u8]; 2], target: &mut [u8]) {
        let (key, (first, last)) = (self.key_at(position), target.split_at_mut(parts[0].len()));
        let sealed = key.seal_out_of_place_scatter(nonce(position), Aad::from(header), parts[0], first, parts[1], last);
        sealed.expect("a record is shorter than the cipher's limit")
    }

    /// Returns whether the record is genuine, and as long as `target`.
    #[inline]
    pub(crate) fn open_to(
        &mut self,
        position: u64,
        header: [u8; HEADER_LEN],
        payload_and_tag: &[u8],
        target: &mut [u8],
    ) -> bool {
        let (payload, tag) = payload_and_tag.split_at(payload_and_tag.len() - TAG_LEN);
        self.key_at(position).open_separate_gather(nonce(position), Aad::from(header), payload, tag, target).is_ok()
    }

    /// Returns whether the record is genuine.
    #[inline]
    pub(crate) fn open(&mut self, position: u64, header: [u8; HEADER_LEN], payload_and_tag: &mut [u8]) -> bool {
        const { assert!(TAG_LEN == aws_lc_rs::aead::MAX_TAG_LEN) };
        self.key_at(position).open_in_place(nonce(position), Aad::from(header), payload_and_tag).is_ok()
    }
}
