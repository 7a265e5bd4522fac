//! Asks a job's nodes how it stands, and answers their questions.
//!
//! A late rank's node does not know which group waits for it. So a first round finds the groups
//! worth a look, and a second has every node report on those.

use std::{cmp::Reverse, collections::HashSet, sync::Arc, time::Duration};

use dashmap::DashMap;
use muster_api::{
    GroupId, Node,
    link::{Inquiry, Lead, Question, Report, control::Message, inquiry::Part},
    v1::{JobStatus, Traffic},
};
use muster_engine::MAX_PAYLOAD;
use prost::Message as _;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use super::{merge::merge, trace::Tracer};
use crate::{
    job::{Job, JobLog},
    lane::{Lanes, MOST_GROUPS},
    net::transport::{Meters, PeerId},
};

/// How long a node has to answer in each round.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// The groups that most deserve a look, each once.
fn best(mut leads: Vec<Lead>) -> Vec<Lead> {
    leads.sort_unstable_by_key(|lead| Reverse((lead.pending, lead.waited_ms)));
    let mut seen = HashSet::new();
    leads.into_iter().filter(|lead| seen.insert(lead.group)).take(MOST_GROUPS).collect()
}

pub(crate) struct Queries {
    lanes: Lanes,
    log: Arc<JobLog>,
    meters: Arc<Meters>,
    pub(crate) tracer: Arc<Tracer>,
    /// Where each answer goes, by its question's ticket.
    waiting: DashMap<u64, oneshot::Sender<Report>>,
}

impl Queries {
    pub(crate) fn new(lanes: Lanes, log: Arc<JobLog>, meters: Arc<Meters>) -> Arc<Self> {
        Arc::new(Queries { tracer: Tracer::new(lanes.clone()), lanes, log, meters, waiting: DashMap::new() })
    }

    /// What this daemon, at `address`, has lately sent to the others.
    pub(crate) fn traffic(&self, address: &str) -> impl Iterator<Item = Traffic> {
        self.meters.traffic().into_iter().map(move |traffic| Traffic { node: address.to_owned(), ..traffic })
    }

    fn tell(&self, to: PeerId, part: Part) {
        self.lanes.tell(to, Message::Inquiry(Inquiry { part: Some(part) }));
    }

    pub(crate) fn hear(self: &Arc<Self>, from: PeerId, inquiry: Inquiry) {
        match inquiry.part {
            Some(Part::Question(question)) => {
                let queries = self.clone();
                tokio::spawn(async move { queries.tell(from, Part::Report(queries.answer(question).await)) });
            }
            Some(Part::Report(report)) => {
                if let Some((_, asker)) = self.waiting.remove(&report.ticket) {
                    // The asker may have given up.
                    let _ = asker.send(report);
                }
            }
            Some(Part::Failed(failed)) => _ = self.log.failed(failed.job, failed.status.unwrap_or_default()),
            Some(part) => self.tracer.hear(Some(from), part),
            None => {}
        }
    }

    async fn answer(&self, Question { ticket, job, mut groups }: Question) -> Report {
        groups.truncate(MOST_GROUPS);
        let mut report = Report { ticket, ..Report::default() };
        let parts =
            self.lanes.call_each(move |lane| lane.job(GroupId(job)).map(|job| job.groups.report(&groups))).await;
        for part in parts.unwrap_or_default().into_iter().flatten() {
            report.leads.extend(part.leads);
            report.groups.extend(part.groups);
            report.ranks.extend(part.ranks);
        }
        let running = self.lanes.call(0, move |lane| lane.jobs().into_iter().find(|it| it.id.0 == job)).await;
        if let Ok(Some(job)) = running {
            let addresses = job.address_texts();
            let peers: HashSet<_> = addresses.iter().collect();
            report.traffic = self.traffic(&addresses[job.here.index()]).filter(|it| peers.contains(&it.peer)).collect();
        }
        report.leads = best(report.leads);
        // A message that fits no frame would cost the link.
        while report.encoded_len() > MAX_PAYLOAD / 2 && report.groups.pop().is_some() {}
        report
    }

    /// Returns the reports of those of `nodes` that answer in time.
    async fn ask(&self, job: &Job, nodes: &[Node], groups: Vec<u64>) -> Vec<(Node, Report)> {
        let question = |ticket| Question { ticket, job: job.id.0, groups: groups.clone() };
        let mut awaited = Vec::new();
        for &node in nodes.iter().filter(|&&node| node != job.here) {
            let Some(address) = job.reachable(node) else { continue };
            let (ticket, (asker, report)) = (rand::random(), oneshot::channel());
            self.waiting.insert(ticket, asker);
            self.tell(address, Part::Question(question(ticket)));
            awaited.push((node, report));
        }
        let mut reports = vec![(job.here, self.answer(question(0)).await)];
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        for (node, report) in awaited {
            reports.extend(timeout_at(deadline, report).await.into_iter().flatten().map(|report| (node, report)));
        }
        self.waiting.retain(|_, asker| !asker.is_closed());
        reports
    }

    /// Describes a running job, as all its nodes see it.
    pub(crate) async fn status(&self, job: &Job) -> JobStatus {
        let nodes: Vec<Node> = (0..job.addresses.len() as u32).map(Node).collect();
        let mut reports = self.ask(job, &nodes, Vec::new()).await;
        let leads = best(reports.iter().flat_map(|(_, report)| report.leads.clone()).collect());
        if !leads.is_empty() {
            let answering: Vec<Node> = reports.iter().map(|&(node, _)| node).collect();
            reports = self.ask(job, &answering, leads.iter().map(|lead| lead.group).collect()).await;
        }
        merge(job.status(), &job.nodes, &job.addresses, reports)
    }
}
