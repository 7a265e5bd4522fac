//! A gRPC connection to the daemon, for callers that are not asynchronous.

use std::{
    io,
    path::Path,
    sync::{Arc, mpsc},
    time::Duration,
};

use hyper_util::rt::TokioIo;
use muster_api::{
    Error, Result,
    v1::{self, muster_client::MusterClient},
};
use muster_shm::EventCount;
use tokio::runtime::{Builder, Runtime};
use tonic::{
    Response, Status,
    transport::{Channel, Endpoint},
};

use super::shm_socket::no_daemon;
use crate::{
    errors::daemon_lost,
    wait::{GRACE, Idle, Poll, Work, answer},
};

/// Its runtime has a thread of its own, so it also works when the caller is inside another runtime.
pub(crate) struct Connection {
    /// Present until dropped.
    runtime: Option<Runtime>,
    pub(super) channel: Channel,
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
}

impl Drop for Connection {
    fn drop(&mut self) {
        // A plain drop would panic inside another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

fn status(socket: &Path, request: v1::StatusRequest) -> Result<v1::StatusReply> {
    Connection::open(socket)?.ask(|mut client| async move { client.status(request).await })
}

/// Asks the daemon at `socket` about itself and this user's jobs.
pub fn daemon_status(socket: &Path) -> Result<v1::StatusReply> {
    let job = std::env::var("MUSTER_JOB").unwrap_or_default().trim().into();
    status(socket, v1::StatusRequest { brief: false, job })
}

/// Where other nodes reach the daemon at `socket`, for use as a rendezvous; none if it has no network port.
pub fn daemon_address(socket: &Path) -> Result<Option<String>> {
    let status = status(socket, v1::StatusRequest { brief: true, ..Default::default() })?;
    Ok(Some(status.address).filter(|address| !address.is_empty()))
}

/// A deadline as requests carry it.
pub(crate) fn milliseconds(limit: Option<Duration>) -> u64 {
    limit.map_or(0, |limit| u64::try_from(limit.as_millis()).unwrap_or(0).max(1))
}
