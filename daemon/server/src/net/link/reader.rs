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
        mut input: impl FnMut(&mut [u8]) -> Poll<usize>,
        pool: &Rc<Pool>,
        mut take: impl FnMut(Header, Option<Scratch>) -> io::Result<()>,
    ) -> io::Result<bool> {
        let limit = opener.received() + QUOTA;
        while opener.received() < limit {
            let Poll::Ready(count) = input(opener.space()) else { return Ok(false) };
            opener.filled(count);
            while self.open_record((sealer, opener), pool, &mut take)? {}
        }
        Ok(true)
    }

    /// Returns false if no record is whole.
    #[inline]
    fn open_record(
        &mut self,
        (sealer, opener): (&mut Sealer, &mut Opener),
        pool: &Rc<Pool>,
        take: &mut impl FnMut(Header, Option<Scratch>) -> io::Result<()>,
    ) -> io::Result<bool> {
        let Some((priority, len)) = opener.waiting() else {
            // There may be a damaged header to report.
            return opener.peek(sealer).map(|_| false).map_err(io::Error::other);
        };
        let partial = self.partial.get_mut(usize::from(priority)).ok_or_else(nonsense)?;
        match partial {
            Some((_, payload, filled)) => {
                let place = payload.bytes_mut().get_mut(*filled..*filled + len).ok_or_else(nonsense)?;
                opener.open_into(sealer, place).map_err(io::Error::other)?;
                *filled += len;
                if let Some((header, payload, _)) =
                    partial.take_if(|(header, _, filled)| *filled == header.payload_len())
                {
                    take(header, Some(payload))?;
                }
            }
            None if len == 0 => opener.open_into(sealer, &mut []).map_err(io::Error::other)?,
            None => {
                *partial = unpack(opener.peek(sealer).map_err(io::Error::other)?.unwrap_or_default(), pool, take)?;
                opener.consume();
            }
        }
        Ok(true)
    }
}

/// Takes a record's whole frames. It may end with a header, whose payload is then in later records.
#[inline]
fn unpack(
    mut bytes: &[u8],
    pool: &Rc<Pool>,
    take: &mut impl FnMut(Header, Option<Scratch>) -> io::Result<()>,
) -> io::Result<Partial> {
    while !bytes.is_empty() {
        let (header, rest) = bytes.split_first_chunk().ok_or_else(nonsense)?;
        let header = Header::from_bytes(header);
        let mut payload = match header.kind() {
            Some(FrameKind::Control | FrameKind::Data | FrameKind::Eager) => Some(pool.take(header.payload_len())),
            Some(_) if header.payload_len() == 0 => None,
            _ => return Err(nonsense()),
        };
        if rest.is_empty() && header.payload_len() > 0 {
            return Ok(payload.map(|payload| (header, payload, 0)));
        }
        let here;
        (here, bytes) = rest.split_at_checked(header.payload_len()).ok_or_else(nonsense)?;
        if let Some(payload) = &mut payload {
            payload.bytes_mut().copy_from_slice(here);
        }
        take(header, payload)?;
    }
    Ok(None)
}
