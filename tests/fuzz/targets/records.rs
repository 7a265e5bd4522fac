//! A link's records are cut anywhere, and spoiled. The receiver may not panic or stall, and with keys it
//! may show nothing but the start of what was sent.

#![no_main]

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use muster_wire::{Keys, records};

#[derive(Arbitrary, Debug)]
enum Damage {
    Flip { at: u32, bits: u8 },
    Cut { at: u32, len: u16 },
    Repeat { at: u32, len: u16, to: u32 },
    Insert { at: u32, bytes: Vec<u8> },
}

#[derive(Arbitrary, Debug)]
struct Case {
    plaintext: bool,
    /// Each record's length, as a number and a shift.
    records: Vec<(u8, u8)>,
    damage: Vec<Damage>,
    read_sizes: [u16; 4],
}

fn spoil(wire: &mut Vec<u8>, damage: &Damage) {
    let size = wire.len();
    let range = |at: u32, len: u16| {
        let start = at as usize % (size + 1);
        start..size.min(start + usize::from(len))
    };
    match *damage {
        Damage::Flip { at, bits } => wire[range(at, 1)].iter_mut().for_each(|byte| *byte ^= bits),
        Damage::Cut { at, len } => drop(wire.drain(range(at, len))),
        Damage::Repeat { at, len, to } => drop(wire.splice(range(to, 0), wire[range(at, len)].to_vec())),
        Damage::Insert { at, ref bytes } => drop(wire.splice(range(at, 0), bytes.clone())),
    }
}

libfuzzer_sys::fuzz_target!(|case: Case| {
    let end = |send, receive| records((!case.plaintext).then_some(Keys { send: [send; 32], receive: [receive; 32] }));
    let ((mut sender, _), (mut sealer, mut opener)) = (end(1, 2), end(2, 1));
    let (mut sent, mut got) = (Vec::new(), Vec::new());
    for (index, &(len, shift)) in (0..16).zip(&case.records) {
        let payload = vec![index; usize::from(len) << (shift % 10)];
        sender.begin_on(index, payload.len());
        sender.push_last(&payload);
        sent.extend(payload);
    }
    let mut wire = sender.unwritten().collect::<Vec<_>>().concat();
    case.damage.iter().take(8).for_each(|damage| spoil(&mut wire, damage));

    let (mut rest, mut sizes) = (&wire[..], case.read_sizes.iter().cycle());
    'link: while let (Some(&size), false) = (sizes.next(), rest.is_empty()) {
        let space = opener.space();
        let count = space.len().min(rest.len()).min(usize::from(size) + 1);
        assert!(count > 0, "there is no room to read");
        space[..count].copy_from_slice(&rest[..count]);
        opener.filled(count);
        rest = &rest[count..];
        while let Some((_, len)) = opener.waiting().filter(|_| size % 2 == 1) {
            let mut payload = vec![0; len];
            let Ok(()) = opener.open_into(&mut sealer, &mut payload) else { break 'link };
            got.extend(payload);
        }
        while let Some(payload) = opener.peek(&mut sealer).transpose() {
            let Ok(payload) = payload else { break 'link };
            got.extend_from_slice(payload);
            opener.consume();
        }
        if size % 4 == 0 {
            opener.trim();
        }
    }
    assert!(case.plaintext || sent.starts_with(&got));
    assert!(!case.damage.is_empty() || got == sent);
});
