//! A local rank's buffers in one operation.

use muster_shm::Region;

use crate::request::{Request, Ticket};

/// Watermarks count the bytes of each block.
#[derive(Debug)]
pub(crate) struct Caller {
    /// Absent once it has been answered, or if its output is to be thrown away.
    pub(crate) ticket: Option<Ticket>,
    pub(crate) input: Region,
    pub(crate) input_ready: u64,
    pub(super) output: Region,
    pub(super) in_place: bool,
    pub(super) input_taken: u64,
    pub(super) output_taken: u64,
    /// Whether its watermarks have risen since they were last reported.
    pub(super) moved: bool,
    /// The steps that still touch its buffers.
    pub(super) unfinished: usize,
}

impl Caller {
    #[inline]
    pub(crate) fn new(request: Request) -> Self {
        let Request { ticket, signature, input, output, input_ready, .. } = request;
        // Any other kind may overlap only in the rank's own block, which stays as it is.
        let in_place = signature.kind.reduces() && input.overlaps(&output);
        let (ticket, input_taken, output_taken, moved, unfinished) = (Some(ticket), 0, 0, false, 0);
        Caller { ticket, input, input_ready, output, in_place, input_taken, output_taken, moved, unfinished }
    }

    pub(crate) fn discarding() -> Self {
        Caller {
            ticket: None,
            input: Region::NONE,
            output: Region::NONE,
            in_place: false,
            input_ready: u64::MAX,
            input_taken: 0,
            output_taken: u64::MAX,
            moved: false,
            unfinished: 0,
        }
    }

    /// The bytes of each block below which the output may be written.
    #[inline]
    pub(super) fn output_room(&self) -> u64 {
        self.output_taken.saturating_add(self.output.window())
    }
}
