//! The inside of a rank's process, which is this test binary run again.

use std::{env, fmt::Display, mem, ops::Deref, panic, process, sync::OnceLock, time::Duration};

use muster::{Group, Options, Reduction};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{WAYS, notes::Notes};

/// The variable that holds a rank's [`Orders`].
pub(super) const ORDERS: &str = "SYSTEM_TEST_RANK";

/// The arguments that make the test binary run [`enter`] and nothing else.
pub(super) const ENTRY: [&str; 5] = ["--exact", "harness::rank::enter", "--ignored", "--nocapture", "--quiet"];

/// What each rank runs. It captures nothing, since it runs in another process.
pub type Body = fn(&Rank);

/// What a rank is told besides the `MUSTER_` variables.
#[derive(Serialize, Deserialize)]
pub(super) struct Orders {
    /// See [`locate`].
    pub body: isize,
    pub notes: Notes,
    /// An index into [`WAYS`].
    pub way: usize,
    pub joins: bool,
    /// What a newcomer calls itself in notes.
    pub rank: usize,
    pub argument: serde_json::Value,
}

/// A function's distance from [`enter`], which is the same wherever a process loads this binary.
pub(super) fn locate(body: Body) -> isize {
    body as usize as isize - enter as fn() as usize as isize
}

/// One rank. It derefs to its world.
pub struct Rank {
    /// What it joins with.
    pub options: Options,
    pub notes: Notes,
    argument: serde_json::Value,
    world: OnceLock<Group>,
}

impl Deref for Rank {
    type Target = Group;

    fn deref(&self) -> &Group {
        self.world.get_or_init(|| self.options.join().unwrap())
    }
}

impl Rank {
    /// What the test gave to [`Job::argument`](super::Job::argument).
    pub fn argument<T: DeserializeOwned>(&self) -> T {
        serde_json::from_value(self.argument.clone()).unwrap()
    }

    /// Notes that this rank has got to `point`.
    pub fn reach(&self, point: impl Display) {
        self.notes.tell(format_args!("{point} {}", self.options.rank));
    }

    /// Waits until `ranks` have got to `point`.
    #[track_caller]
    pub fn follow(&self, point: impl Display, ranks: impl IntoIterator<Item = usize>) {
        for rank in ranks {
            self.notes.hear(format_args!("{point} {rank}"));
        }
    }

    /// Waits at `point` for `ranks`, which do the same.
    #[track_caller]
    pub fn meet(&self, point: impl Display, ranks: impl IntoIterator<Item = usize>) {
        self.reach(&point);
        self.follow(point, ranks);
    }

    pub fn everyone(&self) -> std::ops::Range<usize> {
        0..self.options.size
    }

    pub fn all_but(&self, rank: usize) -> impl Iterator<Item = usize> {
        self.everyone().filter(move |&other| other != rank)
    }

    /// Stays in the job, calling nothing, until the test kills this process.
    pub fn await_death(&self) -> ! {
        loop {
            std::thread::sleep(Duration::from_secs(1));
        }
    }

    /// Asserts that an allreduce on `group` gives the right sum.
    #[track_caller]
    pub fn assert_works(&self, group: &Group) {
        let mut sum = [self.options.rank as u64 + 1];
        group.allreduce(&mut sum, Reduction::Sum).unwrap();
        assert_eq!(sum[0], group.world_ranks().iter().map(|&rank| rank as u64 + 1).sum::<u64>());
    }
}

#[test]
#[ignore = "not a test: the entry point of the other tests' ranks"]
fn enter() {
    let Ok(orders) = env::var(ORDERS) else { return };
    let Orders { body, notes, way, joins, rank, argument } = serde_json::from_str(&orders).unwrap();
    // A panic on any thread ends the rank at once, with no destructor left to hang.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::exit(101);
    }));
    let mut options = Options::from_env().unwrap();
    options.way = WAYS[way];
    if options.newcomer {
        options.rank = rank;
    }
    let rank = Rank { options, notes, argument, world: OnceLock::new() };
    if joins {
        assert_eq!((rank.rank(), rank.size()), (rank.options.rank, rank.options.size));
    }
    // SAFETY: `locate` measured the distance to a `Body` in this same binary.
    let body = unsafe { mem::transmute::<*const u8, Body>((enter as fn() as *const u8).wrapping_offset(body)) };
    body(&rank);
    rank.reach("finished");
}
