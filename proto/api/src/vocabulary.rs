//! The words of an operation. Each enum has the numbers of its namesake in `types.proto`.

use std::fmt;

use strum::{Display, EnumString, FromRepr, IntoStaticStr, VariantArray};

use crate::{Error, Result};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $inner);

        impl $name {
            /// The number, for indexing.
            #[inline]
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number!(
    /// A process's place in a job or a group.
    Rank(u32)
);
number!(
    /// A daemon's place in a job or a group.
    Node(u32)
);
number!(
    /// A number of elements. Plain `u64`s are bytes.
    Count(u64)
);

/// What an operation does. `types.proto` lists each kind's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, FromRepr, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Kind {
    Barrier = 1,
    Broadcast,
    Reduce,
    Allreduce,
    Gather,
    Gatherv,
    Scatter,
    Scatterv,
    Allgather,
    Allgatherv,
    ReduceScatter,
    ReduceScatterv,
    Alltoall,
    Alltoallv,
    Scan,
    Exscan,
    Send,
    Recv,
}

impl Kind {
    /// Whether one rank is the source or the destination of all data.
    #[inline]
    pub fn has_root(self) -> bool {
        use Kind::*;
        matches!(self, Broadcast | Reduce | Gather | Gatherv | Scatter | Scatterv)
    }

    /// Whether no rank's call ends before all ranks have called.
    #[inline]
    pub fn waits_for_all(self) -> bool {
        self.is_collective() && !self.has_root() && !matches!(self, Kind::Scan | Kind::Exscan)
    }

    /// Whether it takes a reduction.
    #[inline]
    pub fn reduces(self) -> bool {
        use Kind::*;
        matches!(self, Reduce | Allreduce | ReduceScatter | ReduceScatterv | Scan | Exscan)
    }

    /// Whether the blocks may differ in length.
    #[inline]
    pub fn is_uneven(self) -> bool {
        use Kind::*;
        matches!(self, Gatherv | Scatterv | Allgatherv | ReduceScatterv | Alltoallv)
    }

    /// Whether every rank of the group calls it.
    #[inline]
    pub fn is_collective(self) -> bool {
        !matches!(self, Kind::Send | Kind::Recv)
    }

    /// Whether an input has a block for each rank.
    #[inline]
    pub fn splits_input(self) -> bool {
        use Kind::*;
        matches!(self, Scatter | Scatterv | ReduceScatter | ReduceScatterv | Alltoall | Alltoallv)
    }

    /// Whether an output has a block for each rank.
    #[inline]
    pub fn splits_output(self) -> bool {
        use Kind::*;
        matches!(self, Gather | Gatherv | Allgather | Allgatherv | Alltoall | Alltoallv)
    }

    /// The number of blocks in the input of `rank`. A barrier has one, which is empty.
    #[inline]
    pub fn input_blocks(self, rank: Rank, root: Rank, size: u32) -> u32 {
        match self {
            Kind::Recv => 0,
            Kind::Broadcast | Kind::Scatter | Kind::Scatterv if rank != root => 0,
            _ if self.splits_input() => size,
            _ => 1,
        }
    }

    /// The number of blocks in the output of `rank`. A barrier has one, which is empty.
    #[inline]
    pub fn output_blocks(self, rank: Rank, root: Rank, size: u32) -> u32 {
        match self {
            Kind::Send => 0,
            Kind::Broadcast if rank == root => 0,
            Kind::Reduce | Kind::Gather | Kind::Gatherv if rank != root => 0,
            Kind::Exscan if rank == Rank(0) => 0,
            _ if self.splits_output() => size,
            _ => 1,
        }
    }
}

/// The type of an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, FromRepr, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Dtype {
    I8 = 1,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    Bool,
    F16,
    Bf16,
    F32,
    F64,
    ComplexF32,
    ComplexF64,
}

impl Dtype {
    /// The bytes in one value.
    #[inline]
    pub fn size(self) -> u64 {
        use Dtype::*;
        match self {
            I8 | U8 | Bool => 1,
            I16 | U16 | F16 | Bf16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 | ComplexF32 => 8,
            ComplexF64 => 16,
        }
    }

    /// The bytes in one element under `reduction`, which may add an index to the value.
    #[inline]
    pub fn element_size(self, reduction: Option<Reduction>) -> u64 {
        if reduction.is_some_and(Reduction::is_located) { 16 } else { self.size() }
    }

