//! The daemon as a client sees it that has only the `.proto` files, and so makes no checks of its own.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use muster::{Dtype, Error, Kind, Reduction};
use muster_api::v1::{self, muster_client::MusterClient, run_reply::Event, shm_request::Request};
use muster_shm::{Mapping, rings, socket};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};
use tonic::{Streaming, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

use crate::{
    bad_input::beside_another_job,
    harness::{Cluster, Rank, fails, refused},
};

const ARENA: u64 = 1 << 16;

async fn connect_to(socket: &Path) -> Channel {
    let endpoint = tonic::transport::Endpoint::try_from(format!("unix://{}", socket.display())).unwrap();
    endpoint.connect().await.unwrap()
}

pub async fn connect(rank: &Rank) -> Channel {
    connect_to(&rank.options.socket).await
}

pub fn at<T>(socket: &Path, test: impl AsyncFnOnce(Channel) -> T) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { test(connect_to(socket).await).await })
}

pub fn connected(rank: &Rank, test: impl AsyncFnOnce(Channel)) {
    at(&rank.options.socket, test);
}

/// Returns an allreduce of four `u32`s on the world, and the stream that keeps the rank alive.
pub async fn join(client: &mut MusterClient<Channel>, rank: &Rank) -> (v1::Operation, Streaming<v1::JoinReply>) {
    let request = v1::JoinRequest {
        job: rank.options.job.clone(),
        rank: rank.options.rank as u32,
        size: rank.options.size as u32,
        rendezvous: rank.options.rendezvous.clone().unwrap_or_default(),
        ..Default::default()
    };
    let mut alive = client.join(request).await.unwrap().into_inner();
    let v1::JoinReply { session, world: group, .. } = alive.message().await.unwrap().unwrap();
    let (kind, dtype, reduction) = (Kind::Allreduce as i32, Dtype::U32 as i32, Reduction::Sum as i32);
    (v1::Operation { session, group, kind, dtype, reduction, count: 4, ..Default::default() }, alive)
}

