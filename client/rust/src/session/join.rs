//! Asks the daemon for a place in a job, and waits for the other ranks.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use muster_api::{Error, ErrorKind, Result, v1};
use tokio::time;
use tonic::{Status, Streaming, transport::Channel};

use super::{
    connection::{Connection, milliseconds},
    options::Options,
    origin::Origin,
};
use crate::{
    errors::tell_user,
    wait::{Idle, wait},
};

/// After this long, a rank that is still joining says what it waits for.
const SLOW_JOIN: Duration = Duration::from_secs(10);
/// How many daemons in a row may be replaced under one join.
const MOST_REJOINS: u32 = 64;

/// What a path is opened from.
pub(crate) struct Joined {
    pub(crate) reply: v1::JoinReply,
    pub(crate) connection: Arc<Connection>,
    /// The stream that keeps the rank alive, unless it attaches.
    pub(crate) alive: Streaming<v1::JoinReply>,
}

/// Reads more than any profile may hold, so that the daemon can say what is wrong with one that is too long.
fn read_profile(path: &Path) -> Result<String> {
    let text = muster_api::human::read_text(path, 1 << 20);
    text.map_err(|cause| Error::system(&format!("read the profile {}", path.display()), cause))
}

impl Joined {
    pub(crate) fn ask(options: &Options, generation: Option<v1::Generation>, idle: &mut Idle) -> Result<Joined> {
        let number = |name, value: usize| {
            u32::try_from(value).map_err(|_| Error::invalid(name, format!("{value} is too large")))
        };
        let profile = options.profile.as_deref().filter(|_| options.rank == 0 && !options.newcomer);
        let profile = profile.map(read_profile).transpose()?;
        let request = v1::JoinRequest {
            job: options.job.clone(),
            rank: number("rank", options.rank)?,
            size: number("size", options.size)?,
            rendezvous: options.rendezvous.clone().unwrap_or_default(),
            token: options.token.clone(),
            timeout_ms: Some(milliseconds(options.timeout)),
            algorithm: options.algorithm.clone(),
            reproducible: options.reproducible,
            protocol_version: Some(muster_api::PROTOCOL_VERSION),
            profile: profile.unwrap_or_default(),
            location: options.location.clone(),
            newcomer: options.newcomer,
            generation,
            can_rejoin: true,
        };
        let (mut connection, mut rejoins, start) = (Connection::open(&options.socket)?, 0, Instant::now());
        // If the daemon goes before it has answered, a new one may have taken its socket over.
        let (mut reply, alive) = loop {
            let error = match connection.join(request.clone(), &options.origin, options.timeout, idle) {
                Ok(answer) => break answer,
                Err(error) => error,
            };
            let is_late = options.timeout.is_some_and(|limit| start.elapsed() > limit);
            if error.kind() != ErrorKind::DaemonLost || is_late || rejoins == MOST_REJOINS {
                return Err(error);
            }
            (connection, rejoins) = (Connection::open(&options.socket).map_err(|_| error)?, rejoins + 1);
        };
        if !options.newcomer {
            // A daemon of an earlier release does not say it.
            reply.rank = request.rank;
        }
        Ok(Joined { reply, connection: Arc::new(connection), alive })
    }
}

impl Connection {
    /// Returns the daemon's answer, and the stream that keeps the rank alive.
    fn join(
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
