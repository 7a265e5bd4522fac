//! A connection that only asks who is there, and never becomes a link.

use std::net::SocketAddr;
use std::sync::Arc;

use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::{Failure, Incoming, Network, Preamble, Stream};
use crate::config::Transport;

/// The lane that a visitor names.
pub(super) const LANE: u32 = u32::MAX;

#[derive(Clone, PartialEq, Message)]
struct Question {
    /// An address for the host to visit in its turn, if not empty.
    #[prost(string, tag = "1")]
    call_back: String,
}

/// What a daemon says of itself.
#[derive(Clone, PartialEq, Message)]
pub struct Card {
    /// Drawn anew at each start.
    #[prost(fixed64, tag = "1")]
    pub identity: u64,
    /// What it advertises.
    #[prost(string, tag = "2")]
    pub address: String,
    #[prost(string, tag = "3")]
    pub release: String,
    /// Whom it met at the address that it was asked to call back, or else why it met nobody.
    #[prost(fixed64, optional, tag = "4")]
    pub met: Option<u64>,
    #[prost(string, tag = "5")]
    pub failure: String,
}

async fn say(stream: &mut Stream, message: &impl Message) -> Result<(), Failure> {
    let length = u16::try_from(message.encoded_len()).map_err(Failure::broken)?;
    stream.write_all(&[&length.to_be_bytes()[..], &message.encode_to_vec()].concat()).await?;
    Ok(stream.flush().await?)
}

async fn hear<M: Message + Default>(stream: &mut Stream) -> Result<M, Failure> {
    let mut bytes = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut bytes).await?;
    M::decode(&bytes[..]).map_err(Failure::broken)
}

impl Network {
    /// Tells this run of the daemon from every other in a [`Card`].
    pub fn identity(&self) -> u64 {
        self.identity
    }

    /// Asks the daemon at `peer` for its card, and to visit `call_back` first, in the same way.
    pub async fn visit(&self, peer: SocketAddr, by: Transport, call_back: Option<SocketAddr>) -> Result<Card, Failure> {
        let question = Question { call_back: call_back.map(|address| address.to_string()).unwrap_or_default() };
        let visit = async {
            let mut stream = self.connect(peer, by, Preamble { lane: LANE, ..self.own }).await?;
            say(&mut stream, &question).await?;
            hear(&mut stream).await
        };
        let limit = self.timeout * if call_back.is_some() { 3 } else { 1 };
        timeout(limit, visit).await.unwrap_or_else(|_| Err(Failure::Broken(format!("no answer within {limit:?}"))))
    }

    pub(super) async fn receive(self: Arc<Self>, visitor: Incoming) {
        let answer = async {
            let mut stream = visitor.establish().await.map_err(Failure::broken)?;
            let question: Question = hear(&mut stream).await?;
            let (address, release) = (self.address.to_string(), env!("CARGO_PKG_VERSION").to_owned());
            let mut card = Card { identity: self.identity, address, release, ..Card::default() };
            if let Ok(address) = question.call_back.parse() {
                let by = if matches!(stream, Stream::Quic(_)) { Transport::Quic } else { Transport::Tcp };
                match self.visit(address, by, None).await {
                    Ok(theirs) => card.met = Some(theirs.identity),
                    Err(failure) => card.failure = failure.explain(address).0,
                }
            }
            say(&mut stream, &card).await?;
            // Closing first could discard the card.
            let _ = stream.read_u8().await;
            Ok::<_, Failure>(())
        };
        if let Ok(Err(failure)) = timeout(4 * self.timeout, answer).await {
            tracing::debug!("a visit broke off: {failure:?}");
        }
    }
}
