//! What ranks reach on the control thread: the gRPC service and the shared-memory socket.

mod admin;
mod attach;
mod caller;
mod cancel;
mod join;
pub(crate) mod listeners;
mod operation;
mod run;
pub(crate) mod session;
mod shrink;
mod status;
mod transfer;

use std::{pin::Pin, sync::Arc, time::Duration};

use muster_api::{
    Error, ErrorKind, GroupId, Membership, Result,
    v1::{
        self,
        admin_server::AdminServer,
        muster_server::{Muster, MusterServer},
    },
};
use tokio::net::UnixListener;
use tokio_stream::Stream;
use tonic::{Request, Response, Status, Streaming};
use tonic_health::ServingStatus;

pub(crate) use self::admin::probe;
use self::{
    caller::{Caller, connections},
    cancel::{Unanswered, time_allowed},
};
use crate::{
    daemon::Shared,
    service::listeners::Sockets,
    service::session::{Calls, Session},
    watched::watch,
};

/// A failed `accept` leaves its connection queued, so trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// The counts of a million ranks, or 4 MiB of data with room to spare.
const LARGEST_MESSAGE: usize = 16 << 20;

type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;
type Answer<T> = Result<Response<T>, Status>;

/// Prepares to serve both sockets on the current runtime.
pub(crate) fn serve(shared: Arc<Shared>, sockets: Sockets) -> Result<impl Future<Output = ()> + use<>> {
    let failed = |cause: &dyn std::fmt::Display| Error::system("serve the socket", cause);
    let grpc = UnixListener::from_std(sockets.grpc.into()).map_err(|cause| failed(&cause))?;
    let shm = watch(sockets.shm).map_err(|cause| failed(&cause))?;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(muster_api::DESCRIPTOR)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (reporter, health) = tonic_health::server::health_reporter();
    let router = tonic::transport::Server::builder()
        .initial_stream_window_size(4 << 20)
        .initial_connection_window_size(1 << 30)
        .max_frame_size(1 << 20)
        .max_concurrent_streams(None)
        .add_service(MusterServer::new(Service(shared.clone())).max_decoding_message_size(LARGEST_MESSAGE))
        .add_service(AdminServer::new(admin::Service::new(shared.clone())))
        .add_service(health)
        .add_service(reflection().build_v1().map_err(|cause| failed(&cause))?)
        .add_service(reflection().build_v1alpha().map_err(|cause| failed(&cause))?);
    Ok(async move {
        reporter.set_serving::<MusterServer<Service>>().await;
        let mut draining = shared.draining.subscribe();
        tokio::spawn(async move {
            if draining.wait_for(|&draining| draining).await.is_ok() {
                reporter.set_not_serving::<MusterServer<Service>>().await;
                reporter.set_service_status("", ServingStatus::NotServing).await;
            }
        });
        tokio::select! {
            Err(cause) = router.serve_with_incoming(connections(grpc, shared.limits.clone())) => {
                tracing::error!("the gRPC service has stopped: {cause}");
            }
            () = attach::serve(shared, shm) => {}
        }
    })
}

async fn pause_accepting(cause: &std::io::Error) {
    tracing::warn!("cannot accept ranks for now: {cause}");
    tokio::time::sleep(ACCEPT_PAUSE).await;
}

fn caller<T>(request: &Request<T>) -> Result<Caller> {
    request.extensions().get().cloned().ok_or_else(|| Error::new(ErrorKind::Refused, "the caller's uid is unknown"))
}

fn uid<T>(request: &Request<T>) -> Result<u32> {
    caller(request).map(|caller| caller.uid)
}

/// The rank's place in a group that it formed over gRPC, or in the world.
fn membership<'a>(session: &Session, calls: &'a mut Calls, group: u64) -> Result<&'a mut Membership> {
    let (world, size) = (session.job.id, session.job.nodes.len() as u32);
    if group == 0 || group == world.0 {
        return Ok(calls.groups.entry(world).or_insert_with(|| Membership::world(world, session.rank, size)));
    }
    calls
        .groups
        .get_mut(&GroupId(group))
        .ok_or_else(|| Error::invalid("group", "this rank has not formed it, or has freed it"))
}

