//! A simulated process, whose program is a future.

use std::{
    cell::RefCell,
    future::poll_fn,
    task::{Context, Poll, Waker},
    time::Duration,
};

use muster_api::{Decision, GroupId, Membership, Result, Vote};
use muster_engine::Ticket;
use rand::prelude::*;

use crate::cluster::{Cluster, Event};

/// No call has a deadline, so a run that lasts this long on the simulated clock has hung.
const WATCHDOG: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
pub struct Process<'a> {
    pub cluster: &'a RefCell<Cluster>,
    pub number: usize,
}

impl Process<'_> {
    pub async fn until<T>(self, mut found: impl FnMut(&mut Cluster) -> Option<T>) -> T {
        poll_fn(|_| found(&mut self.cluster.borrow_mut()).map_or(Poll::Pending, Poll::Ready)).await
    }

    pub async fn sleep(self, time: Duration) {
        let end = self.cluster.borrow().now + time;
        self.cluster.borrow_mut().after(time, Event::Wake);
        self.until(|cluster| (cluster.now >= end).then_some(())).await
    }

    pub async fn dawdle(self) {
        let time = self.cluster.borrow_mut().delay(4000);
        self.sleep(time).await
    }

    pub fn chance(self, probability: f64) -> bool {
        self.cluster.borrow_mut().random.random_bool(probability)
    }

    /// Returns the agreement's number, and `width` bytes for each of the job's ranks.
    async fn cast(self, job: GroupId, vote: Vote, width: usize) -> Result<(u64, Vec<u8>)> {
        let size = self.cluster.borrow().jobs[&job.0].processes.len();
        let output = self.cluster.borrow().output(self.number, width * size);
        let answer = (Ticket(self.number), output.clone());
        let posted = self.cluster.borrow_mut().call(self.number, job, |engine, now, rank| match vote {
            Vote::Shrink => engine.shrink(now, rank, job, answer, None).map(drop),
            _ => engine.vote(now, rank, job, vote, answer, None),
        });
        posted.expect("a living process has its daemon")?;
        let number = self.until(|cluster| cluster.answers.remove(&self.number)).await?.count;
        Ok((number, output.span(0, 0..u64::MAX).to_vec()))
    }

    pub async fn vote(self, job: GroupId, vote: Vote) -> Result<Decision> {
        self.cast(job, vote, Vote::SIZE as usize).await.map(|(number, words)| Decision::from_bytes(number, &words))
    }

    /// Shrinks a job's world, which it may then free, and returns the processes of the new group.
    pub async fn shrink(self, job: GroupId) -> Result<Vec<usize>> {
        let shrunk = self.cast(job, Vote::Shrink, 1).await;
        if self.chance(0.5) {
            self.cluster.borrow_mut().call(self.number, job, |engine, _, rank| engine.free(rank, job).unwrap());
        }
        let process_of = |rank| self.cluster.borrow().jobs[&job.0].processes[rank as usize];
        shrunk.map(|(_, flags)| Membership::survivors(&flags).into_iter().map(process_of).collect())
    }
}

/// Runs `program` in each process, and returns the result of each that did not die first. Panics on a hang.
pub fn run<T>(cluster: &RefCell<Cluster>, program: impl AsyncFn(Process) -> T) -> Vec<Option<T>> {
    let count = cluster.borrow().hosts.len();
    let mut running: Vec<_> =
        (0..count).map(|number| (number, Box::pin(program(Process { cluster, number })))).collect();
    let mut results: Vec<Option<T>> = (0..count).map(|_| None).collect();
    loop {
        running.retain_mut(|(number, program)| {
            if cluster.borrow().dead[*number] {
                return false;
            }
            let Poll::Ready(result) = program.as_mut().poll(&mut Context::from_waker(Waker::noop())) else {
                return true;
            };
            results[*number] = Some(result);
            false
        });
        let hung = || running.iter().map(|&(number, _)| number).collect::<Vec<_>>();
        if running.is_empty() {
            return results;
        }
        assert!(cluster.borrow().now < WATCHDOG, "processes {:?} hang, on {:?}", hung(), cluster.borrow().hosts);
        cluster.borrow_mut().step();
    }
}
