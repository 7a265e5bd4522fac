//! Calls to a daemon's `Admin` service.

use std::{future, io, path::Path, time::Duration};

use hyper_util::rt::TokioIo;
use muster_api::{
    Error, ErrorKind, Result,
    v1::{ExamineRequest, Finding, ProbeReply, ProbeRequest, admin_client::AdminClient},
};
use muster_shm::socket::check_owner;
use tokio::{net::UnixStream, runtime::Builder, time::timeout};
use tonic::{
    Code, Response, Status,
    transport::{Channel, Endpoint},
};
use tower::service_fn;

/// How long a daemon has for what it answers at once.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// An examination waits for other daemons, and for its turn.
const EXAMINE_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = Builder::new_current_thread().enable_all().build();
    runtime.map_err(|cause| Error::system("start a runtime", cause))?.block_on(work)
}

/// Fails with `NoDaemon` if nobody listens, and with `Timeout` if nobody answers.
fn ask<T>(
    socket: &Path,
    limit: Duration,
    call: impl AsyncFnOnce(AdminClient<Channel>) -> Result<Response<T>, Status>,
) -> Result<T> {
    let (path, socket) = (socket, socket.display());
    let silent = || Error::new(ErrorKind::Timeout, format!("the daemon at {socket} did not answer within {limit:?}"));
    let absent = |cause: io::Error| match cause.kind() {
        io::ErrorKind::PermissionDenied => Error::system(&format!("connect to {socket}"), cause),
        _ => Error::new(ErrorKind::NoDaemon, format!("no daemon at {socket}: {cause}")),
    };
    let answer = async {
        let stream = UnixStream::connect(path).await.map_err(absent)?;
        check_owner(path, &stream).map_err(|cause| Error::new(ErrorKind::Refused, format!("{socket}: {cause}")))?;
        let mut stream = Some(TokioIo::new(stream));
        let connector = service_fn(move |_| future::ready(stream.take().ok_or("the daemon has hung up")));
        let client = AdminClient::new(Endpoint::from_static("http://localhost").connect_with_connector_lazy(connector));
        call(client).await.map(Response::into_inner).map_err(|status| match status.code() {
            Code::Unimplemented => {
                Error::new(ErrorKind::Refused, format!("the daemon at {socket} is of an earlier release"))
            }
            _ => status.into(),
        })
    };
    block_on(async { timeout(limit, answer).await.map_err(|_| silent())? })
}

pub(crate) fn probe(socket: &Path, limit: Duration) -> Result<ProbeReply> {
    ask(socket, limit, async |mut client| client.probe(ProbeRequest {}).await)
}

pub(crate) fn examine(socket: &Path, peers: &[String]) -> Result<Vec<Finding>> {
    let request = ExamineRequest { peers: peers.to_vec() };
    Ok(ask(socket, EXAMINE_TIMEOUT, async |mut client| client.examine(request).await)?.findings)
}
