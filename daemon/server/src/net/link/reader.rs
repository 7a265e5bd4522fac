//! Opens a link's records, and puts their frames together.

use std::{io, rc::Rc, task::Poll};

use muster_engine::{FrameKind, Header, Pool, Scratch};
use muster_wire::{Opener, Sealer};

/// After this many bytes the engine gets its turn, while they are still in cache.
const QUOTA: u64 = 256 << 10;

/// A frame whose payload is still arriving, and how much of it has.
type Partial = Option<(Header, Scratch, usize)>;

#[derive(Default)]
pub(super) struct Reader {
    /// One for each priority.
    partial: [Partial; 2],
    pub(super) received: u64,
}

fn nonsense() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it sent a frame that makes no sense")
}

impl Reader {
    /// Passes whole frames to `take`. Returns true if it stopped although `input` may have more.
    #[inline]
    pub(super) fn read(
        &mut self,
        (sealer, opener): (&mut Sealer, &mut Opener),
        mut input: impl FnMut(&mut [u8]) -> Poll<io::Result<usize>>,
        pool: &Rc<Pool>,
        mut take: impl FnMut(Header, Option<Scratch>) -> io::Result<()>,
    ) -> io::Result<bool> {
        let limit = self.received + QUOTA;
        while self.received < limit {
            let Poll::Ready(count) = input(opener.space())? else { return Ok(false) };
            if count == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            opener.filled(count);
            self.received += count as u64;
            while let Some([priority, frames @ ..]) = opener.peek(sealer).map_err(io::Error::other)? {
                let partial = self.partial.get_mut(usize::from(*priority)).ok_or_else(nonsense)?;
                unpack(frames, partial, pool, &mut take)?;
                opener.consume();
            }
        }
        Ok(true)
    }
}

/// A record begins with the rest of any `partial` frame, and never ends inside a header.
#[inline]
fn unpack(
    mut bytes: &[u8],
    partial: &mut Partial,
    pool: &Rc<Pool>,
    take: &mut impl FnMut(Header, Option<Scratch>) -> io::Result<()>,
) -> io::Result<()> {
    while !bytes.is_empty() {
        let (header, mut payload, filled) = match partial.take() {
            Some(partial) => partial,
            None => {
                let (header, after) = bytes.split_first_chunk().ok_or_else(nonsense)?;
                let header = Header::from_bytes(header);
                bytes = after;
                match header.kind() {
                    Some(FrameKind::Control | FrameKind::Data | FrameKind::Eager) => {
                        (header, pool.take(header.payload_len()), 0)
                    }
                    Some(_) if header.payload_len() == 0 => {
                        take(header, None)?;
                        continue;
                    }
                    _ => return Err(nonsense()),
                }
            }
        };
        let (here, later) = bytes.split_at(bytes.len().min(header.payload_len() - filled));
        let end = filled + here.len();
        payload.bytes_mut()[filled..end].copy_from_slice(here);
        if end == header.payload_len() {
            take(header, Some(payload))?;
        } else {
            *partial = Some((header, payload, end));
        }
        bytes = later;
    }
    Ok(())
}
