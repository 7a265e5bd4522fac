//! Turns all ranks' calls into events of the Chrome trace format, in which each rank is a process.
//!
//! A call has waited for others until the last of them came, and has moved data from then on. Calls are written a round
//! after they were collected, by when every rank has told of each call that it began before they ended.

use std::{
    collections::{BTreeMap, HashMap, hash_map::Entry},
    fmt::{self, Write},
    mem,
};

use muster_api::{Kind, Signature, link::TracedCalls};
use muster_shm::trace::Call;
use rustc_hash::FxHashMap;

use super::clock::Clock;

/// Calls that overlap need tracks of their own. A rank has so many for blocking calls, and as many for the others.
const MOST_TRACKS: usize = 256;
/// A blocking call that lasts this many nanoseconds is marked at once, in case that its end is never written.
const LONG: i64 = 2_000_000_000;

/// A call, with its times on the job's clock.
struct Placed {
    rank: u32,
    call: Call,
    start: i64,
    end: i64,
}

struct Arrival {
    time: i64,
    is_root: bool,
    is_written: bool,
}

#[derive(Default)]
pub(super) struct RankState {
    pub(super) is_traced: bool,
    pub(super) has_ended: bool,
    /// Its last call's start.
    latest: i64,
    /// Where each track's last call ends, on the node's clock and on the job's. Blocking calls come first.
    tracks: [Vec<(u64, i64)>; 2],
}

pub(super) struct Timeline {
    /// Events that are still to be sent. Each begins with a comma and a new line.
    pub(super) text: String,
    pub(super) ranks: Vec<RankState>,
    origin: i64,
    /// By group and operation, and then by rank, for as long as any of the calls is unwritten.
    arrivals: FxHashMap<(u64, u64), BTreeMap<u32, Arrival>>,
    /// Calls that have not ended, by rank and serial, and whether they have been marked as long.
    open: HashMap<(u32, u64), (Placed, bool)>,
    collected: Vec<Placed>,
    due: Vec<Placed>,
    /// From here on some calls are missing, so a call is split only if all the others of its operation are known.
    pub(super) whole_until: i64,
}

/// Nanoseconds, shown as microseconds.
struct Micros(i64);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0.max(0) / 1000, self.0.max(0) % 1000)
    }
}

fn signature(call: &Call) -> Option<Signature> {
    Signature::from_words(call.what).filter(|_| call.flags & Call::NAMED == 0)
}

/// It needs no escaping.
fn name(call: &Call) -> String {
    let letters = bytemuck::bytes_of(&call.what).iter().take_while(|&&byte| byte != 0);
    let plain = |&byte: &u8| if byte.is_ascii_alphanumeric() || byte == b' ' { byte.into() } else { '_' };
    signature(call).map_or_else(|| letters.map(plain).collect(), |signature| signature.kind.to_string())
}

/// Perfetto takes 0 for the idle thread, and wants no number in two processes.
fn thread(rank: u32, family: usize, track: usize) -> usize {
    (2 * rank as usize + family) * MOST_TRACKS + track + 1
}

impl Timeline {
    pub(super) fn new(size: usize, origin: i64) -> Timeline {
        let (ranks, (text, arrivals, open, collected, due)) =
            ((0..size).map(|_| RankState::default()), Default::default());
        Timeline { text, ranks: ranks.collect(), origin, arrivals, open, collected, due, whole_until: i64::MAX }
    }

    fn write(&mut self, event: impl fmt::Display) {
        // Writing to a string cannot fail.
        let _ = write!(self.text, ",\n{event}");
    }

