//! The task on rank 0's node that asks all of a job's nodes for their ranks' calls, and sends the timeline to its writer.

use std::{
    io, mem,
    sync::{Arc, Weak},
    time::Duration,
};

use muster_api::{
    Node,
    link::{TraceAnswer, TraceQuestion},
};
use muster_shm::trace::now;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    sync::mpsc,
    time::{Instant, timeout},
};

use super::{clock::Clock, timeline::Timeline};
use crate::job::Job;

/// The pause between two rounds of questions.
const PERIOD: Duration = Duration::from_millis(250);
/// A round ends when no node has answered for so long. An answer still counts if it comes later.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a rank has to start its trace, and a node to answer once the job is over.
const GRACE: Duration = Duration::from_secs(5);
/// The first rounds only compare the clocks.
const CLOCK_ROUNDS: usize = 16;
/// Linux takes a write of this size whole or not at all, so a daemon that dies leaves no half event.
const CHUNK: usize = 16 << 10;

/// A node's answer, and when it came. An empty one only says that a rank has ended.
pub(super) type Answer = (TraceAnswer, u64);

#[derive(Default)]
struct NodeState {
    ranks: Vec<u32>,
    clock: Clock,
    /// When it was asked, until it has answered.
    asked: Option<Instant>,
}

pub(super) struct Collector<Ask> {
    job: Weak<Job>,
    here: Node,
    ask: Ask,
    answers: mpsc::UnboundedReceiver<Answer>,
    stream: UnixStream,
    nodes: Vec<NodeState>,
    timeline: Timeline,
    /// A rank has ended or stalled, so all are to give their latest calls.
    wants_skip: bool,
    /// The next round need not wait.
    is_urged: bool,
}

impl<Ask: Fn(TraceQuestion)> Collector<Ask> {
    pub(super) fn new(job: &Arc<Job>, ask: Ask, answers: mpsc::UnboundedReceiver<Answer>, stream: UnixStream) -> Self {
        let origin = now() as i64 - job.started.elapsed().as_nanos() as i64;
        let (mut timeline, addresses) = (Timeline::new(job.nodes.len(), origin), job.address_texts());
        let mut nodes: Vec<_> = addresses.iter().map(|_| NodeState::default()).collect();
        for (rank, node) in (0..).zip(&job.nodes) {
            nodes[node.index()].ranks.push(rank);
            timeline.introduce(rank);
            timeline.label(rank, format!("{} {}", job.key.name, addresses[node.index()]).trim_end());
        }
        let (here, job) = (job.here, Arc::downgrade(job));
        Collector { job, here, ask, answers, stream, nodes, timeline, wants_skip: false, is_urged: false }
    }

    /// Returns when the writer has ended, with any complaint of its.
    pub(super) async fn run(mut self) -> Option<String> {
        let outcome = self.collect().await.and(self.stream.shutdown().await);
        let mut complaint = Vec::new();
        // A writer that has failed resets the stream, after its complaint.
        let _ = timeout(GRACE, self.stream.take(200).read_to_end(&mut complaint)).await;
        let complaint = Some(String::from_utf8_lossy(&complaint).trim().to_owned()).filter(|text| !text.is_empty());
        complaint.or(outcome.err().map(|cause| format!("its writer has gone: {cause}")))
    }

    async fn collect(&mut self) -> io::Result<()> {
        let start = Instant::now();
        for _ in 0..CLOCK_ROUNDS {
            self.round(TraceQuestion { only_time: true, ..TraceQuestion::default() }).await;
        }
        self.nodes.iter_mut().for_each(|node| node.clock.settle());
        loop {
            let may_skip = mem::take(&mut self.wants_skip);
            self.round(TraceQuestion { may_skip, ..TraceQuestion::default() }).await;
            let is_last = self.is_over(start.elapsed() > GRACE);
            self.timeline.end_round(now() as i64, is_last);
            let are_some_missing = self.nodes.iter().any(|node| node.asked.is_some())
                || self.timeline.ranks.iter().any(|rank| !rank.is_traced);
            let whole_until = self.timeline.whole_until;
            self.timeline.whole_until = if are_some_missing { 0 } else { whole_until };
            while self.timeline.write_next() {
                self.send(CHUNK).await?;
            }
            self.timeline.whole_until = whole_until;
            if is_last {
                self.describe_nodes();
                return self.send(0).await;
            }
            self.send(0).await?;
            if !mem::take(&mut self.is_urged)
                && !self.wants_skip
                && let Ok(Some(answer)) = timeout(PERIOD, self.answers.recv()).await
            {
                self.take(answer);
            }
        }
    }

