//! A board whose seats one thread advances in a seeded random order.
//!
//! A member that stalls is not polled again until another has moved, as if it slept on the event.
//! Memory is poisoned as soon as the member says that it is free.

// Each test program, and the fuzzer, uses a part.
#![allow(dead_code)]

mod case;
pub mod garbage;
mod local_call;

use std::{collections::VecDeque, sync::Arc};

use muster_api::{Error, GroupId, Rank};
use muster_shm::{
    Arena, Mapping, Records,
    board::{Board, MemberState, Progress},
};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

#[allow(unused_imports)]
pub use self::{
    case::{Case, kinds},
    local_call::{LocalCall, WINDOW, Way},
};

/// How one member's call ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Right,
    Wrong,
    Failed(Error),
}

pub struct Member {
    state: MemberState,
    arena: Arc<Arena>,
    /// The calls that have not ended, each with its way and whether it is in place.
    calls: VecDeque<(Case, Way, bool)>,
    running: Option<(u64, LocalCall)>,
    lingering: Vec<(u64, LocalCall)>,
    asleep: bool,
    pub outcomes: Vec<Outcome>,
}

pub struct Table {
    pub board: Arc<Board>,
    /// The bytes of the board, and of the table that has its record.
    pub raw: [Mapping; 2],
    pub members: Vec<Member>,
    pub random: StdRng,
}

impl Table {
    pub fn new(size: u32, seed: u64) -> Table {
        let mut records = Records::new(size);
        let (board, fd) = Board::create(size, records.take(GroupId(1), size).unwrap()).unwrap();
        let board = Arc::new(board);
        let member = |me| Member {
            state: MemberState::new(board.clone(), Rank(me)),
            arena: Arena::sparse(128 << 20).unwrap(),
            calls: VecDeque::new(),
            running: None,
            lingering: Vec::new(),
            asleep: false,
            outcomes: Vec::new(),
        };
        let members = (0..size).map(member).collect();
        let raw = [Arc::new(fd), records.descriptor(0).unwrap()].map(|fd| Mapping::open(&fd, true).unwrap());
        Table { board, raw, members, random: StdRng::seed_from_u64(seed) }
    }

    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    pub fn case(&mut self, kind: muster_api::Kind, count: u64) -> Case {
        Case::new(kind, self.size(), count, &mut self.random)
    }

    /// Adds a call to one member's program.
    pub fn call_as(&mut self, me: u32, case: &Case, way: Way, in_place: bool) {
        self.members[me as usize].calls.push_back((case.clone(), way, in_place));
    }

    /// The same, in any way.
    pub fn call(&mut self, me: u32, case: &Case) {
        let (way, in_place) = (*Way::ALL.choose(&mut self.random).unwrap(), self.random.random());
        self.call_as(me, case, way, in_place);
    }

    pub fn all_call(&mut self, case: &Case) {
        (0..self.size()).for_each(|me| self.call(me, case));
    }

    pub fn ring(&mut self) {
        self.members.iter_mut().for_each(|member| member.asleep = false);
    }

    /// Gives some member that is awake a few turns, or returns false if there is none.
    pub fn step(&mut self) -> bool {
        let is_awake = |&me: &usize| !self.members[me].asleep && !self.members[me].calls.is_empty();
        let awake: Vec<usize> = (0..self.members.len()).filter(is_awake).collect();
        let Some(&me) = awake.choose(&mut self.random) else { return false };
        for _ in 0..*[1, 1, 1, 3, 200].choose(&mut self.random).unwrap() {
            if self.members[me].asleep || self.members[me].calls.is_empty() {
                break;
            }
            self.advance(me);
        }
        true
    }

    fn advance(&mut self, me: usize) {
        let arenas: Vec<_> = self.members.iter().map(|member| member.arena.clone()).collect();
        let Member { state, arena, calls, running, lingering, asleep, outcomes } = &mut self.members[me];
        let finished = self.board.finished_by_all();
        lingering.extract_if(.., |(sequence, _)| *sequence < finished).for_each(|(_, call)| call.give_back(false));

        let (case, way, in_place) = &calls[0];
        let (_, call) = running.get_or_insert_with(|| {
            (state.begin(), LocalCall::new(arena, &self.board, case, me as u32, *way, *in_place))
        });
        let streamed = call.stream(state, &mut self.random);
        let mut memories = |member: Rank, _, segment| {
            arenas[member.index()].segment(segment).ok_or_else(|| Error::invalid("segment", "it is garbage"))
        };
        let (outcome, input_needed) = match state.advance(&call.task, call.marks.0, call.marks.1, &mut memories) {
            Ok(Progress::Stalled) => return *asleep = !streamed,
            Ok(Progress::Moved) => return self.ring(),
            Ok(Progress::Done { input_needed }) if call.is_right(case, me as u32) => (Outcome::Right, input_needed),
            Ok(Progress::Done { input_needed }) => (Outcome::Wrong, input_needed),
            Err(error) => (Outcome::Failed(error), false),
        };
        call.give_back(input_needed);
        lingering.extend(running.take().filter(|_| input_needed));
        outcomes.push(outcome);
        calls.pop_front();
        self.ring();
    }

    /// Runs until nobody can move, and returns whether all calls have ended.
    pub fn run(&mut self) -> bool {
        while self.step() {}
        self.members.iter().all(|member| member.calls.is_empty())
    }

    /// Runs all calls, which must end with the right output.
    #[track_caller]
    pub fn run_right(&mut self, what: impl std::fmt::Debug) {
        assert!(self.run(), "deadlock in {what:?}");
        for (me, member) in self.members.iter_mut().enumerate() {
            let bad = member.outcomes.drain(..).enumerate().find(|(_, outcome)| *outcome != Outcome::Right);
            assert_eq!(bad, None, "member {me} in {what:?}");
        }
    }
}
