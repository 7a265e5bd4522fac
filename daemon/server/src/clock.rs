//! Time limits that leave out the time in which the daemon was stopped.

use std::{pin::pin, time::Duration};

use tokio::time::error::Elapsed;

/// A stop costs a limit at most this much.
const SLICE: Duration = Duration::from_millis(250);

/// As [`tokio::time::timeout`].
pub(crate) async fn timeout<T>(mut limit: Duration, future: impl Future<Output = T>) -> Result<T, Elapsed> {
    let mut future = pin!(future);
    loop {
        match tokio::time::timeout(limit.min(SLICE), &mut future).await {
            Err(_) if limit > SLICE => limit -= SLICE,
            outcome => return outcome,
        }
    }
}