    /// Sends whole events until at most `rest` bytes are left.
    async fn send(&mut self, rest: usize) -> io::Result<()> {
        let (text, mut sent) = (self.timeline.text.as_bytes(), 0);
        while text.len() - sent > rest {
            let is_start = |&end: &usize| end == text.len() || text[end..].starts_with(b",\n");
            let end = (sent + 1..=text.len().min(sent + CHUNK)).rfind(is_start).unwrap_or(text.len());
            self.stream.write_all(&text[sent..end]).await?;
            sent = end;
            tokio::task::yield_now().await;
        }
        self.timeline.text.drain(..sent);
        Ok(())
    }

    fn ask(&mut self, node: usize, question: TraceQuestion) {
        self.nodes[node].asked = Some(Instant::now());
        (self.ask)(TraceQuestion { node: node as u32, asked: now(), ..question });
    }

    async fn round(&mut self, question: TraceQuestion) {
        let start = Instant::now();
        for node in 0..self.nodes.len() {
            let NodeState { ranks, asked, .. } = &self.nodes[node];
            if asked.is_none() && ranks.iter().any(|&rank| !self.timeline.ranks[rank as usize].has_ended) {
                self.ask(node, question);
            }
        }
        while self.nodes.iter().any(|node| node.asked >= Some(start))
            && let Ok(Some(answer)) = timeout(ANSWER_TIMEOUT, self.answers.recv()).await
        {
            if let Some(node) = self.take(answer) {
                self.ask(node, question);
            }
        }
    }

    /// Returns the node if it has more.
    fn take(&mut self, (answer, received): Answer) -> Option<usize> {
        let Some(question) = answer.question else {
            self.is_urged = true;
            return None;
        };
        let node = self.nodes.get_mut(question.node as usize)?;
        node.asked = None;
        if question.node != self.here.0 {
            node.clock.note([question.asked, answer.heard, answer.answered, received].map(|time| time as i64));
        }
        for &rank in node.ranks.iter().filter(|_| !question.only_time) {
            match answer.ranks.iter().find(|traced| traced.rank == rank) {
                Some(traced) => self.timeline.add(traced, &node.clock),
                None => self.timeline.ranks[rank as usize].has_ended = self.timeline.ranks[rank as usize].is_traced,
            }
        }
        self.wants_skip |= answer.ranks.iter().any(|traced| traced.wants_skip);
        answer.ranks.iter().any(|traced| traced.has_more).then_some(question.node as usize)
    }

    fn is_over(&self, have_all_started: bool) -> bool {
        let job = self.job.upgrade();
        (0..).zip(&self.nodes).all(|(number, node)| {
            let mut ranks = node.ranks.iter().map(|&rank| &self.timeline.ranks[rank as usize]);
            let is_lost = node.asked.is_some_and(|asked| match &job {
                Some(job) => job.reachable(Node(number)).is_none() && Node(number) != self.here,
                None => asked.elapsed() > GRACE,
            });
            is_lost || ranks.all(|rank| rank.has_ended || !rank.is_traced && have_all_started)
        })
    }

    fn describe_nodes(&mut self) {
        for node in &self.nodes {
            for &rank in &node.ranks {
                let labels = match &self.timeline.ranks[rank as usize] {
                    state if !state.is_traced => "not traced: is MUSTER_TRACE set for it?".to_owned(),
                    state if !state.has_ended => "its node was lost".to_owned(),
                    _ if node.clock.error > 0 => format!("clock within {} us", node.clock.error / 1000 + 1),
                    _ => continue,
                };
                self.timeline.label(rank, &labels);
            }
        }
    }
}
