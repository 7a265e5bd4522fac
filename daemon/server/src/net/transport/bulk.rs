//! Sends large frames one way over a probe's connection, to see whether they arrive, and how fast.

use std::io;
use std::time::{Duration, Instant};

use prost::Message;
use prost::bytes::Bytes;
use tokio::time::timeout;

use super::stream::Stream;

/// It fills a jumbo frame, and so a path that drops full packets lets none of it through.
static FILLING: [u8; 16_000] = [0; 16_000];
/// The sender stops after this time or so many frames, and the receiver when its queues should long be empty.
const SENDING: Duration = Duration::from_millis(200);
const MOST_FRAMES: usize = 4096;
pub(super) const RECEIVING: Duration = Duration::from_secs(2);

/// The last one is empty.
#[derive(Clone, PartialEq, Message)]
struct Frame {
    #[prost(bytes = "bytes", tag = "1")]
    filling: Bytes,
}

#[derive(Clone, PartialEq, Message)]
struct Arrived {
    #[prost(uint64, tag = "1")]
    rate: u64,
}

/// Returns the bytes a second that the other end has received, which is zero if no frame has arrived.
pub(super) async fn send(mut stream: Stream) -> io::Result<u64> {
    let (start, frame) = (Instant::now(), Frame { filling: Bytes::from_static(&FILLING) });
    let sending = async {
        for _ in (0..MOST_FRAMES).take_while(|_| start.elapsed() < SENDING) {
            stream.send(&frame).await?;
            // A lane shares this thread.
            tokio::task::yield_now().await;
        }
        stream.send(&Frame::default()).await
    };
    timeout(RECEIVING, sending).await.unwrap_or(Ok(()))?;
    Ok(timeout(RECEIVING, stream.receive::<Arrived>()).await??.rate)
}

/// The other end of [`send`], with the same result.
pub(super) async fn receive(mut stream: Stream) -> io::Result<u64> {
    let mut arrivals = vec![Instant::now()];
    let receiving = async {
        while !stream.receive::<Frame>().await?.filling.is_empty() && arrivals.len() <= MOST_FRAMES {
            arrivals.push(Instant::now());
            tokio::task::yield_now().await;
        }
        io::Result::Ok(())
    };
    let outcome = timeout(RECEIVING, receiving).await;
    // The first half has passed slow start, and has used up any shaper's burst.
    let later = &arrivals[(arrivals.len() - 1) / 2..];
    let time = (later[later.len() - 1] - later[0]).as_secs_f64();
    let rate = (((later.len() - 1) * FILLING.len()) as f64 / time.max(1e-6)) as u64;
    outcome.unwrap_or(Ok(()))?;
    // The sender may be beyond reach by now, and the rate is known all the same.
    let _ = timeout(RECEIVING / 3, stream.send_last(&Arrived { rate })).await;
    Ok(rate)
}
