//! Lists of operations to try.

use muster::{Dtype, Kind, Reduction};

use super::hash;

/// One operation, as all ranks agree on it. A send stands for each rank sending to the next.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: Kind,
    pub dtype: Dtype,
    pub reduction: Option<Reduction>,
    /// The elements in a block; in an uneven kind, in the longest.
    pub count: usize,
    pub in_place: bool,
    /// Decides the data, the root and the layout, and which ranks block and which use the arena.
    pub seed: u64,
}

impl Case {
    /// A case whose blocks have an odd number of elements, and a little over `bytes`.
    pub fn of_bytes(kind: Kind, bytes: usize, in_place: bool, seed: u64) -> Case {
        let seed = hash(&[kind as u64, bytes as u64, in_place.into(), seed]);
        let dtype = [Dtype::F32, Dtype::I64, Dtype::U8, Dtype::I32, Dtype::ComplexF64][seed as usize % 5];
        let count = (bytes / dtype.size() as usize + 2) | 1;
        Case { kind, dtype, reduction: kind.reduces().then_some(Reduction::Sum), count, in_place, seed }
    }
}

/// Every kind but the receive, which goes with the send.
pub fn kinds() -> impl Iterator<Item = Kind> {
    (1..).map_while(Kind::from_repr).filter(|&kind| kind != Kind::Recv)
}

/// Every kind with every dtype and every reduction that `docs/reference/arithmetic.md` allows.
pub fn every_type() -> Vec<Case> {
    let mut cases = Vec::new();
    for kind in kinds() {
        for dtype in (1..).map_while(Dtype::from_repr) {
            let valid = (1..).map_while(Reduction::from_repr).filter(|reduction| reduction.check(dtype).is_ok());
            let reductions = if kind.reduces() { valid.map(Some).collect() } else { vec![None] };
            for reduction in reductions {
                let seed = hash(&[cases.len() as u64]);
                let count = [7, 37, 67, 301][(seed >> 8) as usize % 4];
                cases.push(Case { kind, dtype, reduction, count, in_place: seed % 2 == 1, seed });
            }
        }
    }
    assert_eq!(cases.len(), 6 * (8 * 13 + 12 + 4 * 7 + 2 * 3) + 11 * 15);
    cases
}

fn each_kind(variants: u64, bytes: impl Fn(Kind) -> usize) -> Vec<Case> {
    let variants = |kind| (0..variants).map(move |variant| (kind, variant));
    kinds()
        .flat_map(variants)
        .map(|(kind, variant)| Case::of_bytes(kind, bytes(kind), variant % 2 == 1, variant))
        .collect()
}

/// Every kind with no element, with one, and with a few.
pub fn short() -> Vec<Case> {
    let counts = |case| [0, 1, 5].map(|count| Case { count, ..case });
    each_kind(4, |_| 0).into_iter().flat_map(counts).collect()
}

/// Every kind with blocks longer than the longest frame, and some half-precision and located reductions.
pub fn multi_slab() -> Vec<Case> {
    let mut cases = each_kind(2, |_| 300 << 10);
    cases.extend(every_type().into_iter().filter_map(|case| {
        let count = match (case.dtype, case.reduction?) {
            (Dtype::Bf16, Reduction::Sum) | (Dtype::F16, Reduction::Avg) => 150_001,
            (Dtype::F32, Reduction::MaxLoc) => 20_001,
            _ => return None,
        };
        Some(Case { count, ..case })
    }));
    cases
}

/// Every kind with blocks that a blocking call in a group of `size` cannot stage at once.
pub fn beyond_the_window(size: usize) -> Vec<Case> {
    each_kind(2, |kind| muster_api::staging_window(kind, size as u32) as usize * 9 / 8)
}
