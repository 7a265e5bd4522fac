//! The memory that a rank shares with the others of its node, each piece mapped once for all groups.

use std::{collections::HashMap, sync::Arc};

use muster_api::{
    GroupId, Result,
    v1::{self, shm_request::Request},
};
use muster_shm::{Mapping, Record};
use parking_lot::Mutex;

use crate::session::shm_socket::ShmSocket;

#[derive(Default)]
pub(crate) struct Neighbours {
    /// Segments of their arenas, by their memories' ids and their numbers.
    segments: Mutex<HashMap<(u32, u32), Arc<Mapping>>>,
    /// The tables of the job's records, by their numbers.
    tables: Mutex<HashMap<u32, Arc<Mapping>>>,
}

impl Neighbours {
    pub(crate) fn segment(&self, socket: &ShmSocket, memory: u32, segment: u32) -> Result<Arc<Mapping>> {
        let mut known = self.segments.lock();
        if let Some(mapping) = known.get(&(memory, segment)) {
            return Ok(mapping.clone());
        }
        known.retain(|_, mapping| !mapping.is_released());
        let fd = socket.fetch(Request::Segment(v1::FetchSegment { memory, segment }))?;
        let mapping = Arc::new(Mapping::open(&fd, false)?.numbered(segment));
        Ok(known.entry((memory, segment)).or_insert(mapping).clone())
    }

    /// The record of `group`, which has this `index` in a job with so many `ranks` on this node.
    pub(super) fn record(&self, socket: &ShmSocket, group: GroupId, index: u32, ranks: u32) -> Result<Record> {
        let (mut known, number) = (self.tables.lock(), Record::table(index));
        let table = match known.get(&number) {
            Some(table) => table.clone(),
            None => Arc::new(Mapping::open(&socket.fetch(Request::Records(number))?, true)?),
        };
        Record::open(known.entry(number).or_insert(table).clone(), ranks, index, group)
    }
}