/// Makes a request on the shared-memory socket, and returns the descriptors of the reply.
pub fn ask(connection: &OwnedFd, request: Request, fds: &[BorrowedFd<'_>]) -> Result<Vec<OwnedFd>, Error> {
    socket::send(connection, &v1::ShmRequest { request: Some(request) }, fds).unwrap();
    let (reply, fds) = socket::receive::<v1::ShmReply>(connection).unwrap();
    reply.error.map_or(Ok(fds), |error| Err(error.into()))
}

/// Hands over an arena and perhaps rings. Returns the connection, and the descriptors of the reply.
pub fn attach(rank: &Rank, session: u64, memories: &[BorrowedFd<'_>]) -> Result<(OwnedFd, Vec<OwnedFd>), Error> {
    let connection = rustix::net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    rustix::net::connect(&connection, &SocketAddrUnix::new(socket::shm_path(&rank.options.socket)).unwrap()).unwrap();
    let rings_version = if memories.len() > 1 { rings::VERSION } else { 0 };
    let fds = ask(&connection, Request::Attach(v1::Attach { session, rings_version }), memories)?;
    Ok((connection, fds))
}

/// The bytes of a call's replies, which must end with `done`.
pub async fn output(call: tonic::Result<tonic::Response<Streaming<v1::RunReply>>>) -> Result<Vec<u8>, Error> {
    let (mut replies, mut bytes) = (call?.into_inner(), Vec::new());
    loop {
        match replies.message().await?.unwrap().event.unwrap() {
            Event::Posted(_) => {}
            Event::Data(data) => bytes.extend(data),
            Event::Done(_) => return Ok(bytes),
        }
    }
}

#[test]
fn the_daemon_refuses_bad_ranges_and_operations_by_itself() {
    beside_another_job(|cluster| {
        cluster.job(&[0]).unjoined().run(|rank| {
            connected(rank, async |channel| {
                let mut client = MusterClient::new(channel);
                let (good, _alive) = join(&mut client, rank).await;
                let (_mapping, arena) = Mapping::create("arena", ARENA).unwrap();
                let _attached = attach(rank, good.session, &[arena.as_fd()]).unwrap();
                let mut run = async |operation: &v1::Operation, input, output_range| {
                    let range = |(offset, length)| Some(v1::Range { offset, length, ..Default::default() });
                    let operation = Some(operation.clone());
                    output(
                        client
                            .run(v1::RunRequest { operation, input: range(input), output: range(output_range) })
                            .await,
                    )
                    .await
                };
                refused(run(&good, (ARENA, 16), (0, 16)).await, "input");
                refused(run(&good, (0, 16), (ARENA - 8, 16)).await, "output");
                refused(run(&good, (u64::MAX - 7, 16), (0, 16)).await, "input");
                refused(run(&good, (0, 12), (64, 16)).await, "input");
                refused(run(&good, (0, 16), (4, 16)).await, "output");
                for (bad, argument) in [
                    (v1::Operation { kind: Kind::Reduce as i32, root: 1, ..good.clone() }, "root"),
                    (
                        v1::Operation { dtype: Dtype::F32 as i32, reduction: Reduction::Bxor as i32, ..good.clone() },
                        "reduction",
                    ),
                    (v1::Operation { kind: 99, ..good.clone() }, "kind"),
                    (v1::Operation { dtype: 0, ..good.clone() }, "dtype"),
                    (v1::Operation { count: u64::MAX, ..good.clone() }, "input"),
                    (v1::Operation { group: 12345, ..good.clone() }, "group"),
                ] {
                    refused(run(&bad, (0, 16), (64, 16)).await, argument);
                }

                rustix::io::pwrite(&arena, b"sixteen bytes ok", 0).unwrap();
                run(&good, (0, 16), (ARENA - 16, 16)).await.unwrap();
                let mut result = [0; 16];
                rustix::io::pread(&arena, &mut result, ARENA - 16).unwrap();
                assert_eq!(&result, b"sixteen bytes ok");
            });
        });
    });
}

#[test]
fn inline_bytes_may_be_cut_anywhere_but_must_all_come() {
    beside_another_job(|cluster| {
        cluster.job(&[0]).unjoined().run(|rank| {
            connected(rank, async |channel| {
                let mut client = MusterClient::new(channel);
                let (operation, _alive) = join(&mut client, rank).await;
                let mut transfer = async |pieces: &[&'static str]| {
                    let mut first = Some(operation.clone());
                    let request =
                        |&piece: &&'static str| v1::TransferRequest { operation: first.take(), data: piece.into() };
                    let requests: Vec<_> = pieces.iter().map(request).collect();
                    output(client.transfer(tokio_stream::iter(requests)).await).await
                };
                assert_eq!(transfer(&["six", "", "teen bytes o", "k"]).await.unwrap(), b"sixteen bytes ok");
                fails(transfer(&["too few"]).await, muster::ErrorKind::InvalidArgument);
            });
        });
    });
}

#[test]
fn health_and_reflection_answer() {
    Cluster::start(1).job(&[0]).unjoined().run(|rank| {
        connected(rank, async |channel| {
            for service in ["", "muster.v1.Muster"] {
                let reply =
                    HealthClient::new(channel.clone()).check(HealthCheckRequest { service: service.into() }).await;
                assert_eq!(reply.unwrap().into_inner().status(), ServingStatus::Serving, "{service:?}");
            }
            let questions = [
                MessageRequest::ListServices(String::new()),
                MessageRequest::FileContainingSymbol("muster.v1.Muster".into()),
            ];
            let requests = questions
                .map(|question| ServerReflectionRequest { host: String::new(), message_request: Some(question) });
            let replies =
                ServerReflectionClient::new(channel).server_reflection_info(tokio_stream::iter(requests)).await;
            let mut replies = replies.unwrap().into_inner();
            let mut next = async || replies.message().await.unwrap().unwrap().message_response.unwrap();
            let MessageResponse::ListServicesResponse(list) = next().await else { panic!("no list of services") };
            assert!(list.service.iter().any(|service| service.name == "muster.v1.Muster"), "{list:?}");
            let MessageResponse::FileDescriptorResponse(files) = next().await else { panic!("no descriptor") };
            assert!(String::from_utf8_lossy(&files.file_descriptor_proto[0]).contains("JoinRequest"));
        });
    });
}
