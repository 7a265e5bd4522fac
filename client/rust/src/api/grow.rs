//! How a rank with rings takes the [steps](muster_api::grow) of a `grow`.
//!
//! It votes through the daemon that it has, and joins through whichever holds the socket now. So a job moves on to a
//! daemon that has taken over.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use muster_api::{
    Decision, Result, Vote,
    grow::{self, Hosts},
    v1::{self, Generation},
};

use super::{handle::Handle, job::Job};
use crate::{
    errors::stopped_waiting,
    path::{
        Path,
        member::Member,
        queue::{commands::CommandQueue, groups},
    },
    session::{connection::Connection, join::Joined, options::Options},
    wait::Idle,
};

/// The longest sleep between two calls of the idle callback.
const NAP: Duration = Duration::from_millis(10);

struct Grower<'a, 'b> {
    job: &'a Job,
    queue: &'a CommandQueue,
    member: &'a Member,
    hosts: Hosts,
    idle: &'a mut Idle<'b>,
    started: Instant,
    limit: Option<Duration>,
}

impl grow::Member for Grower<'_, '_> {
    type World = Handle;

    async fn find_newcomers(&mut self) -> Result<u32> {
        if !self.hosts.counts {
            return Ok(0);
        }
        let Options { job, token, rendezvous, socket, .. } = &self.job.session.options;
        let mut request = v1::CountNewcomersRequest { job: job.clone(), token: token.clone(), ..Default::default() };
        if self.member.position.rank.0 == 0 {
            (request.rendezvous, request.counted) =
                (rendezvous.clone().unwrap_or_default(), self.hosts.addresses.clone());
        }
        Connection::open(socket)?.count_newcomers(request)
    }

    async fn vote(&mut self, vote: Vote) -> Result<Decision> {
        groups::vote(self.queue, self.member, vote, self.limit, self.idle)
    }

    async fn join(&mut self, size: u32, generation: Generation) -> Result<Handle> {
        let mut options = self.job.session.options.clone();
        (options.rank, options.size, options.newcomer) = (self.member.position.rank.index(), size as usize, false);
        let generation = Generation { coordinator: self.hosts.first(), ..generation };
        let joined = Joined::ask(&options, Some(generation), self.idle)?;
        Handle::world(Job::open(&options, Some(self.job), joined)?)
    }

    async fn admit(&mut self, world: &Handle) {
        let _shows_later = world.job.path.agree(&world.member, true, self.limit, self.idle);
    }

    async fn pause(&mut self, time: Duration) -> Result<()> {
        let until = Instant::now() + time;
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            thread::sleep(if self.idle.is_some() { left.min(NAP) } else { left });
            if self.idle.as_mut().is_some_and(|idle| !idle()) {
                return Err(stopped_waiting());
            }
        }
        Ok(())
    }

    fn expired(&self) -> Option<Duration> {
        self.limit.filter(|&limit| self.started.elapsed() >= limit)
    }
}

/// Returns the larger world, or nothing if `at_least` is 0 and nobody has come.
pub(super) fn grow(old: &Handle, at_least: u32, limit: Option<Duration>, idle: &mut Idle) -> Result<Option<Handle>> {
    let Handle { member, job, .. } = old;
    let queue = match &job.path {
        Path::Queue(queue) => queue,
        Path::Grpc(grpc) => {
            let joined = grpc.grow(member.id, at_least, limit, idle)?;
            return joined.map(|joined| Handle::world(Job::open(&job.session.options, Some(job), joined)?)).transpose();
        }
    };
    let hosts = Hosts::new(&member.membership.lock(), |rank| member.session.address_of(rank));
    let mut grower = Grower { job, queue, member, hosts, idle, started: Instant::now(), limit };
    let steps = pin!(grow::grow(&mut grower, member.id, member.position.rank.0, at_least));
    match steps.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(world) => world,
        Poll::Pending => unreachable!("each step blocks until it is done"),
    }
}