    /// Gives a rank its name and its place.
    pub(super) fn introduce(&mut self, rank: u32) {
        let head = format!(r#"{{"ph":"M","pid":{rank},"name":"#);
        self.write(format_args!(r#"{head}"process_name","args":{{"name":"rank {rank}"}}}}"#));
        self.write(format_args!(r#"{head}"process_sort_index","args":{{"sort_index":{rank}}}}}"#));
    }

    /// Shows any text beside a rank's name.
    pub(super) fn label(&mut self, rank: u32, text: &str) {
        let escape = |unit| match char::from_u32(u32::from(unit)) {
            Some(letter @ ' '..='~') if !matches!(letter, '"' | '\\') => letter.to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        let text: String = text.encode_utf16().map(escape).collect();
        self.write(format_args!(r#"{{"ph":"M","pid":{rank},"name":"process_labels","args":{{"labels":"{text}"}}}}"#));
    }

    fn mark(&mut self, rank: u32, time: i64, text: &str) {
        let (ts, tid) = (Micros(time), thread(rank, 0, 0));
        self.write(format_args!(r#"{{"ph":"i","s":"t","name":"{text}","pid":{rank},"tid":{tid},"ts":{ts}}}"#));
    }

    /// Takes calls that are timed by `clock`, of a rank that exists.
    pub(super) fn add(&mut self, traced: &TracedCalls, clock: &Clock) {
        let (rank, origin) = (traced.rank, self.origin);
        let place = |time| clock.convert(time).saturating_sub(origin).max(0);
        if traced.skipped > 0 {
            let text = format!("{} calls are left out here: see MUSTER_TRACE_CALLS", traced.skipped);
            self.mark(rank, self.ranks[rank as usize].latest, &text);
        }
        let state = &mut self.ranks[rank as usize];
        (state.is_traced, state.has_ended) = (true, traced.has_ended);
        for call in traced.calls.chunks_exact(size_of::<Call>()).map(bytemuck::pod_read_unaligned::<Call>) {
            let placed = Placed { rank, call, start: place(call.start), end: place(call.end) };
            state.latest = state.latest.max(placed.start);
            if call.operation != 0 {
                let arrival = Arrival { time: placed.start, is_root: call.flags & Call::ROOT != 0, is_written: false };
                self.arrivals.entry((call.group, call.operation)).or_default().insert(rank, arrival);
            }
            if call.end == 0 {
                self.open.insert((rank, call.serial), (placed, false));
            } else {
                self.open.remove(&(rank, call.serial));
                self.collected.push(placed);
            }
        }
        if traced.is_full {
            self.whole_until = self.whole_until.min(state.latest);
        }
    }

    /// Every node has answered, or has had its time. After the `last` round all calls are due, ended or not.
    pub(super) fn end_round(&mut self, now: i64, is_last: bool) {
        let now = now.saturating_sub(self.origin);
        let mut long = Vec::new();
        for (placed, is_marked) in self.open.values_mut() {
            if placed.call.flags & Call::POSTED == 0 && now - placed.start > LONG && !mem::replace(is_marked, true) {
                long.push((placed.rank, format!("still in {}", name(&placed.call))));
            }
        }
        long.into_iter().for_each(|(rank, text)| self.mark(rank, now, &text));
        if is_last {
            for (_, (mut placed, _)) in self.open.drain() {
                (placed.end, placed.call.end, placed.call.flags) =
                    (now, u64::MAX, placed.call.flags | Call::UNFINISHED);
                self.collected.push(placed);
            }
            self.due.append(&mut self.collected);
        }
        self.due.sort_unstable_by_key(|placed| std::cmp::Reverse((placed.call.start, placed.call.serial)));
    }

    /// Writes the next call that is due. If there is none it returns false, and this round's calls become due.
    pub(super) fn write_next(&mut self) -> bool {
        let Some(mut placed) = self.due.pop() else {
            mem::swap(&mut self.due, &mut self.collected);
            return false;
        };
        let (tid, waited) = (self.find_track(&mut placed), self.waited(&placed));
        let Placed { rank, call, start, end } = placed;
        let mut slice = |name: &str, category: &str, start: i64, end: i64, args: fmt::Arguments| {
            let (ts, dur) = (Micros(start), Micros(end - start));
            self.write(format_args!(
                r#"{{"ph":"X","name":"{name}","cat":"{category}","pid":{rank},"tid":{tid},"ts":{ts},"dur":{dur}{args}}}"#
            ));
        };
        let pick = |choices: [(u32, &'static str); 2], other| {
            choices.into_iter().find(|(flag, _)| call.flags & flag != 0).map_or(other, |(_, text)| text)
        };
        let outcome = pick([(Call::FAILED, r#","failed":true"#), (Call::UNFINISHED, r#","unfinished":true"#)], "");
        let Some(signature) = signature(&call) else {
            slice(
                &name(&call),
                "other",
                start,
                end,
                format_args!(r#","args":{{{}}}"#, outcome.trim_start_matches(',')),
            );
            return true;
        };
        let (path, group) = (pick([(Call::BOARD, "board"), (Call::DIRECT, "direct")], "daemon"), call.group);
        let sequence =
            signature.kind.is_collective().then(|| format!(r#","sequence":{}"#, call.operation.wrapping_sub(1)));
        let sequence = sequence.unwrap_or_default();
        let args = format!(r#""call":"{signature}","group":"{group:016x}","path":"{path}"{sequence}{outcome}"#);
        slice(signature.kind.into(), "call", start, end, format_args!(r#","args":{{{args}}}"#));
        match waited {
            Some((until, Some(last))) => {
                slice("waiting", "wait", start, until, format_args!(r#","args":{{"for rank":{last}}}"#))
            }
            Some((until, None)) if until > start => slice("waiting", "wait", start, until, format_args!("")),
            _ => {}
        }
        if let Some((until, _)) = waited.filter(|&(until, _)| until < end) {
            slice("moving data", "data", until, end, format_args!(""));
        }
        true
    }

    /// Finds the call a thread on which it overlaps no other.
    fn find_track(&mut self, placed: &mut Placed) -> usize {
        let (rank, family) = (placed.rank, usize::from(placed.call.flags & Call::POSTED != 0));
        let tracks = &mut self.ranks[rank as usize].tracks[family];
        let free = tracks.iter().position(|&(end, _)| end <= placed.call.start);
        let track = free.unwrap_or(tracks.len().min(MOST_TRACKS - 1));
        // A new estimate of the node's clock may have moved the call.
        placed.start = placed.start.max(free.map_or(0, |track| tracks[track].1));
        placed.end = placed.end.max(placed.start);
        let (tid, end) = (thread(rank, family, track), (placed.call.end, placed.end));
        if let Some(known) = tracks.get_mut(track) {
            *known = end;
        } else {
            tracks.push(end);
            let name = format!("rank {rank}{}", [["", ", other threads"], [", non-blocking"; 2]][family][track.min(1)]);
            self.write(format_args!(
                r#"{{"ph":"M","pid":{rank},"tid":{tid},"name":"thread_name","args":{{"name":"{name}"}}}}"#
            ));
        }
        tid
    }

    /// Until when a call has waited and for whom, if that can be told.
    fn waited(&mut self, &Placed { rank, ref call, start, end }: &Placed) -> Option<(i64, Option<u32>)> {
        let (kind, is_cut) = (signature(call)?.kind, call.flags & (Call::FAILED | Call::UNFINISHED) != 0);
        let Entry::Occupied(mut entry) = self.arrivals.entry((call.group, call.operation)) else {
            return is_cut.then_some((end, None));
        };
        let needs_only_root =
            matches!(kind, Kind::Broadcast | Kind::Scatter | Kind::Scatterv) && call.flags & Call::ROOT == 0;
        let needed = || entry.get().iter().filter(|(_, arrival)| arrival.is_root || !needs_only_root);
        let are_all_known = needed().count() >= if needs_only_root { 1 } else { call.callers as usize };
        // Where all must have come, one that seems to come after the end shows only the error of the clocks.
        let latest = if kind.waits_for_all() || kind == Kind::Recv || needs_only_root { i64::MAX } else { end };
        let others =
            needed().filter(|&(&other, arrival)| other != rank && arrival.time > start && arrival.time <= latest);
        let last = others.map(|(&other, arrival)| (arrival.time.min(end), arrival.time, other)).max();
        entry.get_mut().entry(rank).and_modify(|arrival| arrival.is_written = true);
        if entry.get().values().all(|arrival| arrival.is_written) {
            entry.remove();
        }
        match last {
            _ if is_cut && !are_all_known => Some((end, None)),
            _ if end > self.whole_until && !are_all_known => None,
            Some((until, _, other)) => Some((until, Some(other))),
            None => Some((start, None)),
        }
    }
}
