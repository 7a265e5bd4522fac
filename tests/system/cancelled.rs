//! gRPC calls whose caller gives up.

use std::time::Duration;

use muster::{Error, ErrorKind, Kind, Reduction::Sum};
use muster_api::v1::{self, muster_client::MusterClient, run_reply::Event};
use tonic::{Request, Streaming, transport::Channel};

use crate::{
    grpc::{connect, connected, join, output},
    harness::{Cluster, Rank, fails},
};

const DEADLINE: Duration = Duration::from_millis(200);
const PLACEMENTS: [[usize; 2]; 2] = [[0, 0], [0, 1]];

type Client = MusterClient<Channel>;
type Call = tonic::Result<tonic::Response<Streaming<v1::RunReply>>>;

async fn transfer(client: &mut Client, operation: &v1::Operation, deadline: Option<Duration>) -> Call {
    let data = if operation.kind == Kind::Recv as i32 { Vec::new() } else { vec![1; 16] };
    let first = v1::TransferRequest { operation: Some(operation.clone()), data: data.into() };
    let mut request = Request::new(tokio_stream::iter([first]));
    if let Some(deadline) = deadline {
        request.set_timeout(deadline);
    }
    client.transfer(request).await
}

/// Posts an operation that cannot finish, and gives it up as the rank's argument says.
async fn give_up(rank: &Rank, client: &mut Client, operation: &v1::Operation) {
    let how = rank.argument::<String>();
    if how == "deadline" {
        let error = output(transfer(client, operation, Some(DEADLINE)).await).await.unwrap_err();
        return assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
    }
    let post = async |client: &mut Client| {
        let mut replies = transfer(client, operation, None).await.unwrap().into_inner();
        assert!(matches!(replies.message().await.unwrap().unwrap().event, Some(Event::Posted(_))));
        replies
    };
    if how == "cancel" {
        drop(post(client).await);
    } else {
        // The end of its runtime closes a connection without a word about its calls.
        let lose = || connected(rank, async |channel| std::mem::forget(post(&mut MusterClient::new(channel)).await));
        std::thread::scope(|scope| drop(scope.spawn(lose)));
    }
}

async fn until_nothing_is_pending(client: &mut Client) {
    let is_pending = |status: v1::StatusReply| status.jobs.iter().any(|job| !job.pending.is_empty());
    for _ in 0..1000 {
        if !is_pending(client.status(v1::StatusRequest::default()).await.unwrap().into_inner()) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    panic!("the call is still pending");
}

fn each_way_to_give_up(body: fn(&Rank)) {
    let cluster = Cluster::start(2);
    for placement in PLACEMENTS {
        for how in ["deadline", "cancel", "disconnect"] {
            cluster.job(&placement).unjoined().argument(how).run(body);
        }
    }
}

#[test]
fn an_abandoned_receive_leaves_the_next_message_to_the_next_receive() {
    each_way_to_give_up(|rank| {
        if rank.options.rank == 1 {
            assert_eq!(rank.size(), 2);
            rank.follow("gave up", [0]);
            return [1_u32, 2].into_iter().for_each(|word| rank.send(&[word], 0, 0).unwrap());
        }
        connected(rank, async |channel| {
            let mut client = MusterClient::new(channel);
            let (sum, _alive) = join(&mut client, rank).await;
            let receive = v1::Operation { kind: Kind::Recv as i32, reduction: 0, ..sum };
            give_up(rank, &mut client, &receive).await;
            until_nothing_is_pending(&mut client).await;
            rank.reach("gave up");
            for word in [1_u32, 2] {
                assert_eq!(output(transfer(&mut client, &receive, None).await).await.unwrap(), word.to_le_bytes());
            }
        });
    });
}

#[test]
fn an_abandoned_collective_fails_its_group_and_a_second_try_pairs_with_nothing() {
    each_way_to_give_up(|rank| {
        if rank.options.rank == 1 {
            assert_eq!(rank.size(), 2);
            rank.follow("tried again", [0]);
            assert_eq!(fails(rank.allreduce(&mut [1_u32; 4], Sum), ErrorKind::Aborted).ranks(), [0]);
            return rank.reach("failed");
        }
        connected(rank, async |channel| {
            let mut client = MusterClient::new(channel);
            let (sum, _alive) = join(&mut client, rank).await;
            give_up(rank, &mut client, &sum).await;
            let mut client = MusterClient::new(connect(rank).await);
            fails(output(transfer(&mut client, &sum, None).await).await, ErrorKind::Aborted);
            until_nothing_is_pending(&mut client).await;
            rank.reach("tried again");
            rank.follow("failed", [1]);
        });
    });
}

#[test]
fn an_abandoned_shrink_fails_the_new_group_and_the_others_go_on() {
    let cluster = Cluster::start(2);
    for placement in PLACEMENTS {
        cluster.job(&placement).unjoined().run(|rank| {
            if rank.options.rank == 1 {
                assert_eq!(rank.size(), 2);
                rank.follow("gave up", [0]);
                let group = rank.shrink().unwrap();
                fails(group.barrier(), ErrorKind::Aborted);
                assert_eq!(group.shrink().unwrap().size(), 1);
                return rank.reach("went on");
            }
            connected(rank, async |channel| {
                let mut client = MusterClient::new(channel);
                let (v1::Operation { session, group, .. }, _alive) = join(&mut client, rank).await;
                let mut request = Request::new(v1::GroupRequest { session, group });
                request.set_timeout(5 * DEADLINE);
                client.shrink_group(request).await.map_err(Error::from).unwrap_err();
                // A round trip, which the cancellation precedes.
                client.status(v1::StatusRequest::default()).await.unwrap();
                rank.reach("gave up");
                rank.follow("went on", [1]);
            });
        });
    }
}
