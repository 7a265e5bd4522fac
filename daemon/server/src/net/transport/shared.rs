//! QUIC's socket, as the daemons of a lineage share it.
//!
//! All of them send on it, and only the one that holds the port reads it. Every connection ID begins with the tag of
//! the daemon that chose it, so the holder can pass a predecessor's datagrams on.

use std::fmt;
use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use muster_api::link::Datagrams;
use parking_lot::Mutex;
use prost::Message;
use quinn::udp::{EcnCodepoint, RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, ConnectionId, ConnectionIdGenerator, UdpPoller};
use tokio::io::Interest;
use tokio::sync::mpsc;

use super::datagrams::Batcher;
use crate::handover::{Instance, Lineage};
use crate::watched::{Watched, watch};

/// The most that the kernel joins into one read, and room for a header.
const LARGEST_PACKET: usize = 65 << 10;

/// How many packets from a successor wait for quinn. More wait in the kernel.
const QUEUE: usize = 32;

/// Takes what a successor has passed on for one socket.
pub type Packets = mpsc::Sender<Vec<u8>>;

/// Makes a daemon's connection IDs.
pub struct TaggedIds(pub Instance);

impl ConnectionIdGenerator for TaggedIds {
    fn generate_cid(&mut self) -> ConnectionId {
        ConnectionId::new([self.0.tag(), rand::random()].as_flattened())
    }

    fn cid_len(&self) -> usize {
        8
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

/// How a datagram's destination connection ID begins (RFC 8999, section 5).
fn tag(datagram: &[u8]) -> Option<[u8; 4]> {
    let has_long_header = datagram.first()? & 0x80 != 0;
    datagram.get(if has_long_header { 6.. } else { 1.. })?.first_chunk().copied()
}

/// Gives `pass` each run of datagrams with one tag, and moves those that it does not take to the front. Returns their length.
fn sort_out(datagrams: &mut [u8], stride: usize, mut pass: impl FnMut([u8; 4], &[u8]) -> bool) -> usize {
    let (mut start, mut kept) = (0, 0);
    while start < datagrams.len() {
        let mut tags = datagrams[start..].chunks(stride.max(1)).map(tag);
        let first = tags.next().flatten();
        let end = datagrams.len().min(start + stride.max(1) * (1 + tags.take_while(|&next| next == first).count()));
        if !first.is_some_and(|tag| pass(tag, &datagrams[start..end])) {
            if kept < start {
                datagrams.copy_within(start..end, kept);
            }
            kept += end - start;
        }
        start = end;
    }
    kept
}

fn header(meta: &RecvMeta, port: u32) -> Vec<u8> {
    let destination = meta.dst_ip.map(|ip| ip.to_string()).unwrap_or_default();
    let ecn = meta.ecn.map_or(0, |ecn| ecn as u32);
    Datagrams { source: meta.addr.to_string(), destination, ecn, stride: meta.stride as u32, port }
        .encode_length_delimited_to_vec()
}

fn unpack(mut packet: &[u8], buffer: &mut [u8]) -> Option<RecvMeta> {
    let Datagrams { source, destination, ecn, stride, .. } = Datagrams::decode_length_delimited(&mut packet).ok()?;
    buffer.get_mut(..packet.len())?.copy_from_slice(packet);
    let (ecn, dst_ip) = (EcnCodepoint::from_bits(ecn as u8), destination.parse().ok());
    Some(RecvMeta { addr: source.parse().ok()?, len: packet.len(), stride: stride.max(1) as usize, ecn, dst_ip })
}

/// Until all successors have gone.
async fn read_inbox(inbox: Watched, ports: Vec<Packets>) -> Option<()> {
    let mut packet = vec![0; LARGEST_PACKET];
    loop {
        let read = inbox.async_io(Interest::READABLE, |inbox| Ok(rustix::io::read(inbox, &mut packet[..])?)).await;
        let packet = &packet[..read.ok().filter(|&length| length > 0)?];
        if let Some(port) = Datagrams::decode_length_delimited(packet).ok().and_then(|it| ports.get(it.port as usize)) {
            port.send(packet.to_vec()).await.ok()?;
        }
    }
}

/// Gives the place for the sockets on which successors pass datagrams on to `ports`. The calling runtime reads those.
pub fn hear_successors(lineage: &Lineage, ports: Vec<Packets>) -> mpsc::UnboundedSender<OwnedFd> {
    let ((inboxes, mut new_inboxes), mut role) = (mpsc::unbounded_channel::<OwnedFd>(), lineage.role.subscribe());
    tokio::spawn(async move {
        loop {
            tokio::select! {
                Ok(()) = role.changed() => ports.iter().for_each(|port| drop(port.try_send(Vec::new()))),
                inbox = new_inboxes.recv() => match inbox.map(watch) {
                    Some(Ok(inbox)) => drop(tokio::spawn(read_inbox(inbox, ports.clone()))),
                    Some(Err(cause)) => tracing::warn!("cannot hear QUIC through the new daemon: {cause}"),
                    None => return,
                },
            }
        }
    });
    inboxes
}

pub struct SharedSocket {
    socket: Arc<dyn AsyncUdpSocket>,
    batcher: Arc<Batcher>,
    lineage: Arc<Lineage>,
    /// Which of the daemon's addresses it has.
    port: u32,
    /// What a successor has passed on. An empty packet only says that the daemon's role has changed.
    packets: Mutex<mpsc::Receiver<Vec<u8>>>,
}

impl SharedSocket {
    pub fn new(socket: Arc<dyn AsyncUdpSocket>, lineage: Arc<Lineage>, port: u32) -> (Arc<Self>, Packets) {
        let ((sender, packets), batcher) = (mpsc::channel(QUEUE), Batcher::new(socket.clone()));
        (Arc::new(SharedSocket { socket, batcher, lineage, port, packets: Mutex::new(packets) }), sender)
    }

    #[cold]
    fn pass_on(&self, buffer: &mut [u8], meta: &mut RecvMeta) {
        meta.len = sort_out(&mut buffer[..meta.len], meta.stride, |tag, run| {
            let predecessor = self.lineage.predecessor(|instance| instance.tag() == tag);
            predecessor.is_some_and(|predecessor| predecessor.pass_datagrams(&header(meta, self.port), run))
        });
    }
}

impl fmt::Debug for SharedSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.fmt(f)
    }
}

