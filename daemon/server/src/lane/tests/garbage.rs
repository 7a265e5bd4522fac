//! Nothing that a link brings makes a lane panic.

use std::{rc::Rc, time::Duration};

use muster_api::{
    link::{Absent, Failure, Gone, Left, Notice, Row, notice::News},
    v1,
};
use muster_engine::{FrameKind, Header, Pool};
use rand::{prelude::*, rngs::SmallRng};

use super::{
    cluster::run,
    for_seeds,
    link::Carried,
    script::{Mix, Script},
};

fn number(random: &mut SmallRng) -> u32 {
    let small = random.random_range(0..8);
    *[small, small, small, u32::MAX - small, 1 << (4 * small), random.random()].choose(random).unwrap()
}

fn news(random: &mut SmallRng) -> Option<News> {
    let (rank, crashed, sequence) = (number(random), random.random_bool(0.5), number(random).into());
    let ranks = vec![number(random), number(random)];
    let error = v1::Error { kind: number(random) as i32, ranks: ranks.clone(), ..Default::default() };
    let failure = Failure { from: sequence, error: crashed.then_some(error), total: random.random() };
    Some(match random.random_range(0..8) {
        0 => News::Failed(failure),
        1 => News::Left(Left {
            rank,
            failure: random.random_bool(0.8).then_some(failure),
            crashed,
            receiving: random.random(),
            settled: number(random).into(),
        }),
        2 => News::Gone(Gone { rank, crashed }),
        3 => News::RollCall(sequence),
        4 => News::Absent(Absent { sequence, ranks }),
        5 => {
            let lengths = (0..random.random_range(2..7)).map(|_| u64::from(number(random)).pow(2)).collect();
            News::Row(Row { sequence, lengths, longest: u64::from(rank).pow(2), is_answer: crashed })
        }
        6 => News::Settled(sequence),
        _ => return None,
    })
}

/// A near miss of something real, since wholly random bytes would not get past the first check.
pub fn spoil(random: &mut SmallRng, pool: &Rc<Pool>, real: &Carried) -> Carried {
    let header = match real {
        Carried::Frame(header, _) if random.random_bool(0.9) => header,
        Carried::Frame(Header { node, job, .. }, _) | Carried::Notice(Notice { node, job, .. }) => {
            let node = if random.random_bool(0.8) { *node } else { number(random) };
            return Carried::Notice(Notice { job: *job, node, group: random.random_range(0..4), news: news(random) });
        }
    };
    let mut bytes: [u8; Header::SIZE] = header.as_bytes().try_into().unwrap();
    for _ in 0..random.random_range(0..4) {
        match random.random_range(0..4) {
            // The frame's kind, and the small fields of its signature.
            0 => bytes[*[3, 3, 32, 32, 33, 34, 35].choose(random).unwrap()] = random.random_range(0..20),
            1 => bytes[24] = bytes[24].wrapping_add(random.random_range(1..4)),
            _ => {
                let word = 4 * random.random_range(0..Header::SIZE / 4);
                bytes[word..word + 4].copy_from_slice(&number(random).to_le_bytes());
            }
        }
    }
    let header = Header::from_bytes(&bytes);
    let has_payload = matches!(header.kind(), Some(FrameKind::Data | FrameKind::Eager));
    Carried::Frame(header, has_payload.then(|| pool.take(header.payload_len())))
}

#[test]
fn garbage_frames_and_notices_cause_no_panic() {
    for_seeds(0..600, |random| {
        let script = Script::random(random, Mix { largest: 30_000, ..Mix::ALL });
        run(&Script { garbage: true, timeout: Some(Duration::from_millis(400)), ..script }, random);
    });
}
