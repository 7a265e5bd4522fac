//! A writer and a reader, with the bytes between them in the test's hands.

use std::{
    io::{self, IoSlice, Read},
    task::Poll,
};

use muster_engine::{FrameKind, Header, MAX_PAYLOAD};
use muster_wire::{Keys, Opener, Sealer, records};
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::super::{
    frame::{Body, Frame},
    reader::Reader,
    writer::Writer,
};

struct End {
    sealer: Sealer,
    opener: Opener,
    writer: Writer,
    reader: Reader,
    got: Vec<Vec<u8>>,
}

fn pair() -> [End; 2] {
    [(1, 2), (2, 1)].map(|(send, receive)| {
        let (sealer, opener) = records(Some(Keys { send: [send; 32], receive: [receive; 32] }));
        End { sealer, opener, writer: Writer::default(), reader: Reader::default(), got: Vec::new() }
    })
}

impl End {
    fn push(&mut self, payload: &[u8], urgent: bool) {
        self.writer.push(Frame { header: Header::control(payload.len()), body: Body::Control(payload.into()) }, urgent);
    }

    /// What it writes to a connection with room for `most` bytes.
    fn write(&mut self, most: usize) -> Vec<u8> {
        let mut wire = Vec::new();
        let mut output = |slices: &[IoSlice<'_>]| match slices[0].len().min(most - wire.len()) {
            0 => Poll::Pending,
            count => {
                wire.extend_from_slice(&slices[0][..count]);
                Poll::Ready(Ok(count))
            }
        };
        while self.writer.write(&mut self.sealer, &mut output, |_, _| {}).unwrap() {}
        wire
    }

    fn read(&mut self, wire: &[u8]) -> io::Result<()> {
        self.read_for(None, wire)
    }

    fn read_for(&mut self, mut first: Option<&mut Reader>, mut wire: &[u8]) -> io::Result<()> {
        let (End { reader, sealer, opener, got, .. }, pool) = (self, Default::default());
        let mut input =
            |space: &mut [u8]| if wire.is_empty() { Poll::Pending } else { Poll::Ready(wire.read(space).unwrap()) };
        let mut take = |header: Header, payload: Option<muster_engine::Scratch>| {
            assert_eq!(header.kind(), Some(FrameKind::Control));
            got.push(payload.unwrap().bytes().into());
            Ok(())
        };
        while reader.read((sealer, opener), first.as_deref_mut(), &mut input, &pool, &mut take)? {}
        Ok(())
    }
}

#[test]
fn frames_of_each_priority_arrive_whole_and_in_order_however_the_stream_is_cut() {
    for seed in 0..4 {
        let (mut random, [mut a, mut b]) = (StdRng::seed_from_u64(seed), pair());
        let size = |random: &mut StdRng| {
            let (least, most) = [(1, 100), (1, 20_000), (65_530, 65_540), (1, 300_000)][random.random_range(0..4)];
            random.random_range(least..most)
        };
        let mut sent = Vec::new();
        for _ in 0..200 {
            let mut payload = vec![0u8; size(&mut random)];
            random.fill(&mut payload[..]);
            a.push(&payload, payload[0].is_multiple_of(2));
            sent.push(payload);
            b.read(&a.write(size(&mut random))).unwrap();
            a.read(&b.write(size(&mut random))).unwrap();
            if random.random_bool(0.2) {
                a.writer.burst = random.random_bool(0.5).then(|| random.random_range(8 << 10..128 << 10));
                a.sealer.trim();
                b.opener.trim();
            }
        }
        b.read(&a.write(usize::MAX)).unwrap();
        for frames in [&mut sent, &mut b.got] {
            frames.sort_by_key(|payload| payload[0] % 2);
        }
        assert!(b.got == sent, "seed {seed}");
    }
}