/// A group whose id the caller never learns fails, so that its other members do not wait for that rank.
async fn form(
    session: &Arc<Session>,
    parent: u64,
    ranks: &[u32],
    key: Option<u64>,
) -> Result<(v1::FormGroupReply, Unanswered)> {
    let (parent, formed) = {
        let mut calls = session.calls.lock();
        let parent = membership(session, &mut calls, parent)?;
        (parent.id, parent.form(ranks, key)?)
    };
    let (rank, group, members) = (session.rank, formed.id, formed.members.clone());
    let (lane, abandoned) = (group.lane(session.job.lanes()), session.clone());
    let mut unanswered = Unanswered::new(move || {
        abandoned.calls.lock().groups.remove(&group);
        drop(abandoned.on_lane(lane, move |job| job.abort(rank, group).and(job.free(rank, group))));
        // The call has its place in the parent's count of groups, which a second try would shift.
        if key.is_none() {
            cancel::abort(&abandoned, parent);
        }
    });
    let outcome = session.on_lane(lane, move |job| job.form_from_grpc(rank, group, members)).await;
    outcome.inspect_err(|_| unanswered.answered())?;
    let reply = v1::FormGroupReply { group: group.0, rank: formed.rank.0 };
    session.calls.lock().groups.insert(group, formed);
    Ok((reply, unanswered))
}

struct Service(Arc<Shared>);

impl Service {
    fn group(&self, request: &Request<v1::GroupRequest>) -> Result<(Arc<Session>, GroupId)> {
        let session = Session::find(&self.0, request.get_ref().session, uid(request)?)?;
        let group = membership(&session, &mut session.calls.lock(), request.get_ref().group)?.id;
        Ok((session, group))
    }
}

#[tonic::async_trait]
impl Muster for Service {
    type JoinStream = Replies<v1::JoinReply>;
    type RunStream = Replies<v1::RunReply>;
    type TransferStream = Replies<v1::RunReply>;

    async fn join(&self, request: Request<v1::JoinRequest>) -> Answer<Self::JoinStream> {
        let Caller { uid, pid, borrows, .. } = caller(&request)?;
        Ok(Response::new(join::join(&self.0, uid, pid, borrows, request.into_inner()).await?))
    }

    async fn leave(&self, request: Request<v1::LeaveRequest>) -> Answer<v1::LeaveReply> {
        let session = Session::find(&self.0, request.get_ref().session, uid(&request)?)?;
        let (rank, mut outcome) = (session.rank, Ok(()));
        let answers: Vec<_> =
            (0..session.job.lanes()).map(|lane| session.on_lane(lane, move |job| job.rank_gone(rank, false))).collect();
        session.end();
        for answer in answers {
            outcome = outcome.and(answer.await);
        }
        Ok(outcome.map(|()| Response::new(v1::LeaveReply {}))?)
    }

    async fn form_group(&self, request: Request<v1::FormGroupRequest>) -> Answer<v1::FormGroupReply> {
        let session = Session::find(&self.0, request.get_ref().session, uid(&request)?)?;
        let v1::FormGroupRequest { parent, ranks, key, .. } = request.into_inner();
        let (reply, mut unanswered) = form(&session, parent, &ranks, key).await?;
        unanswered.answered();
        Ok(Response::new(reply))
    }

    async fn shrink_group(&self, request: Request<v1::GroupRequest>) -> Answer<v1::ShrinkGroupReply> {
        Ok(Response::new(shrink::shrink(&self.0, uid(&request)?, request.into_inner()).await?))
    }

    async fn free_group(&self, request: Request<v1::GroupRequest>) -> Answer<v1::GroupReply> {
        let (session, group) = self.group(&request)?;
        let rank = session.rank;
        session.calls.lock().groups.remove(&group);
        let freed = session.on_lane(group.lane(session.job.lanes()), move |job| job.free(rank, group)).await;
        let deferred = session.calls.lock().deferred.remove(&group);
        Ok(deferred.map_or(freed, Err).map(|()| Response::new(v1::GroupReply {}))?)
    }

    async fn abort_group(&self, request: Request<v1::GroupRequest>) -> Answer<v1::GroupReply> {
        let (session, group) = self.group(&request)?;
        let rank = session.rank;
        session.on_lane(group.lane(session.job.lanes()), move |job| job.abort(rank, group)).await?;
        Ok(Response::new(v1::GroupReply {}))
    }

    async fn run(&self, request: Request<v1::RunRequest>) -> Answer<Self::RunStream> {
        Ok(Response::new(run::run(&self.0, caller(&request)?, time_allowed(request.metadata()), request.into_inner())?))
    }

    async fn transfer(&self, request: Request<Streaming<v1::TransferRequest>>) -> Answer<Self::TransferStream> {
        Ok(Response::new(transfer::transfer(
            self.0.clone(),
            caller(&request)?,
            time_allowed(request.metadata()),
            request.into_inner(),
        )))
    }

    async fn status(&self, request: Request<v1::StatusRequest>) -> Answer<v1::StatusReply> {
        if request.get_ref().brief {
            return Ok(Response::new(status::brief(&self.0)));
        }
        Ok(Response::new(status::status(&self.0, &caller(&request)?, &request.get_ref().job).await?))
    }
}
