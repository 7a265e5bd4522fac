use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::{Keys, MAX_PAYLOAD, Opener, RecordError, Sealer, cipher::EPOCH_BITS, records};

struct End {
    sealer: Sealer,
    opener: Opener,
    got: Vec<u8>,
}

impl End {
    fn new(secrets: Option<(u8, u8)>) -> End {
        let (sealer, opener) =
            records(secrets.map(|(send, receive)| Keys { send: [send; 32], receive: [receive; 32] }));
        End { sealer, opener, got: Vec::new() }
    }

    fn write(&mut self, most: usize) -> Vec<u8> {
        self.sealer.seal();
        let mut bytes = self.sealer.unwritten().collect::<Vec<_>>().concat();
        bytes.truncate(most);
        self.sealer.wrote(bytes.len());
        bytes
    }

    fn record(&mut self, payload: &[u8]) -> Vec<u8> {
        self.sealer.push(payload);
        self.write(usize::MAX)
    }

    fn read(&mut self, mut bytes: &[u8]) -> Result<(), RecordError> {
        while !bytes.is_empty() {
            let space = self.opener.space();
            let count = space.len().min(bytes.len());
            assert!(count > 0);
            space[..count].copy_from_slice(&bytes[..count]);
            self.opener.filled(count);
            bytes = &bytes[count..];
            loop {
                if let Some((_, len)) = self.opener.waiting().filter(|(_, len)| len % 2 == 1) {
                    let mut payload = vec![0; len];
                    self.opener.open_into(&mut self.sealer, &mut payload)?;
                    self.got.extend(payload);
                }
                let Some(payload) = self.opener.peek(&mut self.sealer)? else { break };
                self.got.extend_from_slice(payload);
                self.opener.consume();
            }
        }
        Ok(())
    }
}

fn pair() -> (End, End) {
    (End::new(Some((1, 2))), End::new(Some((2, 1))))
}

#[test]
fn both_directions_arrive_whole_however_they_are_cut_and_across_changes_of_key() {
    for (seed, (a, b)) in [pair(), (End::new(None), End::new(None))].into_iter().enumerate() {
        let mut random = StdRng::seed_from_u64(seed as u64);
        let (mut ends, mut sent) = ([a, b], [Vec::new(), Vec::new()]);
        let size = |random: &mut StdRng| {
            let most = [3, 300, MAX_PAYLOAD + 2, 5 * MAX_PAYLOAD][random.random_range(0..4)];
            random.random_range(0..most)
        };
        for _ in 0..400 {
            let from = random.random_range(0..2);
            let mut data = vec![0; size(&mut random)];
            random.fill(&mut data[..]);
            if random.random() {
                ends[from].sealer.push(&data);
            } else {
                let (first, last) = data.split_at(random.random_range(0..200).min(data.len()));
                ends[from].sealer.begin(data.len());
                ends[from].sealer.push(first);
                ends[from].sealer.push_last(last);
            }
            sent[from].extend(data);
            if random.random_bool(0.8) {
                let bytes = ends[from].write(2 * size(&mut random));
                ends[1 - from].read(&bytes).unwrap();
            }
        }
        for from in 0..2 {
            let bytes = ends[from].write(usize::MAX);
            ends[1 - from].read(&bytes).unwrap();
            assert!(sent[from].len() > 3 << EPOCH_BITS);
            assert!(ends[1 - from].got == sent[from]);
        }
    }
}

#[test]
fn a_receiver_with_nothing_to_say_still_frees_the_replay_ring() {
    let (mut a, mut b) = pair();
    for _ in 0..100 {
        b.read(&a.record(&[7; 50_000])).unwrap();
        a.read(&b.write(usize::MAX)).unwrap();
        assert!(a.sealer.unacknowledged() < 256 << 10);
    }
    assert!(a.got.is_empty());
}

#[test]
fn a_payload_is_not_on_the_wire_and_never_looks_the_same_twice() {
    let (mut a, _) = pair();
    let (first, second) = (a.record(&[7; 64]), a.record(&[7; 64]));
    assert!(!first.windows(8).any(|bytes| bytes == [7; 8]));
    assert_ne!(first[16..80], second[16..80]);
}