#[test]
fn striped_frames_keep_their_order_and_never_pass_an_urgent_one_however_the_subflows_lag() {
    for seed in 0..8 {
        let (mut random, [[mut a, mut b], [mut c, mut d]]) = (StdRng::seed_from_u64(seed), [pair(), pair()]);
        let (mut sent, mut wires) = (Vec::new(), [Vec::new(), Vec::new()]);
        for step in 0..=150 {
            let is_last = step == 150;
            let mut payload = vec![0u8; random.random_range(8..[100, 20_000, 200_000][step % 3])];
            random.fill(&mut payload[..]);
            a.push(&payload, payload[0].is_multiple_of(4));
            sent.push(payload);
            for _ in 0..random.random_range(0..4) {
                let other = random.random_bool(0.6).then_some((&mut c.writer, &mut c.sealer));
                a.writer.deal(&mut a.sealer, other, random.random_range(0..80_000), |_, _| {});
            }
            a.writer.is_striped = !is_last && random.random_bool(0.9);
            wires[0].extend(a.write(usize::MAX));
            wires[1].extend(c.write(usize::MAX));
            let [first, second] = wires.each_mut().map(|wire| {
                let count = if is_last { wire.len() } else { random.random_range(0..=wire.len().min(60_000)) };
                wire.drain(..count).collect::<Vec<u8>>()
            });
            d.read_for(Some(&mut b.reader), &second).unwrap();
            b.got.append(&mut d.got);
            b.read(&first).unwrap();
        }
        let places: Vec<usize> = b.got.iter().map(|got| sent.iter().position(|it| it == got).unwrap()).collect();
        assert_eq!(places.len(), sent.len());
        for (index, &place) in places.iter().enumerate() {
            let is_urgent = |place: usize| sent[place][0].is_multiple_of(4);
            let may_pass = |passed: usize| is_urgent(place) && !is_urgent(passed);
            assert!(places[index + 1..].iter().all(|&later| later > place || may_pass(later)), "seed {seed}");
        }
    }
}

#[test]
fn an_urgent_frame_passes_a_long_one_that_has_begun_and_is_never_passed() {
    let [mut a, mut b] = pair();
    a.push(&vec![1; MAX_PAYLOAD], false);
    b.read(&a.write(1000)).unwrap();
    a.push(b"", true);
    b.read(&a.write(200 << 10)).unwrap();
    assert_eq!(b.got, [b""]);
    a.push(&vec![2; 1 << 20], true);
    b.read(&a.write(usize::MAX)).unwrap();
    assert_eq!(b.got.iter().map(Vec::len).collect::<Vec<_>>(), [0, 1 << 20, MAX_PAYLOAD]);
}

#[test]
fn a_peer_that_never_acknowledges_stops_the_writer_until_it_does() {
    let [mut a, mut b] = pair();
    for _ in 0..5 {
        a.push(&vec![1; MAX_PAYLOAD], false);
    }
    b.read(&a.write(usize::MAX)).unwrap();
    assert!(!a.writer.is_empty() && a.write(usize::MAX).is_empty());
    a.read(&b.write(usize::MAX)).unwrap();
    assert_eq!(a.sealer.unacknowledged(), 0);
    b.read(&a.write(usize::MAX)).unwrap();
    assert_eq!(b.got.len(), 5);
}

#[test]
fn a_record_that_is_forged_replayed_cut_or_reordered_fails_the_link_and_delivers_nothing() {
    let [mut a, _] = pair();
    let [one, two, three] = [b"one", b"two", b"six"].map(|payload| {
        a.push(payload, true);
        a.write(usize::MAX)
    });
    let mut forged = two.clone();
    forged[two.len() - 17] ^= 1;
    for rest in [forged, one.clone(), [&two[..two.len() - 1], &three].concat(), [&three[..], &two].concat()] {
        let [_, mut b] = pair();
        let error = b.read(&[&one[..], &rest].concat()).unwrap_err();
        assert!(error.to_string().starts_with(&format!("the record at byte {} ", one.len())), "{error}");
        assert_eq!(b.got, [b"one"]);
    }
}

#[test]
fn a_genuine_record_that_holds_no_frames_fails_the_link() {
    let [empty, short] = [0, 2].map(|len| Header::control(len).as_bytes().to_vec());
    let (cut, garbage) = ([&short[..], b"a"].concat(), [0xff; Header::SIZE]);
    let cases: [(u8, &[&[u8]]); 5] =
        [(2, &[&empty]), (0, &[&empty[1..]]), (0, &[&garbage]), (0, &[&cut]), (1, &[&short, b"abc"])];
    for (priority, records) in cases {
        let [mut a, mut b] = pair();
        for record in records {
            a.sealer.begin_on(priority, record.len());
            a.sealer.push(record);
        }
        a.sealer.seal();
        assert_eq!(b.read(&a.write(usize::MAX)).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
