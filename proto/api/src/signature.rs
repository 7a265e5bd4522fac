//! What the ranks of one operation must agree on.

use std::fmt;

use crate::{Compression, Count, Dtype, Error, ErrorKind, Kind, Rank, Reduction, Result};

/// As a receive's source or tag: any.
pub const ANY: u32 = u32::MAX;
/// As a receive's source: any, and unlike with [`ANY`] it goes on waiting after a death, until no other rank is left.
/// The number between the two stands for a rank that is too large to be passed.
pub const ANY_LIVING: u32 = ANY - 2;

/// An operation's kind, root, count, dtype and reduction, and how its algorithm is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    /// What it does.
    pub kind: Kind,
    /// `U8` for a barrier.
    pub dtype: Dtype,
    /// Present if the kind reduces.
    pub reduction: Option<Reduction>,
    /// Present if the data is compressed between nodes.
    pub compression: Option<Compression>,
    /// The root; for a send or a receive, the peer; else rank 0.
    pub root: Rank,
    /// The elements in one block. In an allgatherv or an uneven reduce-scatter, those in all the
    /// blocks. Zero in the other uneven kinds, whose counts are compared pair by pair.
    pub count: Count,
    /// The tag of a send or a receive; else 0.
    pub tag: u32,
    /// The id of a forced algorithm, or 0.
    pub forced: u8,
    /// Whether it combines in rank order.
    pub reproducible: bool,
    /// In a collective, how many of the rank's earlier ones on the group were refused. Those took no place in the order.
    pub refused: u16,
}

impl Signature {
    /// A signature with root 0, tag 0, no reduction and a free choice of algorithm.
    pub fn new(kind: Kind, dtype: Dtype, count: Count) -> Self {
        Signature {
            kind,
            dtype,
            reduction: None,
            compression: None,
            root: Rank(0),
            count,
            tag: 0,
            forced: 0,
            reproducible: false,
            refused: 0,
        }
    }

    /// The bytes in one element.
    #[inline]
    pub fn element_size(&self) -> u64 {
        self.dtype.element_size(self.reduction)
    }

    /// The bytes in `count` elements.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.count.0.saturating_mul(self.element_size())
    }

    /// The source of a receive, unless it takes from any.
    #[inline]
    pub fn source(&self) -> Option<Rank> {
        (!matches!(self.root.0, ANY | ANY_LIVING)).then_some(self.root)
    }

    /// Refuses what no rank of a group of `size` could have meant.
    #[inline]
    pub fn check(&self, size: u32) -> Result<()> {
        let any_allowed = self.kind == Kind::Recv;
        if self.root.0 >= size && !(any_allowed && self.source().is_none()) {
            let argument = match self.kind {
                Kind::Send => "dest",
                Kind::Recv => "source",
                _ => "root",
            };
            return Err(Error::invalid(argument, format!("rank {} is not in a group of {size}", self.root)));
        }
        if self.tag > i32::MAX as u32 && !(any_allowed && self.tag == ANY) {
            return Err(Error::invalid("tag", format!("{} is not below 2^31", self.tag)));
        }
        if self.compression.is_some() {
            self.check_compression()?;
        }
        match (self.reduction, self.kind.reduces()) {
            (Some(reduction), true) => reduction.check(self.dtype),
            (None, false) => Ok(()),
            (None, true) => Err(Error::invalid("reduction", format!("{} needs one", self.kind))),
            (Some(_), false) => Err(Error::invalid("reduction", format!("{} takes none", self.kind))),
        }
    }

    #[cold]
    fn check_compression(&self) -> Result<()> {
        let reason = match (self.kind, self.reduction) {
            (kind, _) if !matches!(kind, Kind::Allreduce | Kind::Reduce | Kind::ReduceScatter) => {
                format!("it is for allreduce, reduce and reduce_scatter, not {kind}")
            }
            (_, Some(other)) if !matches!(other, Reduction::Sum | Reduction::Avg) => {
                format!("it is for sum and avg, not {other}")
            }
            _ if self.dtype != Dtype::F32 => format!("it is for f32, not {}: convert the data first", self.dtype),
            _ if self.reproducible => "its result depends on the placement, which reproducible mode forbids".into(),
            _ => return Ok(()),
        };
        Err(Error::invalid("compress", reason))
    }

    /// The form that it takes in rings, on boards and on links.
    #[inline]
    pub fn to_words(&self) -> [u64; 3] {
        let reduction = self.reduction.map_or(0, |reduction| reduction as u8);
        let [low, high] = self.refused.to_le_bytes();
        let (reproducible, compression) = (self.reproducible.into(), self.compression.map_or(0, |form| form as u8));
        let small = [self.kind as u8, self.dtype as u8, reduction, self.forced, reproducible, low, high, compression];
        [u64::from_le_bytes(small), u64::from(self.root.0) | u64::from(self.tag) << 32, self.count.0]
    }

    /// Reads untrusted words.
    #[inline]
    pub fn from_words(words: [u64; 3]) -> Option<Self> {
        let [kind, dtype, reduction, forced, reproducible, low, high, compression] = words[0].to_le_bytes();
        Some(Signature {
            kind: Kind::from_repr(kind)?,
            dtype: Dtype::from_repr(dtype)?,
            reduction: if reduction == 0 { None } else { Some(Reduction::from_repr(reduction)?) },
            compression: if compression == 0 { None } else { Some(Compression::from_repr(compression)?) },
            root: Rank(words[1] as u32),
            tag: (words[1] >> 32) as u32,
            count: Count(words[2]),
            forced,
            reproducible: reproducible != 0,
            refused: u16::from_le_bytes([low, high]),
        })
    }

    /// The error for operation number `sequence`, which two ranks called differently.
    #[cold]
    pub fn mismatch(sequence: u64, (a, first): (Rank, &Signature), (b, second): (Rank, &Signature)) -> Error {
        if first.refused != second.refused {
            let (erring, other) = if first.refused > second.refused { (a, b) } else { (b, a) };
            let what = format!("had a collective refused that rank {other} did not, so their calls are out of step");
            return Error::of_ranks(ErrorKind::Mismatch, [erring.0], what)
                .context(format_args!("operation #{sequence}"));
        }
        let message = format!("operation #{sequence}: rank {a} called {first}, but rank {b} called {second}");
        Error::new(ErrorKind::Mismatch, message)
    }

    /// The error for a block that its two ends count differently. Lengths are in bytes.
    #[cold]
    pub fn count_mismatch(&self, sequence: u64, (a, sent): (Rank, u64), (b, wanted): (Rank, u64)) -> Error {
        let (kind, dtype, size) = (self.kind, self.dtype, self.element_size());
        let (sent, wanted) = (sent / size, wanted / size);
        let message =
            format!("{kind} #{sequence}: rank {a} passed {sent} x {dtype} where rank {b} expects {wanted} x {dtype}");
        Error::new(ErrorKind::Mismatch, message)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        match self.kind {
            Kind::Barrier => {}
            Kind::Gatherv | Kind::Scatterv | Kind::Alltoallv => write!(f, " of {}", self.dtype)?,
            _ => write!(f, " of {} x {}", self.count, self.dtype)?,
        }
        if let Some(reduction) = self.reduction {
            write!(f, " ({reduction})")?;
        }
        if let Some(compression) = self.compression {
            write!(f, " compressed to {compression}")?;
        }
        if self.kind.has_root() {
            write!(f, " with root {}", self.root)?;
        }
        if self.forced != 0 {
            write!(f, " with algorithm {} forced", self.forced)?;
        }
        if self.reproducible {
            write!(f, " in reproducible mode")?;
        }
        Ok(())
    }
}
