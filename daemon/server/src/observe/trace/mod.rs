//! A job's timeline. Each daemon reads its own ranks' calls from shared memory, and rank 0's daemon collects them all.
//!
//! That one sends the text to a socket, whose other end rank 0 gives to a process of its own. No daemon touches the file.

mod clock;
mod collector;
mod source;
mod timeline;

use std::{collections::BTreeMap, io, os::fd::OwnedFd, sync::Arc, time::Duration};

use dashmap::DashMap;
use muster_api::{
    Error, ErrorKind, Rank, Result,
    link::{Inquiry, TraceAnswer, TraceQuestion, control::Message, inquiry::Part},
};
use muster_shm::trace::{CallLog, epoch, now};
use parking_lot::Mutex;
use tokio::{
    net::UnixStream,
    sync::{mpsc, watch},
};

use self::{
    collector::{Answer, Collector},
    source::Source,
};
use crate::{clock::timeout, job::Job, lane::Lanes, net::transport::PeerId};

/// About how many calls an answer holds. It passes the job's own data on the link.
const BATCH: usize = 2048;
/// How long a rank that has ended waits for the collector's next question, and then for the end of the trace.
const LINGER: Duration = Duration::from_secs(2);

/// How far the collector has got with a rank. Each question counts as a change.
#[derive(Clone, PartialEq)]
enum Progress {
    Reading,
    Read,
    /// The trace has ended, perhaps with a complaint.
    Over(String),
}

type Followed = (Source, watch::Sender<Progress>);

pub(crate) struct Tracer {
    lanes: Lanes,
    /// By job and rank.
    sources: Mutex<BTreeMap<(u64, u32), Followed>>,
    collectors: DashMap<u64, mpsc::UnboundedSender<Answer>>,
    /// Each rank that is followed holds a receiver.
    stopping: watch::Sender<bool>,
}

impl Tracer {
    pub(crate) fn new(lanes: Lanes) -> Arc<Tracer> {
        Arc::new(Tracer {
            lanes,
            sources: Mutex::default(),
            collectors: DashMap::new(),
            stopping: watch::Sender::new(false),
        })
    }

    /// `None` is this daemon.
    fn tell(&self, to: Option<PeerId>, part: Part) {
        match to {
            Some(peer) => self.lanes.tell(peer, Message::Inquiry(Inquiry { part: Some(part) })),
            None => self.hear(None, part),
        }
    }

    pub(super) fn hear(&self, from: Option<PeerId>, part: Part) {
        match part {
            Part::TraceQuestion(question) => self.tell(from, Part::TraceAnswer(self.answer(question))),
            Part::TraceAnswer(answer) => {
                if let Some(collector) = self.collectors.get(&answer.job) {
                    // It may have just ended.
                    let _ = collector.send((answer, now()));
                }
            }
            Part::TraceEnd(job) => self.end(job, ""),
            _ => {}
        }
    }

    fn answer(&self, question: TraceQuestion) -> TraceAnswer {
        let (job, heard, mut sources, mut ranks) = (question.job, now(), self.sources.lock(), Vec::new());
        let most = BATCH.div_ceil(sources.range((job, 0)..=(job, u32::MAX)).count().max(1));
        for (&(_, rank), (source, progress)) in sources.range_mut((job, 0)..=(job, u32::MAX)) {
            let traced = (!question.only_time).then(|| source.read(rank, most, question.may_skip));
            let has_ended = traced.as_ref().is_some_and(|traced| traced.has_ended);
            progress.send_replace(if has_ended { Progress::Read } else { Progress::Reading });
            ranks.extend(traced);
        }
        TraceAnswer { job, question: Some(question), heard, answered: now(), ranks }
    }

    fn end(&self, job: u64, complaint: &str) {
        for (_, (_, progress)) in self.sources.lock().range((job, 0)..=(job, u32::MAX)) {
            progress.send_replace(Progress::Over(complaint.to_owned()));
        }
    }

    /// Starts to collect a job's trace, and returns the socket from which it can be read. `keep` is kept until its end.
    pub(crate) fn collect(self: &Arc<Self>, job: &Arc<Job>, keep: impl Send + 'static) -> Result<OwnedFd> {
        let (id, (sender, answers)) = (job.id.0, mpsc::unbounded_channel());
        if self.collectors.contains_key(&id) {
            return Err(Error::invalid("trace", "the job has one already"));
        }
        let pair = || {
            let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            io::Result::Ok((UnixStream::from_std(ours)?, theirs))
        };
        let (ours, theirs) = pair().map_err(|cause| Error::system("make a socket", cause))?;
        self.collectors.insert(id, sender);
        let mut peers = job.addresses.clone();
        peers[job.here.index()] = None;
        let (tracer, asker, asked) = (self.clone(), self.clone(), peers.clone());
        let ask = move |question: TraceQuestion| {
            asker.tell(asked[question.node as usize], Part::TraceQuestion(TraceQuestion { job: id, ..question }));
        };
        let (collector, name) = (Collector::new(job, ask, answers, ours), job.key.name.clone());
        tokio::spawn(async move {
            let complaint = collector.run().await;
            if let Some(error) = &complaint {
                tracing::warn!(job = name, error, "a trace is cut short");
            }
            tracer.collectors.remove(&id);
            tracer.end(id, &complaint.unwrap_or_default());
            peers.into_iter().flatten().for_each(|peer| tracer.tell(Some(peer), Part::TraceEnd(id)));
            drop(keep);
        });
        Ok(theirs.into())
    }

    /// Reads a rank's calls until it has `ended` and they have been collected. Its clock began at `its_epoch`.
    pub(crate) async fn follow(
        &self,
        job: Arc<Job>,
        rank: Rank,
        (log, its_epoch): (CallLog, u64),
        ended: impl Future<Output = ()>,
    ) -> Result<()> {
        let (key, collector) = ((job.id.0, rank.0), job.reachable(job.nodes[0]));
        drop(job);
        let (source, (sender, mut progress)) =
            (Source::new(log, its_epoch.wrapping_sub(epoch())), watch::channel(Progress::Reading));
        self.sources.lock().insert(key, (source, sender));
        let (mut stopping, is_over) = (self.stopping.subscribe(), |now: &Progress| matches!(now, Progress::Over(_)));
        tokio::select! {
            () = ended => {}
            _ = stopping.wait_for(|&stopping| stopping) => {}
            _ = progress.wait_for(is_over) => {}
        }
        self.sources.lock().entry(key).and_modify(|(source, _)| source.end());
        self.tell(collector, Part::TraceAnswer(TraceAnswer { job: key.0, ..TraceAnswer::default() }));
        while *progress.borrow_and_update() == Progress::Reading
            && matches!(timeout(LINGER, progress.changed()).await, Ok(Ok(())))
        {}
        if *progress.borrow() == Progress::Read {
            // The other ranks may go on for days.
            let _ = timeout(LINGER, progress.wait_for(is_over)).await.map(drop);
        }
        self.sources.lock().remove(&key);
        match &*progress.borrow() {
            Progress::Over(complaint) if !complaint.is_empty() => Err(Error::new(ErrorKind::System, complaint.clone())),
            _ => Ok(()),
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        !self.stopping.is_closed()
    }

    /// The daemon is about to stop. Returns when its ranks' calls have been collected, or have had their chance.
    pub(crate) async fn stop(&self) {
        self.stopping.send_replace(true);
        self.stopping.closed().await;
    }
}
