//! Opens a link's records, and puts their frames together. Bulk records are put back in order, whichever subflow
//! has brought them. One that comes before its turn is held, so that nothing waits behind it; grants bound how many do.

use std::{collections::BTreeMap, io, rc::Rc, task::Poll};

use muster_engine::{FrameKind, Header, Pool, Scratch};
use muster_wire::{Opener, Sealer};

use super::frame::{POSITION, Position, Priority};

/// The read that passes this many bytes is the last before the engine gets its turn, while they are still in cache.
const QUOTA: u64 = 256 << 10;

/// A frame whose payload is still arriving, and how much of it has.
type Partial = Option<(Header, Scratch, usize)>;

#[derive(Default)]
pub(super) struct Reader {
    urgent: Partial,
    /// Where this subflow's next bulk record stands.
    next: Position,
    /// The rest serves the whole link, and so is used only in its first subflow.
    bulk: Partial,
    taken: Position,
    /// By their numbers, each with the number of urgent records that come first.
    held: BTreeMap<u64, (u64, Scratch)>,
}

fn nonsense() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it sent a frame that makes no sense")
}

impl Reader {
    /// Passes whole frames to `take`. Returns true if it stopped although `input` may have more. `first` is the reader
    /// of the link's first subflow, unless this is that.
    #[inline]
    pub(super) fn read(
        &mut self,
        (sealer, opener): (&mut Sealer, &mut Opener),
        mut first: Option<&mut Reader>,
        mut input: impl FnMut(&mut [u8]) -> Poll<usize>,
        pool: &Rc<Pool>,
        mut take: impl FnMut(Header, Option<Scratch>) -> io::Result<()>,
    ) -> io::Result<bool> {
        let limit = opener.received() + QUOTA;
        while opener.received() < limit {
            let Poll::Ready(count) = input(opener.space()) else { return Ok(false) };
            opener.filled(count);
            while self.open_record((sealer, opener), first.as_deref_mut(), pool, &mut take)? {}
        }
        Ok(true)
    }

    /// Returns false if no record is whole.
    #[inline]
    fn open_record(
        &mut self,
        (sealer, opener): (&mut Sealer, &mut Opener),
        first: Option<&mut Reader>,
        pool: &Rc<Pool>,
        take: &mut impl FnMut(Header, Option<Scratch>) -> io::Result<()>,
    ) -> io::Result<bool> {
        let Some((channel, len)) = opener.waiting() else {
            // There may be a damaged header to report.
            return opener.peek(sealer).map(|_| false).map_err(io::Error::other);
        };
        let mut open_into = |place: &mut [u8]| opener.open_into(sealer, place).map_err(io::Error::other);
        let link = match channel {
            _ if len == 0 => return open_into(&mut []).map(|()| true),
            POSITION if len == size_of::<Position>() => {
                return open_into(bytemuck::bytes_of_mut(&mut self.next)).map(|()| true);
            }
            _ if channel == Priority::Urgent as u8 => {
                open_frames(&mut self.urgent, (sealer, opener), len, pool, take)?;
                self.taken.urgent += 1;
                self
            }
            _ if channel == Priority::Bulk as u8 => {
                let Position { bulk, urgent } = self.next;
                self.next.bulk = bulk.checked_add(1).ok_or_else(nonsense)?;
                let link = first.unwrap_or(self);
                if bulk == link.taken.bulk && urgent <= link.taken.urgent {
                    open_frames(&mut link.bulk, (sealer, opener), len, pool, take)?;
                    link.taken.bulk += 1;
                } else {
                    let mut record = pool.take(len);
                    open_into(record.bytes_mut())?;
                    if bulk < link.taken.bulk || link.held.insert(bulk, (urgent, record)).is_some() {
                        return Err(nonsense());
                    }
                }
                link
            }
            _ => return Err(nonsense()),
        };
        if !link.held.is_empty() {
            link.take_held(pool, take)?;
        }
        Ok(true)
    }

    /// Takes the held records whose turn has come.
    fn take_held(
        &mut self,
        pool: &Rc<Pool>,
        take: &mut impl FnMut(Header, Option<Scratch>) -> io::Result<()>,
    ) -> io::Result<()> {
        while let Some(next) = self.held.first_entry()
            && *next.key() == self.taken.bulk
            && next.get().0 <= self.taken.urgent
        {
            let (_, record) = next.remove();
            let copy = |place: &mut [u8]| {
                place.copy_from_slice(record.bytes());
                Ok(())
            };
            match self.bulk {
                Some(_) => go_on(&mut self.bulk, record.bytes().len(), copy, take)?,
                None => self.bulk = unpack(record.bytes(), pool, take)?,
            }
            self.taken.bulk += 1;
        }
        Ok(())
    }
}

/// Opens the waiting record, of `len` bytes.
#[inline]
fn open_frames(
    partial: &mut Partial,
    (sealer, opener): (&mut Sealer, &mut Opener),
    len: usize,
    pool: &Rc<Pool>,
    take: &mut impl FnMut(Header, Option<Scratch>) -> io::Result<()>,
) -> io::Result<()> {
    if partial.is_some() {
        return go_on(partial, len, |place| opener.open_into(sealer, place).map_err(io::Error::other), take);
    }
    *partial = unpack(opener.peek(sealer).map_err(io::Error::other)?.unwrap_or_default(), pool, take)?;
    opener.consume();
    Ok(())
}

/// Has `fill` write the next `len` bytes of a long payload.
#[inline]
fn go_on(
    partial: &mut Partial,
    len: usize,
    fill: impl FnOnce(&mut [u8]) -> io::Result<()>,
    take: &mut impl FnMut(Header, Option<Scratch>) -> io::Result<()>,
) -> io::Result<()> {
    let (_, payload, filled) = partial.as_mut().ok_or_else(nonsense)?;
    fill(payload.bytes_mut().get_mut(*filled..*filled + len).ok_or_else(nonsense)?)?;
    *filled += len;
    let whole = partial.take_if(|(header, _, filled)| *filled == header.payload_len());
    whole.map_or(Ok(()), |(header, payload, _)| take(header, Some(payload)))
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
