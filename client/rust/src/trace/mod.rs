//! A rank's part in the job's trace: it records its calls in shared memory, where its daemon reads them.

mod file;

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault},
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::atomic::Ordering::Relaxed,
};

use muster_api::{
    ANY, Error, ErrorKind, GroupId, Kind, Rank, Received, Result, Signature,
    v1::{self, shm_request::Request},
};
use muster_shm::trace::{Call, CallLog, epoch};
use parking_lot::Mutex;
use rustc_hash::FxHasher;

use crate::{
    errors::tell_user,
    path::member::Member,
    session::{options::Options, shm_socket::ShmSocket},
};

/// The calls that a job keeps from each end of its run unless told otherwise, and the limits of one rank's share.
const JOB_CALLS: u64 = 1 << 16;
const RANK_CALLS: (u64, u64) = (64, 1 << 14);
/// The most combinations of group, peers and tag whose messages are counted at a time.
const MOST_CHANNELS: usize = 1 << 16;

pub(crate) struct Recorder {
    log: CallLog,
    socket: ShmSocket,
    /// How many messages each channel has had. Its two ends count alike, which pairs a send with its receive.
    messages: Mutex<HashMap<(GroupId, Kind, Rank, u32), u64>>,
    /// On the rank that has opened the file.
    path: Option<PathBuf>,
}

impl Recorder {
    pub(crate) fn start(options: &Options, path: &Path, joined: &v1::JoinReply) -> Result<Recorder> {
        let unwritable = |cause| Error::invalid("MUSTER_TRACE", format!("cannot write {path:?}: {cause}"));
        let (file, name) = (joined.rank == 0).then(|| file::create(path)).transpose().map_err(unwritable)?.unzip();
        let share = (JOB_CALLS / (joined.nodes.len() as u64).next_power_of_two()).clamp(RANK_CALLS.0, RANK_CALLS.1);
        let (log, fd) = CallLog::create(options.trace_calls.unwrap_or(share))?;
        let socket = ShmSocket::connect(&options.socket)?;
        let request = Request::Trace(v1::StartTrace { session: joined.session, epoch_ns: epoch() });
        let (mut fds, _) = socket.exchange(request, &[fd.as_fd()]).map_err(|error| error.context("MUSTER_TRACE"))?;
        if let Some(file) = file {
            let stream = fds.pop().ok_or_else(|| Error::system("receive the trace", "too many files are open"))?;
            let started = file::start_writer(stream, file);
            started.map_err(|cause| Error::system("run /bin/sh and cat, which MUSTER_TRACE needs", cause))?;
        }
        if let Some(name) = name.as_ref().filter(|&name| name != path) {
            tell_user(format_args!("{path:?} has another job's trace, so this one goes to {name:?}"));
        }
        Ok(Recorder { log, socket, messages: Mutex::default(), path: name })
    }

    /// Numbers a message, unless it is not yet known which one a receive will take.
    fn number_message(&self, member: &Member, &Signature { kind, root: peer, tag, .. }: &Signature) -> u64 {
        if peer.0 >= member.position.size || tag == ANY {
            return 0;
        }
        let (own, mut messages) = (member.position.rank, self.messages.lock());
        if messages.len() >= MOST_CHANNELS {
            messages.clear();
        }
        let count = messages.entry((member.id, kind, peer, tag)).or_default();
        *count += 1;
        let ends = if kind == Kind::Send { (own, peer) } else { (peer, own) };
        BuildHasherDefault::<FxHasher>::new().hash_one((ends, tag, *count)) | 1 << 63
    }

    pub(crate) fn begin(&self, member: &Member, signature: &Signature, mut flags: u32) -> Call {
        let (kind, position) = (signature.kind, member.position);
        let (mut operation, mut callers) = (member.traced.load(Relaxed) + 1, position.size);
        if kind.is_collective() {
            member.traced.store(operation, Relaxed);
            flags |= if position.one_node { Call::BOARD } else { 0 };
            flags |= if kind.has_root() && signature.root == position.rank { Call::ROOT } else { 0 };
        } else {
            (operation, callers) = (self.number_message(member, signature), 2);
        }
        let mut call =
            Call { group: member.id.0, operation, what: signature.to_words(), flags, callers, ..Call::default() };
        self.log.begin(&mut call);
        call
    }

    pub(crate) fn end(&self, member: &Member, mut call: Call, outcome: &Result<Received>) {
        match outcome {
            Ok(received) if call.operation == 0 => {
                if let Some(mut signature) = Signature::from_words(call.what) {
                    (signature.root, signature.tag) = (Rank(received.source), received.tag);
                    (call.operation, call.what) = (self.number_message(member, &signature), signature.to_words());
                }
            }
            Ok(_) => {}
            Err(error) => {
                call.flags |= Call::FAILED;
                // A call that met a limit is to be made again, as the same operation.
                if error.kind() == ErrorKind::Limit && member.traced.load(Relaxed) == call.operation {
                    member.traced.fetch_sub(1, Relaxed);
                }
            }
        }
        self.log.end(call.serial, Some(&call));
    }

    /// Records a call that is no operation of Muster's, by the start of its name, and returns its serial.
    pub(crate) fn begin_named(&self, name: &[u8]) -> u64 {
        let mut call = Call { flags: Call::NAMED, ..Call::default() };
        bytemuck::bytes_of_mut(&mut call.what).iter_mut().zip(name).for_each(|(place, &byte)| *place = byte);
        self.log.begin(&mut call);
        call.serial
    }

    pub(crate) fn end_named(&self, serial: u64) {
        self.log.end(serial, None);
    }

    /// Waits until the rank's calls have been collected, and then for a moment in which the other ranks usually end too.
    /// So the file is whole by the time that a launcher clears up.
    pub(crate) fn finish(&self) {
        if let (Err(error), Some(path)) = (self.socket.await_last_reply(), &self.path) {
            tell_user(format_args!("the trace in {path:?} is cut short: {error}"));
        }
    }
}
