//! How far a delta call has got.

use std::{collections::HashMap, sync::Arc};

use muster_api::{Error, Extent, Kind, Result, Signature};
use muster_shm::rings::Forecast;
use parking_lot::Mutex;

use super::{faults::Guard, increment};
use crate::staging::Buffers;

/// A program that calls with more signatures than this asks its daemon again.
const MOST_FORECASTS: usize = 256;

/// What a rank's delta calls on one group share.
#[derive(Default)]
pub(crate) struct Deltas {
    forecasts: Mutex<HashMap<Signature, Forecast>>,
    /// Each of them that still owes input has a clone.
    unmarked: Arc<()>,
}

impl Deltas {
    pub(crate) fn any_unmarked(&self) -> bool {
        Arc::strong_count(&self.unmarked) > 1
    }

    fn forecast(&self, signature: Signature, ask: impl FnOnce(Signature) -> Result<Forecast>) -> Result<Forecast> {
        let (known, signature) = (&self.forecasts, Signature { tag: 0, refused: 0, ..signature });
        if let Some(&forecast) = known.lock().get(&signature) {
            return Ok(forecast);
        }
        let forecast = ask(signature)?;
        let mut known = known.lock();
        if known.len() >= MOST_FORECASTS {
            known.clear();
        }
        known.insert(signature, forecast);
        Ok(forecast)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bracket {
    Writing,
    Reading,
}

/// How far a delta call has got. Counts are in elements.
#[derive(Default)]
pub(crate) struct Marking {
    pub(crate) element: u64,
    pub(crate) count: u64,
    /// The buffers, by address. A side that the rank does not have is absent.
    pub(crate) input: Option<Extent>,
    pub(crate) output: Option<Extent>,
    /// A power of two.
    pub(crate) slab: u64,
    pub(crate) increment: u64,
    pub(crate) marked: u64,
    /// A mark below this completes no slab, so the daemon need not hear of it.
    pub(crate) worth_giving: u64,
    pub(crate) arrived: u64,
    /// Counts the call among its group's unmarked ones, while it owes input.
    pub(crate) owes_input: Option<Arc<()>>,
    pub(crate) bracket: Option<Bracket>,
    /// Protects the pages of a bracket. It raises the marks of the operation's slot, so it must go before the slot does.
    pub(crate) guard: Option<Guard>,
}

impl Marking {
    /// `ask` asks the daemon how an operation would run.
    pub(crate) fn new(
        deltas: &Deltas,
        buffers: &Buffers,
        ask: impl FnOnce(Signature) -> Result<Forecast>,
    ) -> Result<Marking> {
        let Buffers { signature, input, output, .. } = buffers;
        let (kind, element, count) = (signature.kind, signature.element_size(), signature.count.0);
        if !matches!(kind, Kind::Send | Kind::Recv | Kind::Broadcast | Kind::Reduce | Kind::Allreduce) {
            return Err(Error::invalid("delta", "only send, recv, broadcast, reduce and allreduce have a delta form"));
        }
        let forecast = deltas.forecast(*signature, ask)?;
        let [input, output] = [input, output].map(|side| side.blocks().iter().next());
        let owes_input = (input.is_some() && count > 0).then(|| deltas.unmarked.clone());
        let slab = (forecast.slab / element).max(1);
        let increment = (increment::best_bytes(signature.bytes(), forecast) / element).min(count).max(1);
        let worth_giving = slab.min(count);
        Ok(Marking { element, count, input, output, slab, increment, worth_giving, owes_input, ..Marking::default() })
    }

    /// The operation has ended, or is no longer watched.
    pub(crate) fn end(&mut self) {
        (self.owes_input, self.guard) = (None, None);
    }

    pub(crate) fn check_within(&self, count: u64) -> Result<()> {
        if count > self.count {
            return Err(Error::invalid("count", format!("{count} is past the end of {} elements", self.count)));
        }
        Ok(())
    }
}
