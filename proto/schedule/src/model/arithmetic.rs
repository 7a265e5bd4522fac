//! How freely a reduction's contributions may be grouped.

use muster_api::{Dtype, Reduction, Signature};

/// The rule that a signature sets for its combines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// Any grouping.
    Free,
    /// A contribution is rounded at most on its own node and once more.
    TwoRoundings,
    /// Any grouping, but each partial result that is sent loses precision, so chains of them are avoided.
    Compressed,
    /// The left fold in rank order, in any number of combines.
    RankOrder,
    /// The left fold in rank order in one combine, so that a wide accumulator is never narrowed on the way.
    OneCombine,
}

impl Arithmetic {
    /// The rule for an operation.
    pub fn of(signature: &Signature) -> Self {
        match (signature.reduction, signature.dtype.is_half(), signature.reproducible) {
            (None, ..) => Arithmetic::Free,
            _ if signature.compression.is_some() => Arithmetic::Compressed,
            (Some(Reduction::Avg), ..) if signature.dtype.is_integer() => Arithmetic::OneCombine,
            (_, true, true) | (Some(Reduction::Avg), true, _) => Arithmetic::OneCombine,
            (_, false, true) => Arithmetic::RankOrder,
            (Some(Reduction::Sum | Reduction::Prod), true, _) => Arithmetic::TwoRoundings,
            _ => Arithmetic::Free,
        }
    }

    /// Whether the algorithm or the slab size can change the result's bits, in a group of `size`. Two terms give
    /// the same bits in either order, unless they are compressed.
    pub(crate) fn depends_on_order(signature: &Signature, size: u32) -> bool {
        let is_exact = signature.dtype.is_integer() || signature.dtype == Dtype::Bool;
        let rounds = matches!(signature.reduction, Some(Reduction::Sum | Reduction::Prod | Reduction::Avg));
        rounds && !is_exact && size > 2 && Arithmetic::of(signature).combines_locally()
            || signature.compression.is_some()
    }

    /// Whether a node may combine its ranks' inputs before it sends them.
    pub fn combines_locally(self) -> bool {
        matches!(self, Arithmetic::Free | Arithmetic::TwoRoundings | Arithmetic::Compressed)
    }

    /// Whether one left fold may be cut into several combines.
    pub(crate) fn cuts_folds(self) -> bool {
        matches!(self, Arithmetic::Free | Arithmetic::RankOrder)
    }
}
