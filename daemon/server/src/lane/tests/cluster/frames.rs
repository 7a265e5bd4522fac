//! Carries whole frames between the lanes, in a script that has no troubles.

use std::{mem, time::Duration};

use muster_api::link::control::Message;
use rand::prelude::*;

use super::{Cluster, Event};
use crate::{
    lane::tests::{
        link::{Carried, Queued},
        node::{JOB, address},
    },
    net::link,
};

impl Cluster<'_> {
    pub(super) fn send(&mut self, from: usize, to: usize, item: Queued, urgent: bool) {
        if self.hosts[to].dead {
            return self.soon(2000, Event::Notice(from, to));
        }
        let link = &mut self.links[from][to];
        link.push(item, urgent);
        if let (slowness, false) = (link.slowness, mem::replace(&mut link.writing, true)) {
            self.soon(slowness, Event::Write(from, to));
        }
    }

    pub(super) fn write(&mut self, from: usize, to: usize) {
        let link = &mut self.links[from][to];
        let Some((carried, receipt)) = link.take(&self.pool).filter(|_| !self.hosts[from].dead) else {
            link.writing = false;
            return;
        };
        let latency = Duration::from_micros(self.random.random_range(0..=link.slowness));
        link.last_arrival = link.last_arrival.max(self.now + latency);
        let (arrival, slowness) = (link.last_arrival, link.slowness);
        self.at(arrival, Event::Arrive(from, to, carried));
        self.soon(slowness, Event::Write(from, to));
        if let Some(receipt) = receipt {
            self.with(from, |jobs, now| jobs.deliver(now, address(to), link::Event::Sent(JOB.0, receipt)));
        }
    }

    pub(super) fn arrive(&mut self, from: usize, to: usize, carried: Carried) {
        let event = match carried {
            Carried::Notice(notice) => {
                self.trace(|| format!("{from} -> {to}: {notice:?}"));
                link::Event::Control(Message::Notice(notice))
            }
            Carried::Frame(header, payload) => {
                self.trace(|| format!("{from} -> {to}: {:?} of {}, {header:?}", header.kind(), header.payload_len()));
                self.report.payloads.push((self.now, to, header.payload_len() as u64));
                link::Event::Frame(header, payload)
            }
        };
        if !self.hosts[to].dead {
            self.with(to, |jobs, now| jobs.deliver(now, address(from), event));
        }
    }
}
