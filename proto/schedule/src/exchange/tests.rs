use std::{collections::HashSet, sync::Arc};

use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{matrix::busiest, *};

const SPLIT: Method = Method::Split { quantum: 1 };

/// One period of cyclic(r) on p ranks to cyclic(s) on q, element by element.
fn block_cyclic(p: u32, q: u32, r: u32, s: u32) -> Matrix {
    let period = (1..).map(|laps| laps * p * r).find(|length| length % (q * s) == 0).unwrap();
    Matrix::new((0..period).map(|i| Message { from: i / r % p, to: i / s % q, length: 1 }))
}

fn random(rng: &mut StdRng, most_ports: u32) -> Matrix {
    let (senders, receivers) = (rng.random_range(1..=most_ports), rng.random_range(1..=most_ports));
    let (density, longest) = (rng.random_range(0.0..1.0_f64), [1, 3, 20, 1 << 20, u64::MAX][rng.random_range(0..5)]);
    let spread = [1, 1, 7, u32::MAX / most_ports][rng.random_range(0..4)];
    let pairs = (0..senders).flat_map(|from| (0..receivers).map(move |to| (from * spread, to * spread)));
    let present: Vec<_> = pairs.filter(|_| rng.random_bool(density)).collect();
    Matrix::new(present.into_iter().map(|(from, to)| Message { from, to, length: rng.random_range(0..=longest) }))
}

/// The steps, once they are seen to be free of contention and to carry just the matrix.
fn checked(matrix: &Matrix, method: Method) -> Steps {
    let steps = matrix.steps(method);
    for step in steps.iter() {
        assert!(!step.is_empty() && step.iter().all(|piece| piece.length > 0));
        assert!(step.is_sorted_by(|a, b| a.from < b.from), "{method:?}: a port sends twice in {step:?}");
        assert_eq!(step.iter().map(|piece| piece.to).collect::<HashSet<_>>().len(), step.len(), "{method:?}");
    }
    let total = |messages: &[Message]| messages.iter().map(|message| u128::from(message.length)).sum::<u128>();
    assert_eq!(total(&steps.pieces), total(matrix.messages()));
    assert_eq!(Matrix::new(steps.pieces.iter().copied()), *matrix, "{method:?}");
    if !matches!(method, Method::Split { .. }) {
        assert_eq!(steps.pieces.len(), matrix.messages().len(), "{method:?} cut a message");
    }
    steps
}

#[test]
fn the_five_known_shapes_cost_no_more_than_is_known() {
    for ((p, q, r, s), bound, (count, cost), rotation) in [
        ((16, 16, 3, 5), 15, (7, 15), 48),
        ((16, 16, 7, 11), 77, (16, 77), 112),
        ((15, 15, 3, 5), 15, (10, 26), 45),
        ((12, 8, 4, 3), 6, (4, 8), 18),
        ((15, 6, 2, 3), 15, (10, 20), 30),
    ] {
        let matrix = block_cyclic(p, q, r, s);
        let whole = checked(&matrix, Method::Whole);
        assert!(whole.len() == count && whole.cost() <= cost, "{p} {q} {r} {s}: {} / {}", whole.len(), whole.cost());
        assert_eq!((matrix.lower_bound(), checked(&matrix, SPLIT).cost()), (bound, bound));
        assert_eq!(checked(&matrix, Method::Rotation).cost(), rotation);
    }
}

#[test]
fn any_matrix_gets_the_fewest_steps_whole_and_the_least_cost_split() {
    for seed in 0..400 {
        let matrix = random(&mut StdRng::seed_from_u64(seed), if seed % 100 == 0 { 140 } else { 12 });
        assert_eq!(checked(&matrix, Method::Whole).len(), matrix.fewest_steps(), "seed {seed}");
        assert_eq!(checked(&matrix, SPLIT).cost(), matrix.lower_bound(), "seed {seed}");
        assert!(checked(&matrix, Method::Greedy).len() <= 2 * matrix.fewest_steps(), "seed {seed}");
        checked(&matrix, Method::Rotation);
    }
}

#[test]
fn only_the_last_piece_of_a_message_is_not_whole_quanta() {
    for seed in 0..300 {
        let matrix = random(&mut StdRng::seed_from_u64(seed), 10);
        let quantum = [2, 7, 1 << 16, u64::MAX][seed as usize % 4];
        let steps = checked(&matrix, Method::Split { quantum });
        let mut ended = HashSet::new();
        for piece in &steps.pieces {
            assert!(!ended.contains(&(piece.from, piece.to)), "seed {seed}");
            ended.extend((piece.length % quantum != 0).then_some((piece.from, piece.to)));
        }
        let quanta = |message: &Message| message.length.div_ceil(quantum);
        let cost: u128 = steps.iter().map(|step| u128::from(step.iter().map(quanta).max().unwrap())).sum();
        assert_eq!(cost, busiest(matrix.messages(), quanta), "seed {seed}");
    }
}

#[test]
fn a_dense_matrix_is_split_in_few_steps() {
    let mut rng = StdRng::seed_from_u64(0);
    let matrix =
        Matrix::new((0..64 * 64).map(|n| Message { from: n / 64, to: n % 64, length: rng.random_range(1..=256) }));
    // Arbitrary matchings would take thousands.
    let steps = checked(&matrix, SPLIT).len();
    assert!(steps < 4 * 64, "{steps}");
    assert!(checked(&matrix, Method::Whole).cost() < checked(&matrix, Method::Rotation).cost() * 3 / 4);
}

#[test]
fn nothing_to_send_takes_no_steps() {
    let matrix = Matrix::new([Message { from: 3, to: 1, length: 0 }]);
    for method in [Method::Whole, Method::Split { quantum: 0 }, Method::Rotation, Method::Greedy] {
        assert!(matrix.steps(method).is_empty());
    }
}

#[test]
fn a_repeated_matrix_is_planned_once_until_others_push_it_out() {
    let mut cache = Cache::default();
    let matrix = block_cyclic(12, 8, 4, 3);
    let first = cache.steps(&matrix, SPLIT);
    assert_eq!(*cache.steps(&matrix, Method::Rotation), matrix.steps(Method::Rotation));
    assert!(Arc::ptr_eq(&first, &cache.steps(&matrix.clone(), SPLIT)));
    (1..=16).for_each(|ports| _ = cache.steps(&block_cyclic(ports, 2, 1, 1), SPLIT));
    let again = cache.steps(&matrix, SPLIT);
    assert!(!Arc::ptr_eq(&first, &again) && first == again);
}
