//! How other threads reach the lanes.

use std::sync::Arc;

use muster_api::{Error, ErrorKind, GroupId, Result, link::control::Message};
use tokio::sync::{Barrier, mpsc, oneshot};

use super::{
    job::LaneJob,
    thread::{Lane, Task},
};
use crate::net::{link::Outbox, transport::PeerId};

pub(crate) fn stopping() -> Error {
    Error::new(ErrorKind::DaemonLost, "the daemon is stopping")
}

#[derive(Clone)]
pub(crate) struct Lanes(Arc<[mpsc::UnboundedSender<Task>]>);

impl Lanes {
    /// Also gives each lane's inbox.
    pub(crate) fn new(count: usize) -> (Self, Vec<mpsc::UnboundedReceiver<Task>>) {
        let (senders, inboxes): (Vec<_>, _) = (0..count).map(|_| mpsc::unbounded_channel()).unzip();
        (Lanes(senders.into()), inboxes)
    }

    pub(crate) fn count(&self) -> usize {
        self.0.len()
    }

    /// Has a lane run `task`, after all that were sent before, whether or not the answer is awaited.
    pub(crate) fn call<T: Send + 'static, F: FnOnce(&mut Lane) -> T + Send + 'static>(
        &self,
        lane: usize,
        task: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let (reply, answer) = oneshot::channel();
        // The lane is gone only when the daemon is stopping.
        let _ = self.0[lane].send(Box::new(move |lane| _ = reply.send(task(lane))));
        async move { answer.await.map_err(|_| stopping()) }
    }

    /// As [`Lanes::call`], with the lane's part of a job.
    pub(crate) fn call_job<T: Send + 'static, F: FnOnce(&mut LaneJob) -> Result<T> + Send + 'static>(
        &self,
        lane: usize,
        job: GroupId,
        task: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let answer = self.call(lane, move |lane| lane.job(job).map(task));
        async move { answer.await?.unwrap_or_else(|| Err(Error::invalid("session", "its rank has left"))) }
    }

    /// Has each lane in turn run `task`.
    pub(crate) async fn call_each<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Lane) -> T + Clone + Send + 'static,
    ) -> Result<Vec<T>> {
        let mut answers = Vec::new();
        for lane in 0..self.count() {
            answers.push(self.call(lane, task.clone()).await?);
        }
        Ok(answers)
    }

    /// Sends a message of the control thread's to another daemon.
    pub(crate) fn tell(&self, to: PeerId, message: Message) {
        drop(self.call(0, move |lane| lane.links().tell(to, message)));
    }

    pub(crate) fn stop(&self) {
        let all = Arc::new(Barrier::new(self.count()));
        for lane in 0..self.count() {
            let all = all.clone();
            drop(self.call(lane, |lane| lane.stop(all)));
        }
    }
}
