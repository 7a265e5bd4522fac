//! All ranks' routes in one process, against an owner map that is made element by element.

use std::{cell::Cell, collections::HashMap};

use super::{pattern::*, routes::Routes, *};

/// A seeded xorshift generator.
struct Dice(Cell<u64>);

impl Dice {
    fn below(&self, limit: usize) -> usize {
        let x = self.0.get();
        let x = x ^ x << 13;
        let x = x ^ x >> 7;
        self.0.set(x ^ x << 17);
        (self.0.get() >> 8) as usize % limit
    }

    fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// An axis, with each part's indices and each iteration's index spelled out.
struct Spelled {
    axis: Axis,
    held: Vec<Vec<usize>>,
    indices: Vec<usize>,
}

fn spell(dice: &Dice, count: usize, parts: usize, strides: &[isize]) -> Spelled {
    let is_plain = dice.below(2) == 0;
    let (stride, before, after) = if is_plain { (1, 0, 0) } else { (dice.pick(strides), dice.below(9), dice.below(9)) };
    let span = count.saturating_sub(1) * stride.unsigned_abs();
    let (len, offset) = (before + span + count.min(1) + after, (before + if stride < 0 { span } else { 0 }) as isize);
    let (axis, blocks): (Axis, Vec<usize>) = match dice.below(5) {
        0 => (Axis::block(len, parts), (0..len).map(|index| index / len.div_ceil(parts)).collect()),
        1 => {
            let mut blocks: Vec<usize> = (0..len).map(|_| dice.below(parts) & !dice.below(2)).collect();
            blocks.sort_unstable();
            let counts = (0..parts).map(|block| blocks.iter().filter(|&&other| other == block).count());
            (Axis::irregular(counts.collect::<Vec<_>>()), blocks)
        }
        _ => {
            let size = 1 + dice.below(dice.pick(&[1, 4, 12, 90]));
            (Axis::cyclic(len, parts, size), (0..len).map(|index| index / size).collect())
        }
    };
    let (first, mut held) = (dice.below(parts), vec![Vec::new(); parts]);
    blocks.iter().enumerate().for_each(|(index, block)| held[(block + first) % parts].push(index));
    let axis = if is_plain { axis } else { axis.subscript(stride, offset, count) };
    let indices = (0..count as isize).map(|i| (stride * i + offset) as usize).collect();
    Spelled { axis: axis.first(first), held, indices }
}

/// An array's description and buffer length on each rank, and the rank and place of each iteration.
struct Array {
    described: Vec<Distribution>,
    lens: Vec<usize>,
    owners: Vec<(usize, usize)>,
}

const RANKS: usize = 9;

fn array(dice: &Dice, counts: [usize; 2], strides: &[isize]) -> Array {
    let most = if counts[1] == 1 { [RANKS, 1] } else { [3, 3] };
    let [rows, columns] = [0, 1].map(|axis| spell(dice, counts[axis], 1 + dice.below(most[axis]), strides));
    let grid = [rows.held.len(), columns.held.len()];
    let mut ranks: Vec<usize> = (0..RANKS).collect();
    ranks.sort_by_cached_key(|_| dice.below(100));
    ranks.truncate(grid[0] * grid[1]);
    let [order, storage] = [(); 2].map(|()| dice.pick(&[Order::RowMajor, Order::ColumnMajor]));
    let whole = Distribution::matrix(rows.axis, columns.axis).ranks(&ranks[..]).grid(order).storage(storage);

    let (mut described, mut lens, mut map) = (vec![whole.clone(); RANKS], vec![0; RANKS], HashMap::new());
    for (p, q) in (0..grid[0]).flat_map(|p| (0..grid[1]).map(move |q| (p, q))) {
        let rank = ranks[if order == Order::RowMajor { p * grid[1] + q } else { q * grid[0] + p }];
        let shape = [rows.held[p].len(), columns.held[q].len()];
        let [slow, fast] = if storage == Order::RowMajor { [0, 1] } else { [1, 0] };
        let leading = shape[fast] + dice.below(3);
        described[rank] = whole.clone().leading(leading);
        lens[rank] = if shape[fast] == 0 { 0 } else { leading * shape[slow] };
        assert_eq!((whole.local_shape(rank), described[rank].local_len(rank)), (Ok(shape), Ok(lens[rank])));
        assert_eq!(whole.indices(rank), Ok([rows.held[p].clone(), columns.held[q].clone()]));
        for local in (0..shape[0]).flat_map(|row| (0..shape[1]).map(move |column| [row, column])) {
            let global = [rows.held[p][local[0]], columns.held[q][local[1]]];
            if dice.below(50) == 0 {
                assert_eq!(whole.global_index(rank, local), Ok(global));
            }
            map.insert(global, (rank, local[slow] * leading + local[fast]));
        }
    }
    let iterations = rows.indices.iter().flat_map(|&row| columns.indices.iter().map(move |&column| [row, column]));
    Array { described, lens, owners: iterations.map(|global| map[&global]).collect() }
}

fn routes(to: &Distribution, from: &Distribution, element: usize, rank: usize, size: usize) -> Result<Routes> {
    Routes::new(&[from.checked("source")?, to.checked("target")?], element, rank, size)
}

/// Copies a transfer in two parts.
fn copy(dice: &Dice, transfer: &copy::Transfer, source: &[u8], target: &mut [u8]) {
    let cut = dice.below(transfer.len() + 1);
    for range in [cut..transfer.len(), 0..cut] {
        // SAFETY: the buffers are as long as the shares and the message.
        unsafe { transfer.copy(source.as_ptr(), target.as_mut_ptr(), range) };
    }
}

#[test]
fn every_element_reaches_its_owner_and_nothing_else_changes() {
    for seed in 1..=1200_u64 {
        let dice = &Dice(Cell::new(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
        let counts = match seed % 12 {
            0 => [(); 2].map(|()| dice.below(dice.pick(&[6, 130, 130]))),
            1..=4 => [dice.below(20), dice.below(20)],
            _ => [dice.below(dice.pick(&[9, 700, 2500])), 1],
        };
        let from = array(dice, counts, &[1, 1, -1, 2, 3, -4, 7, 0]);
        let to = array(dice, counts, &[1, 1, -1, 2, -3, 5, 6]);
        let element = dice.pick(&[1, 2, 3, 4, 8, 16]);
        let bytes = |len: &usize| (0..len * element).map(|_| dice.below(256) as u8).collect::<Vec<u8>>();
        let [inputs, mut outputs] = [&from, &to].map(|array| array.lens.iter().map(bytes).collect::<Vec<_>>());
        let mut expected = outputs.clone();
        for (&(sender, source), &(receiver, target)) in from.owners.iter().zip(&to.owners) {
            let value = &inputs[sender][source * element..][..element];
            expected[receiver][target * element..][..element].copy_from_slice(value);
        }

        let plan = |rank: usize| routes(&to.described[rank], &from.described[rank], element, rank, RANKS).unwrap();
        let (all, mut wire): (Vec<Routes>, _) = ((0..RANKS).map(plan).collect(), HashMap::new());
        for (rank, routes) in all.iter().enumerate() {
            for (peer, message) in &routes.messages[SOURCE] {
                let mut packed = vec![0; message.len() * element];
                copy(dice, message, &inputs[rank], &mut packed);
                wire.insert((rank, *peer), packed);
            }
        }
        for (rank, routes) in all.iter().enumerate() {
            for (peer, message) in &routes.messages[TARGET] {
                let packed = wire.remove(&(*peer, rank)).unwrap();
                assert_eq!(packed.len(), message.len() * element, "seed {seed}");
                copy(dice, message, &packed, &mut outputs[rank]);
            }
            if let Some(kept) = &routes.kept {
                copy(dice, kept, &inputs[rank], &mut outputs[rank]);
            }
        }
        assert!(
            wire.is_empty() && outputs == expected,
            "seed {seed}: {:?} to {:?}",
            from.described[0],
            to.described[0]
        );
    }
}

#[test]
fn an_array_too_long_to_walk_is_planned_from_its_period() {
    const LEN: usize = 1 << 60;
    let axes = [
        Axis::block(LEN, 4),
        Axis::cyclic(LEN, 4, 1),
        Axis::cyclic(LEN, 3, 7),
        Axis::cyclic(LEN, 2, 1 << 40),
        Axis::irregular([5, LEN / 3, 0, LEN - LEN / 3 - 5]),
    ];
    for (from, to) in axes.iter().flat_map(|from| axes.iter().map(move |to| (from, to))) {
        let count = LEN / 8;
        let from = Distribution::vector(from.clone().subscript(-3, LEN as isize - 2, count));
        let to = Distribution::vector(to.clone().subscript(5, 11, count));
        let mut moved = [0, 0];
        for rank in 0..4 {
            let routes = routes(&to, &from, 1, rank, 4).unwrap();
            for side in [SOURCE, TARGET] {
                let transfers = routes.messages[side].iter().map(|(_, message)| message).chain(&routes.kept);
                moved[side] += transfers.map(copy::Transfer::len).sum::<usize>();
            }
        }
        assert_eq!(moved, [count; 2]);
    }
}

#[test]
fn each_mistake_is_named() {
    let (vector, good) = (Distribution::vector, || Axis::block(10, 2));
    let huge = || Axis::block(1 << 40, 1);
    for (to, argument, words) in [
        (vector(Axis::block(11, 2)), "distributions", "the source gives 10 elements, the target takes 11"),
        (
            Distribution::matrix(good(), good()),
            "distributions",
            "the source gives 10 x 1 elements, the target takes 10 x 10",
        ),
        (Distribution::matrix(good(), Axis::cyclic(1, 1, 0)), "block", "column axis has a block size of zero"),
        (vector(Axis::block(10, 0)), "parts", "the target has 0 parts"),
        (vector(Axis::irregular([])), "parts", "the target has 0 parts"),
        (vector(Axis::irregular([usize::MAX, 11])), "distributions", "more than"),
        (Distribution::matrix(huge(), huge()), "distributions", "sizes differ"),
        (vector(good().first(2)), "first", "starts on part 2"),
        (vector(good().subscript(2, 1, 10)), "subscript", "2*i+1 is out of range: 19 at i = 9"),
        (vector(good().subscript(1, -1, 10)), "subscript", "1*i-1 is out of range: -1 at i = 0"),
        (vector(good().subscript(isize::MIN, 0, 10)), "subscript", "out of range"),
        (vector(good().subscript(0, 0, 10)), "subscript", "stride of 0"),
        (vector(good()).ranks([1]), "ranks", "2 parts, but lists 1"),
        (vector(good()).ranks([1, 1]), "ranks", "rank 1 twice"),
        (vector(Axis::block(10, 5)), "ranks", "rank 4, which is not in a group of 4"),
        (
            Distribution::scalapack(&[1, 0, 10, 1, 5, 1, 0, 0, 4], 2, 1).unwrap(),
            "leading",
            "is 4, but rank 0 holds 5 rows",
        ),
    ] {
        let error = routes(&to, &vector(good()), 8, 0, 4).unwrap_err();
        assert!(error.argument() == Some(argument) && error.to_string().contains(words), "{error:?}");
    }
    let error = Distribution::scalapack(&[1, 0, 10, -1, 5, 1, 0, 0, 4], 2, 1).unwrap_err();
    assert_eq!(error.to_string(), "invalid descriptor: N is -1");
}
