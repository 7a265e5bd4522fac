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
    /// The same key in `ring`, where [that is faster](prefers_ring).
    in_ring: Option<Box<ring::aead::LessSafeKey>>,
    epoch: u64,
}

fn nonce(position: u64) -> Nonce {
    let mut nonce = [0; NONCE_LEN];
    nonce[..8].copy_from_slice(&position.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}

fn for_ring(position: u64, header: [u8; HEADER_LEN]) -> (ring::aead::Nonce, ring::aead::Aad<[u8; HEADER_LEN]>) {
    (ring::aead::Nonce::assume_unique_for_key(*nonce(position).as_ref()), ring::aead::Aad::from(header))
}

/// AWS-LC uses vector AES only with AVX-512. Without that, as on Zen 3, `ring` is faster by more than the copy that
/// it needs, since it works only in place.
fn prefers_ring() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

impl Cipher {
    pub(crate) fn new(secret: [u8; SECRET_LEN]) -> Cipher {
        Cipher::derive(Prk::new_less_safe(HKDF_SHA256, &secret), 0)
    }

    fn derive(secret: Prk, epoch: u64) -> Cipher {
        let mut bytes = [0; 16];
        let filled = secret.expand(&[b"muster record key"], &AES_128_GCM).and_then(|key| key.fill(&mut bytes));
        let key = filled.and_then(|()| UnboundKey::new(&AES_128_GCM, &bytes)).expect("that is this cipher's length");
        let in_ring = ring::aead::UnboundKey::new(&ring::aead::AES_128_GCM, &bytes).ok().filter(|_| prefers_ring());
        let in_ring = in_ring.map(|key| Box::new(ring::aead::LessSafeKey::new(key)));
        Cipher { key: LessSafeKey::new(key), in_ring, secret, epoch }
    }

    /// Positions only rise, so an old key is dropped for good.
    #[inline]
    fn at(&mut self, position: u64) -> &Cipher {
        while self.epoch < position >> EPOCH_BITS {
            let next = self.secret.expand(&[b"muster next secret"], HKDF_SHA256).expect("it is one hash long").into();
            *self = Cipher::derive(next, self.epoch + 1);
        }
        self
    }

    #[inline]
    pub(crate) fn seal(&mut self, position: u64, header: [u8; HEADER_LEN], payload: &mut [u8]) -> Tag {
        let sealed = self.at(position).key.seal_in_place_separate_tag(nonce(position), Aad::from(header), payload);
        sealed.expect("a record is shorter than the cipher's limit")
    }

    /// Fills `target` with the sealed `parts` and their tag.
    #[inline]
    pub(crate) fn seal_to(&mut self, position: u64, header: [u8; HEADER_LEN], parts: [&[u8]; 2], target: &mut [u8]) {
        let (Cipher { key, in_ring, .. }, (first, last)) = (self.at(position), target.split_at_mut(parts[0].len()));
        if let Some(key) = in_ring {
            first.copy_from_slice(parts[0]);
            last[..parts[1].len()].copy_from_slice(parts[1]);
            let ((nonce, header), (payload, tag)) =
                (for_ring(position, header), target.split_at_mut(target.len() - TAG_LEN));
            let sealed = key.seal_in_place_separate_tag(nonce, header, payload);
            return tag.copy_from_slice(sealed.expect("a record is shorter than the cipher's limit").as_ref());
        }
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
        self.at(position).key.open_separate_gather(nonce(position), Aad::from(header), payload, tag, target).is_ok()
    }

    /// Returns whether the record is genuine.
    #[inline]
    pub(crate) fn open(&mut self, position: u64, header: [u8; HEADER_LEN], payload_and_tag: &mut [u8]) -> bool {
        const { assert!(TAG_LEN == aws_lc_rs::aead::MAX_TAG_LEN) };
        if let Some(key) = &self.at(position).in_ring {
            let (nonce, header) = for_ring(position, header);
            return key.open_in_place(nonce, header, payload_and_tag).is_ok();
        }
        self.key.open_in_place(nonce(position), Aad::from(header), payload_and_tag).is_ok()
    }
}
