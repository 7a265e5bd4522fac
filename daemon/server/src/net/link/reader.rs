//! Cuts a link's bytes into frames.

use std::{
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use muster_engine::{FrameKind, Header, Pool, Scratch};
use tokio::io::{AsyncRead, ReadBuf};

/// Holds many small frames, yet little of a large payload, which is read straight to its place.
const BUFFER: usize = 20 << 10;
/// After this many bytes the engine gets its turn, while they are still in cache.
const QUOTA: u64 = 256 << 10;

pub(super) struct Reader {
    buffer: Box<[u8]>,
    /// The bytes at the start of the buffer, too few for a header, that the last read left.
    kept: usize,
    /// A frame whose payload is still arriving, and how much of it has.
    partial: Option<(Header, Scratch, usize)>,
    pub(super) received: u64,
}

impl Default for Reader {
    fn default() -> Self {
        Reader { buffer: vec![0; BUFFER].into(), kept: 0, partial: None, received: 0 }
    }
}

impl Reader {
    /// Passes whole frames to `take`. Returns true if it stopped although the stream may have more.
    pub(super) fn read(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
        context: &mut Context<'_>,
        pool: &Rc<Pool>,
        mut take: impl FnMut(Header, Option<Scratch>) -> io::Result<()>,
    ) -> io::Result<bool> {
        let limit = self.received + QUOTA;
        while self.received < limit {
            let mut target = ReadBuf::new(match &mut self.partial {
                Some((_, payload, filled)) => &mut payload.bytes_mut()[*filled..],
                None => &mut self.buffer[self.kept..],
            });
            let Poll::Ready(outcome) = Pin::new(&mut *stream).poll_read(context, &mut target) else { return Ok(false) };
            let count = outcome.map(|()| target.filled().len())?;
            if count == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.received += count as u64;
            match self.partial.take() {
                Some((header, payload, filled)) if filled + count == header.payload_len() => {
                    take(header, Some(payload))?
                }
                Some((header, payload, filled)) => self.partial = Some((header, payload, filled + count)),
                None => self.cut(self.kept + count, pool, &mut take)?,
            }
        }
        Ok(true)
    }

    fn cut(
        &mut self,
        end: usize,
        pool: &Rc<Pool>,
        take: &mut impl FnMut(Header, Option<Scratch>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut rest = &self.buffer[..end];
        while let Some((header, after)) = rest.split_first_chunk() {
            let header = Header::from_bytes(header);
            let (here, later) = after.split_at(after.len().min(header.payload_len()));
            rest = later;
            match header.kind() {
                Some(FrameKind::Control | FrameKind::Data | FrameKind::Eager) => {
                    let mut payload = pool.take(header.payload_len());
                    payload.bytes_mut()[..here.len()].copy_from_slice(here);
                    if here.len() == header.payload_len() {
                        take(header, Some(payload))?;
                    } else {
                        self.partial = Some((header, payload, here.len()));
                    }
                }
                Some(_) if header.payload_len() == 0 => take(header, None)?,
                _ => return Err(io::Error::new(io::ErrorKind::InvalidData, "it sent a frame that makes no sense")),
            }
        }
        self.kept = rest.len();
        self.buffer.copy_within(end - self.kept..end, 0);
        Ok(())
    }
}
