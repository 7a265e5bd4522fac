//! Joins quinn's batches of ten datagrams into the 64 KiB that the kernel takes at once.
//!
//! A batch costs the kernel about the same whatever its size, both to send and to receive.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use parking_lot::Mutex;
use quinn::AsyncUdpSocket;
use quinn::udp::{EcnCodepoint, Transmit};

/// What fits one IP packet, with its headers.
const MOST_BYTES: usize = 65_000;

/// What the datagrams of a batch have in common.
#[derive(Clone, Copy, PartialEq)]
struct Route {
    destination: SocketAddr,
    ecn: Option<EcnCodepoint>,
    segment_size: Option<usize>,
    src_ip: Option<IpAddr>,
}

#[derive(Default)]
struct Batch {
    route: Option<Route>,
    contents: Vec<u8>,
    /// Whether quinn has added to it since the flusher last looked.
    is_growing: bool,
    flusher: Option<Waker>,
}

pub struct Batcher {
    socket: Arc<dyn AsyncUdpSocket>,
    batch: Mutex<Batch>,
}

impl Batcher {
    /// A task of the calling runtime sends each batch that has stopped growing.
    pub fn new(socket: Arc<dyn AsyncUdpSocket>) -> Arc<Batcher> {
        let own = Arc::new(Batcher { socket, batch: Mutex::default() });
        let (weak, mut writable) = (Arc::downgrade(&own), own.socket.clone().create_io_poller());
        tokio::spawn(std::future::poll_fn(move |context| {
            let Some(own) = weak.upgrade() else { return Poll::Ready(()) };
            let mut batch = own.batch.lock();
            if std::mem::take(&mut batch.is_growing) {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            while batch.route.is_some() && ready!(writable.as_mut().poll_writable(context)).is_ok() {
                let _ = own.flush(&mut batch);
            }
            batch.flusher = Some(context.waker().clone());
            Poll::Pending
        }));
        own
    }

    pub fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let &Transmit { destination, ecn, contents, segment_size, src_ip } = transmit;
        let (route, mut batch) = (Some(Route { destination, ecn, segment_size, src_ip }), self.batch.lock());
        // Only the last datagram may be short. A short one also means that quinn has no more.
        let whole = segment_size.filter(|&size| contents.len().is_multiple_of(size));
        let room = whole.map_or(0, |size| MOST_BYTES.min(size * self.socket.max_transmit_segments()));
        if batch.route != route || batch.contents.len() + contents.len() > room {
            self.flush(&mut batch)?;
        }
        if 2 * contents.len() > room && batch.route.is_none() {
            return self.socket.try_send(transmit);
        }
        batch.contents.extend_from_slice(contents);
        (batch.route, batch.is_growing) = (route, true);
        if let Some(flusher) = batch.flusher.take() {
            flusher.wake();
        }
        Ok(())
    }

    /// Keeps the batch only if the socket is full. QUIC sends again whatever else is lost.
    fn flush(&self, batch: &mut Batch) -> io::Result<()> {
        let Some(Route { destination, ecn, segment_size, src_ip }) = batch.route else { return Ok(()) };
        let sent =
            self.socket.try_send(&Transmit { destination, ecn, contents: &batch.contents, segment_size, src_ip });
        if !sent.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            batch.route = None;
            batch.contents.clear();
        }
        sent
    }
}

impl Drop for Batcher {
    fn drop(&mut self) {
        if let Some(flusher) = self.batch.get_mut().flusher.take() {
            flusher.wake();
        }
    }
}
