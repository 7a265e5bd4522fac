//! The ring and wake-up protocol under loom, which tries the interleavings and the stale reads that
//! the memory model allows. The event, the ring, the slot and the signals are the library's own files.

#[path = "../../src/event_count.rs"]
mod event_count;
#[path = "../../src/ring.rs"]
mod ring;
#[path = "../../src/stage/signals.rs"]
#[expect(dead_code, reason = "the flags that wake nobody are not modelled")]
mod signals;
#[path = "../../src/slot.rs"]
#[expect(dead_code, reason = "a request's words are not modelled")]
mod slot;
mod sync;

use std::{
    rc::Rc,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
    time::Duration,
};

use loom::{cell::Cell, thread};
use muster_api::Received;

use crate::{
    event_count::EventCount,
    ring::{QUIET, Ring},
    signals::Signals,
    slot::{Answer, Slot},
    sync::{AtomicU32, Doorbell},
};

/// Runs `roles` as threads on one state, in every order with at most `preemptions`.
fn model<S: 'static>(preemptions: Option<usize>, state: fn() -> S, roles: &'static [fn(&S)]) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = preemptions;
    builder.check(move || {
        sync::boot();
        // Loom's threads take turns on one real thread.
        let state = Rc::new(state());
        let start = |role: &'static fn(&S)| {
            let state = state.clone();
            thread::spawn(move || role(&state))
        };
        let others: Vec<_> = roles[1..].iter().map(start).collect();
        roles[0](&state);
        others.into_iter().for_each(|other| other.join().unwrap());
    });
}

/// A rank's wait, once it is out of backoff.
fn wait<T>(event: &EventCount, mut poll: impl FnMut() -> Option<T>) -> T {
    loop {
        let armed = event.arm();
        if let Some(found) = poll() {
            return found;
        }
        event.wait(armed, Duration::MAX);
    }
}

/// One rank's rings, with one slot.
struct Queue {
    ring: Ring<2>,
    doorbell: Doorbell,
    event: EventCount,
    marks: Slot,
    /// Stands for the command and the buffers. Loom fails on any access that races with a write.
    data: Cell<u32>,
}

impl Queue {
    fn new() -> Queue {
        let (ring, doorbell, event, marks) = Default::default();
        Queue { ring, doorbell, event, marks, data: Cell::new(0) }
    }

    fn submit(&self, position: u32, slot: u32) {
        self.ring.submit(position, slot);
        self.wake_lane();
    }

    fn wake_lane(&self) {
        if self.ring.claim_wake() {
            self.doorbell.ring();
        }
    }

    /// A lane's sleep, once it is out of backoff.
    fn lane_wait<T>(&self, mut poll: impl FnMut() -> Option<T>) -> T {
        loop {
            self.ring.set_asleep(true);
            if let Some(found) = poll() {
                self.ring.set_asleep(false);
                return found;
            }
            self.doorbell.wait();
        }
    }
}

#[test]
fn a_lane_that_goes_to_sleep_misses_no_entry() {
    const ROLES: &[fn(&Queue)] = &[
        |queue| {
            queue.data.set(7);
            queue.submit(0, 5);
            queue.submit(1, 6);
        },
        |queue| {
            assert_eq!(queue.lane_wait(|| queue.ring.submitted(0)), 5);
            assert_eq!(queue.data.get(), 7);
            assert_eq!(queue.lane_wait(|| queue.ring.submitted(1)), 6);
            assert_eq!(queue.ring.submitted(2), None, "an entry of the last lap passed for a new one");
        },
    ];
    model(None, Queue::new, ROLES);
}

#[test]
fn two_threads_that_race_for_the_doorbell_both_get_served() {
    const ROLES: &[fn(&Queue)] = &[
        |queue| (0..2).for_each(|position| _ = queue.lane_wait(|| queue.ring.submitted(position))),
        |queue| queue.submit(0, 0),
        |queue| queue.submit(1, 1),
    ];
    model(Some(3), Queue::new, ROLES);
}

#[test]
fn a_slot_carries_one_request_after_another_between_two_sleepers() {
    fn answer(position: u32) -> Answer {
        if position == 0 { Answer::Done(Received { source: 1, tag: 2, count: 3 }) } else { Answer::Failed }
    }
    const ROLES: &[fn(&Queue)] = &[
        |queue| {
            for position in 0..2 {
                queue.data.set(position);
                queue.marks.reset(8);
                queue.submit(position, 0);
                assert_eq!(wait(&queue.event, || queue.marks.answer()), answer(position));
                assert_eq!(queue.data.get(), position + 10);
            }
        },
        |queue| {
            for position in 0..2 {
                queue.lane_wait(|| queue.ring.submitted(position));
                assert_eq!(queue.marks.rank_marks(), (8, 0));
                queue.data.set(queue.data.get() + 10);
                queue.marks.complete(answer(position), &queue.event);
            }
        },
    ];
    model(Some(3), Queue::new, ROLES);
}

