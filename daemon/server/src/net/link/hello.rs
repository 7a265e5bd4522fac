//! Opening a link: once the transport has proved the key, each daemon says who it is.

use std::{io, net::SocketAddr, sync::Arc};

use muster_api::{
    Error, ErrorKind,
    link::{Control, Hello, control::Message},
};
use muster_engine::{FrameKind, Header};
use prost::Message as _;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::{Frame, unreachable};
use crate::{
    daemon::Shared,
    net::transport::{Incoming, Stream},
};

const LONGEST_HELLO: usize = 1024;

/// A connection, and what the daemon at its other end said.
pub(super) struct Greeted {
    pub(super) stream: Stream,
    pub(super) address: SocketAddr,
    pub(super) daemon: u64,
    pub(super) surplus: bool,
}

pub(super) fn frame(shared: &Shared, surplus: bool) -> Frame {
    let address = shared.address().map(|address| address.to_string()).unwrap_or_default();
    Frame::encoded(Message::Hello(Hello { daemon: shared.id, address, surplus }))
}

async fn say(shared: &Shared, stream: &mut Stream, surplus: bool) -> io::Result<()> {
    let bytes = frame(shared, surplus).parts().concat();
    stream.write_all(&bytes).await?;
    stream.flush().await
}

async fn hear(mut stream: Stream) -> io::Result<Greeted> {
    let garbage = || io::Error::new(io::ErrorKind::InvalidData, "it did not say hello");
    let mut header = [0; Header::SIZE];
    stream.read_exact(&mut header).await?;
    let header = Header::from_bytes(&header);
    if header.kind() != Some(FrameKind::Control) || header.payload_len() > LONGEST_HELLO {
        return Err(garbage());
    }
    let mut bytes = vec![0; header.payload_len()];
    stream.read_exact(&mut bytes).await?;
    let Some(Message::Hello(Hello { daemon, address, surplus })) = Control::decode(&bytes[..])?.message else {
        return Err(garbage());
    };
    Ok(Greeted { stream, address: address.parse().map_err(|_| garbage())?, daemon, surplus })
}

/// Daemons know each other by address, so another with ours would be taken for this one.
fn check_address(shared: &Shared, Greeted { address, daemon, .. }: &Greeted) -> Result<(), Error> {
    if Some(*address) == shared.address() && *daemon != shared.id {
        let fix = "set `advertise` on each to an address that the other reaches";
        return Err(Error::new(ErrorKind::Refused, format!("two daemons both advertise {address}: {fix}")));
    }
    Ok(())
}

pub(super) async fn dial(shared: Arc<Shared>, lane: usize, address: SocketAddr) {
    let call = async {
        let network = shared.network.as_ref().ok_or_else(|| unreachable(address, "cannot be dialled without a key"))?;
        let mut stream = network.dial(address, lane as u32).await?;
        let broke_off = |cause| unreachable(address, format_args!("broke off: {cause}"));
        say(&shared, &mut stream, false).await.map_err(broke_off)?;
        hear(stream).await.map_err(broke_off).and_then(|greeted| check_address(&shared, &greeted).map(|()| greeted))
    };
    let limit = shared.config.failure_timeout;
    let outcome: Result<Greeted, Error> = timeout(limit, call)
        .await
        .unwrap_or_else(|_| Err(unreachable(address, format_args!("did not answer within {limit:?}"))));
    shared.lanes[lane].send(move |lane| lane.links().dialled(address, outcome));
}

/// Finishes a call from another daemon, on the runtime of the lane that it is for.
pub(crate) async fn accept(shared: Arc<Shared>, lane: usize, incoming: Incoming) {
    let stream = match incoming.establish().await {
        Ok(stream) => stream,
        Err(error) => return tracing::warn!("refused a link: {error}"),
    };
    match timeout(shared.config.failure_timeout, hear(stream)).await {
        Ok(Ok(greeted)) => match check_address(&shared, &greeted) {
            Ok(()) => shared.lanes[lane].send(move |lane| lane.links().accepted(greeted)),
            Err(error) => {
                tracing::warn!("refused a link: {error}");
                turn_down(shared, greeted.stream).await;
            }
        },
        Ok(Err(cause)) => tracing::debug!("dropped a link: {cause}"),
        Err(_) => tracing::debug!("dropped a link that said nothing"),
    }
}

/// Answers a surplus call, and waits for the caller to hang up so that the answer is not lost.
pub(super) async fn turn_down(shared: Arc<Shared>, mut stream: Stream) {
    let farewell = async {
        say(&shared, &mut stream, true).await?;
        stream.read_u8().await
    };
    // However it ends, the connection is of no more use.
    let _ = timeout(shared.config.failure_timeout, farewell).await;
}
