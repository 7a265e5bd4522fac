//! The stream in which an operation is answered.

use std::{future::pending, pin::Pin, time::Duration};

use muster_api::{
    Error, ErrorKind, Received, Result,
    v1::{self, run_reply::Event},
};
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};
use tokio_stream::{Stream, StreamExt, wrappers::ReceiverStream};
use tonic::{Response, Status};

pub(super) type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;
pub(super) type Answer<T> = Result<Response<T>, Status>;

/// The stream of one call's replies.
pub(super) struct Reply {
    sender: mpsc::Sender<Result<v1::RunReply, Status>>,
    /// Whether `done` has left for the caller.
    delivered: watch::Receiver<bool>,
}

impl Reply {
    /// Runs `body`, and drops it if the caller hangs up or the time `allowed` passes before it has its answer.
    pub(super) fn stream<F: Future<Output = Result<()>> + Send + 'static>(
        allowed: Option<Duration>,
        body: impl FnOnce(Reply) -> F,
    ) -> Replies<v1::RunReply> {
        let ((sender, replies), (deliver, mut delivered)) = (mpsc::channel(2), watch::channel(false));
        let body = body(Reply { sender: sender.clone(), delivered: delivered.clone() });
        tokio::spawn(async move {
            let given_up = async {
                match timeout(allowed.unwrap_or(Duration::MAX), delivered.wait_for(|&it| it)).await.map(|it| it.is_ok())
                {
                    Ok(true) => pending().await,
                    _ => Err(Error::new(ErrorKind::Timeout, "the gRPC call's deadline has passed")),
                }
            };
            let outcome = tokio::select! {
                biased;
                outcome = given_up => outcome,
                outcome = body => outcome,
            };
            if let Err(error) = outcome {
                let _caller_may_have_gone = sender.send(Err(error.into())).await;
            }
        });
        Box::pin(ReceiverStream::new(replies).map(move |reply| {
            if let Ok(v1::RunReply { event: Some(Event::Done(_)) }) = reply {
                deliver.send_replace(true);
            }
            reply
        }))
    }

    pub(super) async fn send(&self, event: Event) -> Result<()> {
        self.sender.send(Ok(v1::RunReply { event: Some(event) })).await.map_err(|_| hung_up())
    }

    pub(super) async fn posted(&self) -> Result<()> {
        self.send(Event::Posted(v1::Posted {})).await
    }

    pub(super) async fn done(mut self, Received { source, tag, count }: Received) -> Result<()> {
        self.send(Event::Done(v1::Done { source, tag, count })).await?;
        self.delivered.wait_for(|&delivered| delivered).await.map(drop).map_err(|_| hung_up())
    }
}

fn hung_up() -> Error {
    Error::new(ErrorKind::Aborted, "the caller has hung up")
}
