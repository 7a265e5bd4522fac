//! A lane's last work: it tells the other nodes of its jobs that it stops, so that they can go on without it.

use std::{
    future::poll_fn,
    task::Poll,
    time::{Duration, Instant},
};

use muster_api::link::{Notice, control::Message, notice::News};
use rustc_hash::FxHashSet;
use tokio::{sync::Barrier, time::timeout};

use super::jobs::Jobs;
use crate::net::link::{Change, Event, Links};

/// How long a node that does not answer delays the stop. It then finds this one missing, as after a crash.
const LONGEST_WAIT: Duration = Duration::from_millis(500);

/// The ranks hear nothing more, and so find their daemon lost. `all` of the daemon's lanes end together, since the
/// first drives sockets that the others use.
pub(super) async fn announce(jobs: &mut Jobs, links: &mut Links, all: &Barrier) {
    let mut awaited = FxHashSet::default();
    jobs.each(|job| awaited.extend(job.stop(links).into_iter().map(|peer| (peer, job.groups.job.id.0))));
    let answered = poll_fn(|context| {
        let heard = links.read(Instant::now(), |from, event| {
            if let Event::Control(Message::Notice(Notice { job, news: Some(news), .. })) = event
                && matches!(news, News::Unknown(_) | News::Retired(_))
            {
                awaited.remove(&(from, job));
            }
        });
        if heard | links.write(|_, _| ()) {
            context.waker().wake_by_ref();
        }
        while let Some(change) = links.next_change() {
            if let Change::Lost(lost, _) = change {
                awaited.retain(|&(peer, _)| peer != lost);
            }
        }
        if awaited.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    });
    let _late = timeout(LONGEST_WAIT, answered).await;
    let _late = timeout(LONGEST_WAIT, all.wait()).await;
}