#[test]
fn every_changed_bit_fails_the_link_for_good() {
    // One is opened into its place, and the other where it was read.
    for (bit, payload) in (0..8 * 37).flat_map(|bit| [(bit, "hello"), (bit, "hello!")]) {
        let (mut a, mut b) = pair();
        let mut record = a.record(payload.as_bytes());
        record[bit / 8] ^= 1 << (bit % 8);
        assert!(b.read(&record).is_err(), "bit {bit}");
        assert!(b.opener.peek(&mut b.sealer).is_err() && b.got.is_empty());
    }
}

#[test]
fn a_record_that_is_replayed_reordered_dropped_or_cut_fails_the_link() {
    let (mut a, _) = pair();
    let [one, two, three] = [b"one", b"two", b"six"].map(|payload| a.record(payload));
    // The header of the second on the body of the third passes the header's own check.
    let spliced = [&two[..16], &three[16..]].concat();
    for rest in [&one[..], &three, &[&two[..20], &three].concat(), &spliced] {
        let (_, mut b) = pair();
        assert!(b.read(&[&one, rest].concat()).is_err());
        assert_eq!(b.got, b"one");
    }
    let (_, mut b) = pair();
    b.read(&one[..34]).unwrap();
    assert!(b.opener.is_inside_record() && b.got.is_empty());
}

#[test]
fn a_record_that_is_reflected_fails_the_link() {
    let (mut a, _) = pair();
    let record = a.record(b"hello");
    assert_eq!(a.read(&record), Err(RecordError::Forged(0)));
}

#[test]
fn an_acknowledgement_of_what_was_never_sent_fails_the_link() {
    let ((mut a, mut b), (mut other, _)) = (pair(), pair());
    b.read(&other.record(b"hello")).unwrap();
    assert_eq!(a.read(&b.record(b"yes")), Err(RecordError::Overacknowledged(0)));
}

#[test]
fn a_stream_goes_on_over_new_connections_with_nothing_lost_or_doubled() {
    for seed in 0..8 {
        let mut random = StdRng::seed_from_u64(seed);
        let (a, b) = if seed % 2 == 0 { pair() } else { (End::new(None), End::new(None)) };
        let (mut ends, mut sent) = ([a, b], [Vec::new(), Vec::new()]);
        for _ in 0..200 {
            let from = random.random_range(0..2);
            let mut data = vec![0; random.random_range(0..[50, 100_000][from])];
            random.fill(&mut data[..]);
            ends[from].sealer.push(&data);
            sent[from].extend(data);
            let bytes = ends[from].write(random.random_range(0..400_000));
            let is_reset = random.random_bool(0.3);
            let arrived = if is_reset { random.random_range(0..=bytes.len()) } else { bytes.len() };
            ends[1 - from].read(&bytes[..arrived]).unwrap();
            if is_reset {
                // It may begin earlier than it need, even among bytes that the ring has let go.
                let early = random.random_range(0..2) * random.random_range(0..100_000);
                let position = ends[1 - from].opener.opened().saturating_sub(early);
                ends[from].sealer.rewind(position).unwrap();
                ends[1 - from].opener.restart(position).unwrap();
            }
        }
        for from in 0..2 {
            while ends[from].sealer.backlog() > 0 {
                let bytes = ends[from].write(usize::MAX);
                ends[1 - from].read(&bytes).unwrap();
            }
            assert!(ends[1 - from].got == sent[from], "seed {seed}");
        }
    }
}

#[test]
fn a_resume_that_drops_or_repeats_a_record_fails_the_link() {
    for wrong in [0, 2] {
        let (mut a, mut b) = pair();
        let [one, ..] = [b"one", b"two", b"six"].map(|payload| a.record(payload));
        b.read(&one).unwrap();
        b.opener.restart(one.len() as u64).unwrap();
        a.sealer.rewind(wrong * one.len() as u64).unwrap();
        assert_eq!(b.read(&a.write(usize::MAX)), Err(RecordError::Misplaced(one.len() as u64)));
        assert_eq!(b.got, b"one");
    }
    let (mut a, mut b) = pair();
    assert_eq!([a.sealer.rewind(1), b.opener.restart(1)], [Err(RecordError::Unresumable(1)); 2]);
}