    /// Whether it is a signed or unsigned integer.
    #[inline]
    pub fn is_integer(self) -> bool {
        self as u8 <= Dtype::U64 as u8
    }

    /// Whether it is f16 or bf16, which accumulate in f32.
    #[inline]
    pub fn is_half(self) -> bool {
        matches!(self, Dtype::F16 | Dtype::Bf16)
    }

    /// Whether it has a real and an imaginary part.
    #[inline]
    pub fn is_complex(self) -> bool {
        matches!(self, Dtype::ComplexF32 | Dtype::ComplexF64)
    }
}

/// How elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, FromRepr, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[repr(u8)]
pub enum Reduction {
    /// The sum. Integers wrap, and for bool it is "or".
    Sum = 1,
    /// The product. Integers wrap, and for bool it is "and".
    Prod,
    /// The least value; NaN if any is NaN, and -0 is below +0.
    Min,
    /// The greatest value; NaN if any is NaN, and +0 is above -0.
    Max,
    /// The sum divided by the number of its terms. Integers round toward zero.
    Avg,
    /// 1 if no value is zero, else 0.
    Land,
    /// 1 if some value is not zero, else 0.
    Lor,
    /// 1 if an odd number of values are not zero, else 0.
    Lxor,
    /// Bitwise and.
    Band,
    /// Bitwise or.
    Bor,
    /// Bitwise exclusive or.
    Bxor,
    /// The least value with its index; of equal values, the one with the lowest index.
    MinLoc,
    /// The greatest value with its index; of equal values, the one with the lowest index.
    MaxLoc,
}

impl Reduction {
    /// Whether an element is 16 bytes: the value at 0, and an `i64` index at 8.
    #[inline]
    pub fn is_located(self) -> bool {
        matches!(self, Reduction::MinLoc | Reduction::MaxLoc)
    }

    /// Refuses a type on which this reduction has no meaning.
    #[inline]
    pub fn check(self, dtype: Dtype) -> Result<()> {
        use Reduction::*;
        let (fits, needs) = match self {
            Sum | Prod => return Ok(()),
            Avg => (dtype != Dtype::Bool, "numbers"),
            Min | Max | MinLoc | MaxLoc => (!dtype.is_complex(), "values that have an order"),
            Land | Lor | Lxor | Band | Bor | Bxor => (dtype.is_integer() || dtype == Dtype::Bool, "integers or bool"),
        };
        if fits { Ok(()) } else { Err(Error::invalid("reduction", format!("{self} needs {needs}, not {dtype}"))) }
    }
}

/// The form in which a sum or an average of f32 crosses the network. Terms are still added as f32, all ranks of an
/// allreduce get the same bits, and a group on one node is not compressed at all.
///
/// With P ranks, an element of a sum is off by at most (1/125 + P/2^23) M + P/2^133, where M adds up a magnitude from
/// each rank. In a group that spans racks or zones, 1/125 becomes 1/83. Infinities and NaNs stay in their own elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, FromRepr, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[repr(u8)]
pub enum Compression {
    /// Half the bytes. The magnitude is the element's own.
    Bf16 = 1,
    /// 17/64 of the bytes. The magnitude is the greatest finite one in the element's aligned run of 64.
    Int8,
}

impl Compression {
    /// About how many times fewer bytes it sends: a power of two.
    pub fn ratio(self) -> u64 {
        if self == Compression::Bf16 { 2 } else { 4 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ErrorKind, v1};

    fn assert_same<T: VariantArray + fmt::Display + Copy>(prefix: &str, name_of: impl Fn(T) -> &'static str) {
        for &word in T::VARIANTS {
            assert_eq!(name_of(word), format!("{prefix}_{word}").to_uppercase());
        }
    }

    #[test]
    fn every_word_has_the_number_of_its_namesake_in_the_proto_file() {
        assert_same("kind", |word: Kind| v1::Kind::try_from(word as i32).unwrap().as_str_name());
        assert_same("dtype", |word: Dtype| v1::Dtype::try_from(word as i32).unwrap().as_str_name());
        assert_same("reduction", |word: Reduction| v1::Reduction::try_from(word as i32).unwrap().as_str_name());
        assert_same("compression", |word: Compression| v1::Compression::try_from(word as i32).unwrap().as_str_name());
        assert_same("error_kind", |word: ErrorKind| v1::ErrorKind::try_from(word as i32).unwrap().as_str_name());
    }
}
