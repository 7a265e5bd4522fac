//! One direction's keys, which change as its stream goes on.
//!
//! The cipher is AEGIS-128X2 (RFC 10032). On a processor without vector AES, AES-GCM alone would take most of a core at
//! 10 Gbit/s. On one with it, this variant is twice as fast as AEGIS-128L, and elsewhere about as fast.

use aegis::aegis128x2::{Aegis128X2, Key, Tag};
use aws_lc_rs::hkdf::{HKDF_SHA256, Prk};

use crate::header::{HEADER_LEN, TAG_LEN};

/// The bytes in the secret of one direction.
pub const SECRET_LEN: usize = 32;

/// A key serves for 16 GiB of the stream, far under the cipher's limit.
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
    key: Key,
    /// Positions are mixed with this, as in TLS, so that no two links have the same nonces.
    nonce_mask: u128,
    epoch: u64,
}

impl Cipher {
    pub(crate) fn new(secret: [u8; SECRET_LEN]) -> Cipher {
        Cipher::derive(Prk::new_less_safe(HKDF_SHA256, &secret), 0)
    }

    fn derive(secret: Prk, epoch: u64) -> Cipher {
        let mut halves = [[0; 16]; 2];
        let expanded = secret.expand(&[b"muster record key and nonce"], HKDF_SHA256);
        expanded.and_then(|bytes| bytes.fill(halves.as_flattened_mut())).expect("it is one hash long");
        Cipher { key: halves[0], nonce_mask: u128::from_le_bytes(halves[1]), secret, epoch }
    }

    /// The cipher for the record at `position`. Positions only rise, so an old key is dropped for good.
    #[inline]
    fn at(&mut self, position: u64) -> Aegis128X2<TAG_LEN> {
        while self.epoch < position >> EPOCH_BITS {
            let next = self.secret.expand(&[b"muster next secret"], HKDF_SHA256).expect("it is one hash long").into();
            *self = Cipher::derive(next, self.epoch + 1);
        }
        Aegis128X2::new(&self.key, &(self.nonce_mask ^ u128::from(position)).to_le_bytes())
    }

    /// Seals a payload whose last bytes are still in `rest`, and not yet in their place.
    #[inline]
    pub(crate) fn seal(
        &mut self,
        position: u64,
        header: [u8; HEADER_LEN],
        payload: &mut [u8],
        rest: &[u8],
    ) -> Tag<TAG_LEN> {
        if rest.is_empty() {
            return self.at(position).encrypt_in_place(payload, &header);
        }
        let mut encryptor = self.at(position).encryptor(&header);
        let (first, last) = payload.split_at_mut(payload.len() - rest.len());
        encryptor.update_in_place(first);
        encryptor.update(rest, last);
        encryptor.finalize()
    }

    /// Opens a payload where it lies, or into `target`, which is as long. Returns whether the record is genuine.
    #[inline]
    pub(crate) fn open(
        &mut self,
        position: u64,
        header: [u8; HEADER_LEN],
        (payload, tag): (&mut [u8], &Tag<TAG_LEN>),
        target: Option<&mut [u8]>,
    ) -> bool {
        let cipher = self.at(position);
        let Some(target) = target else { return cipher.decrypt_in_place(payload, tag, &header).is_ok() };
        let mut decryptor = cipher.decryptor(&header, target);
        decryptor.update(payload).is_ok() && decryptor.finalize(tag).is_ok()
    }
}
