//! Which end at the other daemon a link's end belongs with, and which of their calls stands.
//!
//! Each end has a random number and a secret, which it tells in every hello. So the first connection is no different
//! from a later one, and a handshake that breaks off at any point can simply be made again.

use muster_api::link::{Hello, hello::Answer};
use muster_wire::{Keys, SECRET_LEN};

use crate::config::Transport;

/// The other end.
struct Partner {
    number: u64,
    /// The last hello that was taken from it.
    round: u64,
    /// Records on QUIC are not sealed, so a link must keep to the transport that it began on.
    transport: Transport,
}

pub(super) struct Pairing {
    number: u64,
    /// Seals what this end sends.
    secret: [u8; SECRET_LEN],
    /// How many hellos this end has said.
    round: u64,
    partner: Option<Partner>,
}

/// What to do with a call.
#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    Accept,
    TurnDown(Answer),
    /// It is from a new end, so the partner is probably gone. Only a call to the partner can tell.
    Verify,
}

impl Pairing {
    pub(super) fn new() -> Pairing {
        Pairing { number: rand::random::<u64>().max(1), secret: rand::random(), round: 0, partner: None }
    }

    pub(super) fn transport(&self) -> Option<Transport> {
        self.partner.as_ref().map(|partner| partner.transport)
    }

    /// The numbers of this end and of the other, once they are paired.
    pub(super) fn ends(&self) -> Option<(u64, u64)> {
        self.partner.as_ref().map(|partner| (self.number, partner.number))
    }

    /// This end's next hello, without its daemon's name.
    pub(super) fn hello(&mut self, opened: u64) -> Hello {
        self.round += 1;
        let partner = self.partner.as_ref().map_or(0, |partner| partner.number);
        // An end that has sent a record has heard the secret.
        let secret = if opened == 0 { self.secret.to_vec() } else { Vec::new() };
        Hello { end: self.number, partner, round: self.round, opened, secret: secret.into(), ..Hello::default() }
    }

    /// Judges the hello of a call, or of an answer.
    pub(super) fn judge(&self, hello: &Hello, transport: Transport) -> Decision {
        match &self.partner {
            _ if hello.partner != 0 && hello.partner != self.number => Decision::TurnDown(Answer::Unknown),
            None if hello.secret.len() != SECRET_LEN => Decision::TurnDown(Answer::Unknown),
            Some(partner) if partner.number != hello.end => Decision::Verify,
            // An old hello tells an old position.
            Some(partner) if partner.round >= hello.round || partner.transport != transport => {
                Decision::TurnDown(Answer::Surplus)
            }
            _ => Decision::Accept,
        }
    }

    /// Takes a hello that was judged acceptable. The first gives the link's keys.
    pub(super) fn accept(&mut self, hello: &Hello, transport: Transport) -> Option<Keys> {
        let known = self.partner.replace(Partner { number: hello.end, round: hello.round, transport }).is_some();
        Some(Keys { send: self.secret, receive: hello.secret[..].try_into().ok().filter(|_| !known)? })
    }
}

#[cfg(test)]
mod tests {
    use super::{Decision::*, Transport::*, *};

    #[test]
    fn only_the_newest_hello_of_the_partner_on_the_first_transport_is_accepted() {
        let [mut a, mut b, mut stranger] = [(); 3].map(|()| Pairing::new());
        let [overtaken, first] = [(); 2].map(|()| a.hello(0));
        assert_eq!(b.judge(&first, Tcp), Accept);
        let (at_b, answer) = (b.accept(&first, Tcp).unwrap(), b.hello(0));
        assert_eq!(stranger.judge(&answer, Tcp), TurnDown(Answer::Unknown));

        // The answer is lost, so the caller begins again.
        let again = a.hello(0);
        assert_eq!([Quic, Tcp].map(|by| b.judge(&again, by)), [TurnDown(Answer::Surplus), Accept]);
        assert!(b.accept(&again, Tcp).is_none());
        let at_a = a.accept(&b.hello(0), Tcp).unwrap();
        assert!((at_a.send, at_a.receive) == (at_b.receive, at_b.send) && at_a.send != at_b.send);

        assert_eq!(b.judge(&overtaken, Tcp), TurnDown(Answer::Surplus));
        assert_eq!(b.judge(&stranger.hello(0), Tcp), Verify);
        assert!(a.hello(1).secret.is_empty());
    }
}
