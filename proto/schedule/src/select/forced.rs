//! The algorithms that a user forces, as `MUSTER_ALGORITHM` words them.

use muster_api::{Error, Kind, Result, Signature};

use crate::algorithms::registry::{algorithm, algorithms, names};

/// For each kind, the id of a forced algorithm or 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Forced([u8; 32]);

impl Forced {
    /// Reads a list such as `allreduce=ring, broadcast=chain`. Case and spaces do not matter, and `-`
    /// may stand for `_`.
    pub fn parse(text: &str) -> Result<Forced> {
        let mut forced = Forced::default();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let Some((kind, name)) = entry.split_once('=') else {
                return Err(invalid(format!("{entry:?} is not of the form OPERATION=NAME, such as allreduce=ring")));
            };
            let (kind, name) = (parse_kind(kind)?, name.trim());
            let Some(algorithm) = algorithm(kind, &normalised(name)) else {
                return Err(invalid(format!("{kind} has no {name:?}; use one of: {}", names(algorithms(kind)))));
            };
            if ![0, algorithm.id].contains(&forced.get(kind)) {
                return Err(invalid(format!("two are given for {kind}; keep one")));
            }
            forced.0[kind as usize] = algorithm.id;
        }
        Ok(forced)
    }

    /// The signature with the algorithm that is forced for its kind, unless it has one.
    #[inline]
    pub fn apply(&self, signature: Signature) -> Signature {
        Signature {
            forced: if signature.forced != 0 { signature.forced } else { self.get(signature.kind) },
            ..signature
        }
    }

    /// The value for the `forced` of a signature of this kind.
    #[inline]
    pub fn get(&self, kind: Kind) -> u8 {
        self.0[kind as usize]
    }
}

fn parse_kind(text: &str) -> Result<Kind> {
    normalised(text).parse().ok().filter(|kind: &Kind| kind.is_collective()).ok_or_else(|| {
        let kinds = (1..).map_while(Kind::from_repr).filter(|kind| kind.is_collective());
        let kinds: Vec<&str> = kinds.map(Into::into).collect();
        invalid(format!("{:?} is not a collective operation; use one of: {}", text.trim(), kinds.join(", ")))
    })
}

fn normalised(word: &str) -> String {
    word.trim().to_ascii_lowercase().replace(['-', ' '], "_")
}

fn invalid(reason: String) -> Error {
    Error::invalid("algorithm", reason)
}
