//! Passes on the gRPC calls that name a session from before a take-over, and have come on a later connection.

use std::{future::ready, io, os::fd::AsFd};

use hyper_util::rt::TokioIo;
use muster_api::{
    Error, Result,
    link::to_predecessor::Message,
    v1::{self, muster_client::MusterClient},
};
use tokio::net::UnixStream;
use tokio_stream::StreamExt;
use tonic::{
    Streaming,
    transport::{Channel, Endpoint},
};

use super::reply::Reply;
use crate::handover::Lineage;

/// A connection in the name of the user `uid` to the predecessor that has `session`, if one has.
pub(super) async fn owner(lineage: &Lineage, session: u64, uid: u32) -> Result<Option<MusterClient<Channel>>> {
    let Some(predecessor) = lineage.predecessor(|instance| instance.has_issued(session)) else { return Ok(None) };
    let (ours, theirs) = UnixStream::pair().map_err(|cause| Error::system("reach an earlier daemon", cause))?;
    let sent = predecessor.send(Message::Connection(uid), &[theirs.as_fd()]).await;
    let mut stream = Some(TokioIo::new(ours));
    let connector =
        tower::service_fn(move |_| ready(stream.take().ok_or(io::Error::from(io::ErrorKind::NotConnected))));
    let channel = |()| Endpoint::from_static("http://localhost").connect_with_connector_lazy(connector);
    Ok(sent.ok().map(channel).map(|channel| MusterClient::new(channel).max_decoding_message_size(usize::MAX)))
}

/// Carries on a `Transfer` whose first message has been read.
pub(super) async fn transfer(
    mut owner: MusterClient<Channel>,
    first: v1::TransferRequest,
    rest: Streaming<v1::TransferRequest>,
    reply: Reply,
) -> Result<()> {
    let mut replies = owner.transfer(tokio_stream::once(first).chain(rest.map_while(Result::ok))).await?.into_inner();
    while let Some(v1::RunReply { event: Some(event) }) = replies.message().await? {
        reply.send(event).await?;
    }
    Ok(())
}