#[test]
fn watermarks_hand_a_window_back_and_forth() {
    const ROLES: &[fn(&Queue)] = &[
        |queue| {
            for round in 1..=2 {
                queue.data.set(round as u32);
                queue.marks.mark(round, 0);
                queue.wake_lane();
                queue.marks.wake_at(round, u64::MAX);
                wait(&queue.event, || (queue.marks.daemon_marks().0 >= round).then_some(()));
            }
        },
        |queue| {
            for round in 1..=2 {
                queue.lane_wait(|| (queue.marks.rank_marks().0 >= round).then_some(()));
                assert_eq!(queue.data.get(), round as u32);
                queue.marks.report(round, 0, &queue.event);
            }
        },
    ];
    model(Some(3), Queue::new, ROLES);
}

#[test]
fn a_rank_is_woken_at_the_mark_that_it_named_just_before_sleeping() {
    const ROLES: &[fn(&Queue)] = &[
        |queue| {
            queue.marks.wake_at(u64::MAX, 2);
            wait(&queue.event, || (queue.marks.daemon_marks().1 >= 2).then_some(()));
            assert_eq!(queue.data.get(), 7);
        },
        |queue| {
            queue.marks.report(0, 1, &queue.event);
            queue.data.set(7);
            queue.marks.report(0, 2, &queue.event);
        },
    ];
    let started = || {
        let queue = Queue::new();
        queue.marks.reset(0);
        queue
    };
    model(None, started, ROLES);
}

/// An event, and what its sleepers wait for.
#[derive(Default)]
struct Flags(EventCount, [AtomicU32; 2]);

impl Flags {
    fn raise(&self, flag: usize) {
        self.1[flag].store(1, Release);
        self.0.notify();
    }

    fn wait(&self, flag: usize) {
        wait(&self.0, || (self.1[flag].load(Acquire) == 1).then_some(()));
    }
}

#[test]
fn two_sleepers_on_one_bell_each_get_their_own_news() {
    const ROLES: &[fn(&Flags)] =
        &[|flags| (0..2).for_each(|flag| flags.raise(flag)), |flags| flags.wait(0), |flags| flags.wait(1)];
    model(Some(3), Flags::default, ROLES);
}

#[test]
fn a_ringer_that_loses_the_race_to_another_leaves_nobody_asleep() {
    const ROLES: &[fn(&Flags)] = &[
        |flags| wait(&flags.0, || flags.1.iter().all(|flag| flag.load(Relaxed) == 1).then_some(())),
        |flags| flags.raise(0),
        |flags| flags.raise(1),
    ];
    model(Some(3), Flags::default, ROLES);
}

/// A node whose ranks wait on direct links.
#[derive(Default)]
struct Stage {
    signals: Signals,
    leader_doorbell: Doorbell,
    staged: AtomicU32,
    ring: Ring<2>,
    lane_doorbell: Doorbell,
}

impl Stage {
    fn wake_leader(&self) {
        if self.signals.wakes_leader() {
            self.leader_doorbell.ring();
        }
    }

    fn redirect(&self, sequence: u64) {
        self.signals.redirect(sequence);
        self.signals.members().notify();
        self.wake_leader();
    }

    fn leader_wait(&self, is_so: impl Fn() -> bool) {
        loop {
            self.signals.arm_leader();
            if is_so() {
                return;
            }
            self.leader_doorbell.wait();
        }
    }
}

#[test]
fn a_redirect_reaches_a_sleeping_leader_and_a_sleeping_member_even_while_that_rings_too() {
    const ROLES: &[fn(&Stage)] = &[
        |stage| stage.redirect(3),
        |stage| stage.leader_wait(|| stage.signals.is_redirected(3) && stage.staged.load(Acquire) == 1),
        |stage| {
            stage.staged.store(1, Release);
            stage.wake_leader();
            wait(stage.signals.members(), || stage.signals.is_redirected(3).then_some(()));
        },
    ];
    model(Some(3), Stage::default, ROLES);
}

#[test]
fn a_quiet_entry_that_races_with_its_redirect_is_taken() {
    const ROLES: &[fn(&Stage)] = &[
        |stage| {
            stage.ring.submit(0, 5 | QUIET);
            if stage.signals.missed_redirect(3) {
                stage.ring.reveal(0);
                if stage.ring.claim_wake() {
                    stage.lane_doorbell.ring();
                }
            }
        },
        |stage| {
            stage.redirect(3);
            let mut is_taken = stage.ring.submitted(0).is_some();
            while !is_taken {
                stage.ring.set_asleep(true);
                is_taken = stage.ring.submitted(0) == Some(5);
                if !is_taken {
                    stage.lane_doorbell.wait();
                }
            }
        },
    ];
    model(None, Stage::default, ROLES);
}
