//! The old daemon's side of a take-over: gives a successor the sockets, and then hears what that passes on.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use muster_api::{
    Error, ErrorKind, Result,
    link::{Handover, ToPredecessor, to_predecessor::Message},
    v1::{self, shm_request::Request},
};
use muster_shm::socket::{self, peer_user};
use tokio::{io::AsyncWriteExt, net::UnixStream, sync::mpsc};

use super::{
    attach,
    direct::network_namespace,
    listeners::Sockets,
    packet::{self, receive},
    status::Reporter,
};
use crate::{
    config::Key,
    handover::{Inbox, Predecessor, Role},
    net::transport::Network,
    watched::{Watched, watch},
};

pub(super) struct Service {
    pub(super) local: Sockets,
    pub(super) metrics: Option<OwnedFd>,
    pub(super) network: Option<Arc<Network>>,
    /// Where gRPC connections go that a successor has made for some user.
    pub(super) connections: mpsc::UnboundedSender<(UnixStream, u32)>,
    pub(super) ranks: attach::Service,
    pub(super) reporter: Reporter,
}

async fn answer(stream: OwnedFd, reply: Result<impl prost::Message>) -> io::Result<()> {
    UnixStream::from_std(stream.into())?.write_all(&reply.map_err(io::Error::other)?.encode_to_vec()).await
}

impl Service {
    /// A process in a job's container may have this daemon's uid, but must not get its port.
    fn check(&self, successor: &Watched) -> Result<()> {
        let refusal = if peer_user(successor).ok() != Some(rustix::process::geteuid()) {
            "only its own user may replace it"
        } else if network_namespace(successor).ok() != network_namespace(&self.local[1]).ok() {
            "only a daemon in its own network namespace may replace it"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Refused, refusal))
    }

    /// Returns once the successor is ready.
    async fn offer(&self, successor: &Watched) -> io::Result<Inbox> {
        if let Err(error) = self.check(successor) {
            packet::refuse(successor, error.clone())?;
            return Err(io::Error::other(error));
        }
        packet::accept(successor)?;

        let lineage = &self.reporter.lineage;
        let ((itself, inbox), mut living) = (Predecessor::pair(lineage.instance)?, lineage.predecessors());
        living.push(Arc::new(itself));
        let ports: Vec<_> = self.network.iter().flat_map(|network| network.descriptors()).collect();
        let mut fds: Vec<_> =
            self.local.iter().map(AsFd::as_fd).chain(ports.iter().take(1).flatten().copied()).collect();
        fds.extend(self.metrics.iter().map(AsFd::as_fd).chain(ports.iter().skip(1).flatten().copied()));
        let instances = living.iter().map(|daemon| daemon.instance.0).collect();
        let (has_port, further_ports) = (!ports.is_empty(), ports.len().saturating_sub(1) as u32);
        let handover = Handover { has_port, has_metrics: self.metrics.is_some(), instances, further_ports };
        socket::send(successor, &handover, &fds)?;
        for daemon in living {
            socket::send(successor, &(), &daemon.descriptors())?;
        }
        receive::<()>(successor).await.map(|_| inbox)
    }

    pub(super) async fn hand_over(self: Arc<Self>, successor: Watched) {
        let Reporter { lineage, rendezvous, .. } = &self.reporter;
        let offered = self.offer(&successor).await;
        let (messages, datagrams) = match offered.and_then(|inbox| Ok((watch(inbox.messages)?, inbox.datagrams))) {
            Ok(inbox) => inbox,
            Err(cause) => {
                let gave_up = matches!(cause.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset);
                let cause = if gave_up { "the new daemon did not start".to_owned() } else { cause.to_string() };
                return tracing::warn!("a take-over has failed, so this daemon goes on: {cause}");
            }
        };
        if !lineage.change_role(&[Role::Holding], Role::Yielding) {
            return;
        }
        if let Some(network) = &self.network {
            network.hear_datagrams_on(datagrams);
        }
        // Joining ranks are called back before any of their neighbours can join the successor.
        rendezvous.send(|it| it.set_replaced(true));
        let _ = rendezvous.ask(|_, reply| _ = reply.send(())).await;
        tracing::info!("a new daemon has taken over: this one serves its running jobs, and then stops");
        let service = self.clone();
        tokio::spawn(async move {
            if socket::send(&successor, &(), &[]).is_ok() && receive::<()>(&successor).await.is_err() {
                service.reporter.lineage.change_role(&[Role::Yielding], Role::Replaced);
            }
        });
        loop {
            match receive::<ToPredecessor>(&messages).await {
                Ok((ToPredecessor { message: Some(Message::Stop(_)) }, _)) => {
                    _ = lineage.role.send_replace(Role::Dismissed)
                }
                Ok((ToPredecessor { message: Some(message) }, fds)) => {
                    drop(tokio::spawn(self.clone().hear(message, fds)))
                }
                Err(cause) if matches!(cause.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) => {
                    break;
                }
                // A later release may have more to say.
                _ => tokio::task::yield_now().await,
            }
        }
        if lineage.change_role(&[Role::Yielding, Role::Replaced], Role::Holding) {
            rendezvous.send(|it| it.set_replaced(false));
            tracing::warn!("the new daemon has died, so this one takes new jobs again");
        }
    }

    /// If something goes wrong, whoever is at the other end of the first descriptor sees it closed.
    async fn hear(self: Arc<Self>, message: Message, fds: Vec<OwnedFd>) -> io::Result<()> {
        let mut fds = fds.into_iter();
        match (message, fds.next(), &self.network) {
            (Message::Call(preamble), Some(socket), Some(network)) => network.take_call(socket, &preamble).await,
            (Message::Attach(attach), Some(socket), _) => {
                let (uid, socket) = (peer_user(&socket)?.as_raw(), watch(socket)?);
                let first = v1::ShmRequest { request: Some(Request::Attach(attach)) };
                self.ranks.serve(socket, uid, (first, fds.collect())).await;
            }
            (Message::Connection(uid), Some(stream), _) => {
                _ = self.connections.send((UnixStream::from_std(stream.into())?, uid))
            }
            (Message::Status(viewer), Some(stream), _) => {
                answer(stream, self.reporter.own_status(&viewer).await).await?
            }
            (Message::Probe(_), Some(stream), _) => answer(stream, self.reporter.own_probe().await).await?,
            (Message::Keys(secrets), _, Some(network)) => {
                if let Some(Err(error)) = Key::from_secrets(&secrets).map(|key| network.set_key(&key)) {
                    tracing::warn!("{error}");
                }
            }
            _ => {}
        }
        Ok(())
    }
}
