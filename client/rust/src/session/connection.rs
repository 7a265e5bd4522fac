//! A gRPC connection to the daemon, for callers that are not asynchronous.

use std::{
    io,
    path::Path,
    sync::{Arc, mpsc},
    time::Duration,
};

use hyper_util::rt::TokioIo;
use muster_api::{
    Error, ErrorKind, Result,
    v1::{self, muster_client::MusterClient},
};
use muster_shm::EventCount;
use tokio::{
    runtime::{Builder, Runtime},
    time,
};
use tonic::{
    Response, Status, Streaming,
    transport::{Channel, Endpoint},
};

use super::{
    origin::{Origin, SLOW_JOIN},
    shm_socket::no_daemon,
};
use crate::{
    errors::{daemon_lost, tell_user},
    wait::{GRACE, Idle, Poll, Work, answer, wait},
};

/// Its runtime has a thread of its own, so it also works when the caller is inside another runtime.
pub(crate) struct Connection {
    /// Present until dropped.
    runtime: Option<Runtime>,
    channel: Channel,
}

type Client = MusterClient<Channel>;

/// What a task on the connection's runtime sends to a waiting thread.
pub(crate) struct Inbox<T> {
    items: mpsc::Receiver<Result<T>>,
    event: Arc<EventCount>,
    limit: Option<Duration>,
}

pub(crate) struct Outbox<T>(mpsc::Sender<Result<T>>, Arc<EventCount>);

impl<T> Outbox<T> {
    pub(crate) fn put(&self, item: Result<T, Status>) {
        // A receiver that has gone wants nothing more.
        let _ = self.0.send(item.map_err(Error::from));
        self.1.notify();
    }

    pub(crate) fn event(&self) -> Arc<EventCount> {
        self.1.clone()
    }
}

impl<T> Work for Inbox<T> {
    type Output = T;

    fn poll(&mut self) -> Result<Poll<T>> {
        match self.items.try_recv() {
            Ok(item) => item.map(Poll::Done),
            Err(mpsc::TryRecvError::Empty) => Ok(Poll::Stalled),
            Err(mpsc::TryRecvError::Disconnected) => Err(daemon_lost()),
        }
    }

    fn event(&self) -> &EventCount {
        &self.event
    }

    fn watch(&mut self, waited: Duration) -> Result<()> {
        if self.limit.is_some_and(|limit| waited > limit.saturating_add(GRACE)) {
            return Err(daemon_lost().context(format_args!("no answer in {} s", waited.as_secs())));
        }
        Ok(())
    }
}

impl Connection {
    pub(crate) fn open(socket: &Path) -> Result<Connection> {
        let stream = muster_shm::socket::connect(socket).map_err(|cause| no_daemon(socket, &cause))?;
        let runtime = Builder::new_multi_thread().worker_threads(1).thread_name("muster-grpc").enable_all().build();
        let runtime = runtime.map_err(|cause| Error::system("start a thread", cause))?;
        // A new connection could not bring a rank back, so there is only ever this one.
        let mut stream = Some(stream);
        let connector = tower::service_fn(move |_| {
            let stream = stream.take().ok_or(io::ErrorKind::NotConnected);
            async move {
                let stream = stream?;
                stream.set_nonblocking(true)?;
                tokio::net::UnixStream::from_std(stream).map(TokioIo::new)
            }
        });
        let channel = {
            let _inside = runtime.enter();
            Endpoint::from_static("http://localhost").connect_with_connector_lazy(connector)
        };
        Ok(Connection { runtime: Some(runtime), channel })
    }

    /// Runs a task, whose first answer is due within `limit`.
    pub(crate) fn spawn<T, F>(&self, limit: Option<Duration>, task: impl FnOnce(Client, Outbox<T>) -> F) -> Inbox<T>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let ((sender, items), event) = (mpsc::channel(), Arc::new(EventCount::default()));
        if let Some(runtime) = &self.runtime {
            let client = Client::new(self.channel.clone()).max_decoding_message_size(16 << 20);
            runtime.spawn(task(client, Outbox(sender, event.clone())));
        }
        Inbox { items, event, limit }
    }

    /// Makes a call whose answer is due within `limit`.
    pub(crate) fn call<T: Send + 'static, F>(
        &self,
        limit: Option<Duration>,
        idle: &mut Idle,
        call: impl FnOnce(Client) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>> + Send + 'static,
    {
        let mut inbox = self.spawn(limit, |client, outbox| {
            let call = call(client);
            async move { outbox.put(call.await.map(Response::into_inner)) }
        });
        answer(&mut inbox, idle)
    }

    /// Makes a call that the daemon answers at once.
    pub(crate) fn ask<T: Send + 'static, F>(&self, call: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>> + Send + 'static,
    {
        self.call(Some(GRACE), &mut None, call)
    }

    pub(crate) fn count_newcomers(&self, request: v1::CountNewcomersRequest) -> Result<u32> {
        let mut admin = v1::admin_client::AdminClient::new(self.channel.clone());
        self.ask(|_| async move { admin.count_newcomers(request).await }).map(|reply| reply.newcomers)
    }

    /// Returns the daemon's answer, and the stream that keeps the rank alive.
    pub(crate) fn join(
        &self,
        request: v1::JoinRequest,
        origin: &Origin,
        limit: Option<Duration>,
        idle: &mut Idle,
    ) -> Result<(v1::JoinReply, Streaming<v1::JoinReply>)> {
        origin.check(&request)?;
        let description = origin.describe(&request);
        let missing = v1::ListMissingRequest { job: request.job.clone(), token: request.token.clone() };
        let report = report_slow_join(self.channel.clone(), missing, request.newcomer, description.clone());
        let mut inbox = self.spawn(limit, |mut client, outbox| async move {
            let report = tokio::spawn(report);
            let joined = async {
                let mut stream = client.join(request).await?.into_inner();
                let reply = stream.message().await?.ok_or_else(|| Status::unavailable("the join ended unanswered"))?;
                Ok((reply, stream))
            };
            let joined = joined.await;
            report.abort();
            outbox.put(joined);
        });
        let joined = wait(&mut inbox, idle, None).map_err(|error| origin.explain(error, &description))?;
        joined.ok_or_else(|| Error::new(ErrorKind::Aborted, "the join was interrupted"))
    }
}

/// Prints one line, unless it is cancelled in time.
async fn report_slow_join(channel: Channel, request: v1::ListMissingRequest, is_new: bool, description: String) {
    time::sleep(SLOW_JOIN).await;
    let (job, mut admin) = (request.job.clone(), v1::admin_client::AdminClient::new(channel));
    let awaited = match time::timeout(SLOW_JOIN / 2, admin.list_missing(request)).await {
        Ok(_) if is_new => "a grow".to_owned(),
        Ok(Ok(reply)) if !reply.get_ref().ranks.is_empty() => muster_api::name_ranks(&reply.get_ref().ranks),
        Ok(_) => "the other daemons".to_owned(),
        Err(_) => "this node's daemon, which does not answer".to_owned(),
    };
    tell_user(format_args!("job {job:?} has waited {SLOW_JOIN:?} for {awaited}; {description}"));
}

impl Drop for Connection {
    fn drop(&mut self) {
        // A plain drop would panic inside another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