impl AsyncUdpSocket for SharedSocket {
    fn poll_recv(
        &self,
        context: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        while let Poll::Ready(Some(packet)) = self.packets.lock().poll_recv(context) {
            if let Some(unpacked) = unpack(&packet, &mut buffers[0]) {
                meta[0] = unpacked;
                return Poll::Ready(Ok(1));
            }
        }
        if !self.lineage.is_holding() {
            return Poll::Pending;
        }
        let count = ready!(self.socket.poll_recv(context, buffers, meta))?;
        if self.lineage.may_have_predecessors() {
            buffers.iter_mut().zip(meta).take(count).for_each(|(buffer, meta)| self.pass_on(buffer, meta));
        }
        Poll::Ready(Ok(count))
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.batcher.try_send(transmit)
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.socket.clone().create_io_poller()
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.socket.max_transmit_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.socket.max_receive_segments()
    }

    fn may_fragment(&self) -> bool {
        self.socket.may_fragment()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn datagrams_that_the_kernel_has_joined_go_each_to_its_own_daemon() {
        let short = |tag: u8, number: u8| vec![0x40, tag, tag, tag, tag, 0, 0, 0, 0, number];
        let long = |tag: u8| vec![0xc0, 0, 0, 0, 1, 8, tag, tag, tag, tag];
        let mut joined = [short(1, 0), long(1), short(2, 1), short(1, 2), short(3, 3), long(2), vec![0x40, 1]].concat();
        let mut passed = Vec::new();
        let kept = sort_out(&mut joined, 10, |tag, run| (tag == [1; 4]).then(|| passed.push(run.to_vec())).is_some());
        assert_eq!(passed, [[short(1, 0), long(1)].concat(), short(1, 2)]);
        assert_eq!(joined[..kept], [short(2, 1), short(3, 3), long(2), vec![0x40, 1]].concat());
    }
}
