//! The `Transfer` call: an operation on bytes that the streams carry.
//!
//! The daemon holds the input and the output whole, so that a caller may write everything before it
//! reads anything, and is not needed in between. Only a very large block that goes one way passes
//! through a window instead.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use muster_api::{
    Blocks, Error, Kind, Resolved, Result, Side, staging_window,
    v1::{self, run_reply::Event},
};
use muster_shm::{LEAVE_BUDGET, Memory, Region, WHOLE};
use tonic::Streaming;

use super::{
    caller::Caller,
    operation::{Operation, Posted},
    relay,
    reply::{Replies, Reply},
    session::Sessions,
};
use crate::lane::Marks;

/// Well under the 4 MiB that gRPC libraries accept by default.
const MESSAGE: u64 = 1 << 20;

pub(super) fn transfer(
    sessions: Arc<Sessions>,
    caller: Caller,
    allowed: Option<Duration>,
    mut requests: Streaming<v1::TransferRequest>,
) -> Replies<v1::RunReply> {
    Reply::stream(allowed, |reply| async move {
        let first = requests.message().await.map_err(broken)?.unwrap_or_default();
        let session = first.operation.as_ref().map_or(0, |operation| operation.session);
        if let Some(owner) = relay::owner(&sessions.lineage, session, caller.uid).await? {
            return relay::transfer(owner, first, requests, reply).await;
        }
        let mut operation = Operation::new(&sessions, caller.uid, first.operation)?;
        let unbounded = Side { len: u64::MAX, ..Side::default() };
        let resolved =
            operation.call(unbounded, unbounded).and_then(|call| call.resolve_apart(operation.member, operation.size));
        let Resolved { signature, input, output, .. } = resolved.inspect_err(|_| operation.refuse())?;

        operation.claim_leave(&input, &output);
        let one_way = input.count() + output.count() == 1 && input.total().max(output.total()) > LEAVE_BUDGET;
        let window = staging_window(signature.kind, operation.size) << operation.session.job.table.widening;
        let window = if one_way { window } else { WHOLE };
        let (input, output) = (operation.stage(&input, window)?, operation.stage(&output, window)?);
        let leases = [input.lease, output.lease];
        let submission = operation.submission(signature, input.region.clone(), output.region.clone(), Memory::Inline);

        let mut stream = InputStream { requests, region: input.region, data: first.data };
        let mut posted = if one_way && stream.region.blocks().count() == 1 {
            let mut posted = operation.post(caller.connection, submission, leases, 0).await?;
            stream.fill(Some(&mut posted)).await?;
            posted.mark(u64::MAX, 0);
            posted
        } else {
            if let Err(error) = stream.fill(None).await {
                // If the stream is short because the call was cancelled, the call ends here, and has had no effect.
                tokio::task::yield_now().await;
                operation.refuse();
                return Err(error);
            }
            operation.post(caller.connection, submission, leases, u64::MAX).await?
        };
        reply.posted().await?;
        let element = (signature.kind == Kind::Recv).then(|| signature.element_size());
        drain(&mut posted, &output.region, element, &reply).await?;
        posted.finish(reply).await
    })
}

fn broken(status: tonic::Status) -> Error {
    Error::invalid("data", format!("the stream broke off: {}", status.message()))
}

struct InputStream {
    requests: Streaming<v1::TransferRequest>,
    region: Region,
    /// What is left of the last message.
    data: Bytes,
}

impl InputStream {
    /// Returns false at the end of the stream.
    async fn refill(&mut self) -> Result<bool> {
        while self.data.is_empty() {
            let Some(request) = self.requests.message().await.map_err(broken)? else { return Ok(false) };
            self.data = request.data;
        }
        Ok(true)
    }

    /// Stores the whole input. If the operation is `posted` already, that happens as its window allows.
    async fn fill(&mut self, mut posted: Option<&mut Posted>) -> Result<()> {
        let blocks: Blocks = self.region.blocks().clone();
        let wrong =
            |how| Error::invalid("data", format!("the stream is too {how}: the input has {} bytes", blocks.total()));
        for (block, extent) in (0..).zip(blocks.iter()) {
            let mut stored = 0;
            while stored < extent.len {
                if !self.refill().await? {
                    return Err(wrong("short"));
                }
                let mut limit = extent.len;
                if let Some(posted) = &mut posted {
                    // The last bytes are marked only once the stream is known to end there.
                    posted.mark(stored, 0);
                    let window = self.region.window();
                    let room = |taken: u64| Some(taken.saturating_add(window)).filter(|&limit| limit > stored).map(Ok);
                    let wanted = |marks: &Marks| match &marks.outcome {
                        Some(outcome) => Some(outcome.clone().map(|_| u64::MAX)),
                        None => room(marks.input_taken),
                    };
                    limit = limit.min(posted.until(wanted).await??);
                }
                let range = stored..limit.min(stored + self.data.len() as u64);
                let count = self.region.span(block, range.clone()).size();
                self.region.span_mut(block, range).copy_from(self.data.split_to(count)[..].into());
                stored += count as u64;
            }
        }
        if self.refill().await? { Err(wrong("long")) } else { Ok(()) }
    }
}

/// Streams the output as it is written. `element` is its size in a receive, whose message may be shorter.
async fn drain(posted: &mut Posted, output: &Region, element: Option<u64>, reply: &Reply) -> Result<()> {
    for (block, extent) in (0..).zip(output.blocks().iter()) {
        let mut sent = 0;
        while sent < extent.len {
            let ready = posted.until(|marks| match &marks.outcome {
                Some(outcome) => {
                    Some(outcome.clone().map(|received| element.map_or(u64::MAX, |size| received.count * size)))
                }
                None => Some(Ok(marks.output_ready)).filter(|_| marks.output_ready > sent),
            });
            let data = output.span(block, sent..ready.await??.min(sent + MESSAGE)).to_vec();
            if data.is_empty() {
                break;
            }
            sent += data.len() as u64;
            if extent.len > output.window() {
                posted.mark(0, sent);
            }
            reply.send(Event::Data(data.into())).await?;
        }
    }
    Ok(())
}
