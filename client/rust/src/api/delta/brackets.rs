//! Automatic mode: the program brackets a sequential loop, and page faults make the marks.

use muster_api::{Blocks, Error, Extent, Result};

use crate::{
    api::pending::Pending,
    delta::{
        faults::Guard,
        marking::Bracket,
        pages::{LEAST_GUARDED_PAGES, Pages, Reader, Spoiled, Writer, made_from_junk, page_size},
    },
    wait::Idle,
};

fn is_worth_guarding(buffer: Extent) -> bool {
    buffer.len >= LEAST_GUARDED_PAGES * page_size()
}

/// The automatic mode of a [delta call](crate::Group::post_delta) on an arena buffer.
///
/// While a bracket is open the library handles `SIGSEGV`, and passes faults that are not its own to
/// the handler that it found. A system call on a protected part of the buffer fails with `EFAULT`.
impl Pending {
    fn check_bracket(&mut self, buffer: Option<Extent>) -> Result<()> {
        if self.delta()?.0.bracket.is_some() {
            return Err(Error::invalid("request", "it has a bracket open already"));
        }
        if buffer
            .is_some_and(|buffer| buffer.len > 0 && !self.handle.member.session.arena.holds(&Blocks::single(buffer)))
        {
            return Err(Error::invalid("buffer", "automatic mode needs one that was allocated in shared memory"));
        }
        Ok(())
    }

    fn close_bracket(&mut self, bracket: Bracket) -> Result<Option<Guard>> {
        let (marking, _) = self.delta()?;
        if marking.bracket.take_if(|open| *open == bracket).is_none() {
            let name = if bracket == Bracket::Writing { "writing" } else { "reading" };
            return Err(Error::invalid("request", format!("it has no {name} bracket open")));
        }
        Ok(marking.guard.take())
    }

    /// Opens a bracket in which the program writes the input from front to back. A write to one
    /// increment sends all but the one before it. At a rank without input it does nothing.
    ///
    /// # Safety
    /// Until the bracket is closed, the buffer is written only in that order, and nothing changes
    /// the protection of its pages or the handler of `SIGSEGV`.
    pub unsafe fn begin_writing(&mut self) -> Result<()> {
        let input = self.delta()?.0.input;
        self.check_bracket(input)?;
        let (marking, in_flight) = self.delta()?;
        let in_place = input.zip(marking.output).is_some_and(|(input, output)| input.overlaps(output));
        if input.is_some() && marking.marked > 0 {
            return Err(Error::invalid("request", "a writing bracket must come before any mark"));
        }
        if let Some((input, in_flight)) = input.zip(in_flight) {
            // Results may land on a first page that is shared, and would hide the program's own writes there.
            let is_watchable = !in_place || input.offset % page_size() == 0;
            let watched = in_flight.lies_shared().0 && is_worth_guarding(input) && is_watchable;
            let step = watched.then_some(marking.increment * marking.element);
            // SAFETY: the input is part of an arena buffer, which lives as long as the operation.
            let writer = unsafe { Writer::new(in_flight.watermarks(), input, step, in_place) };
            marking.guard = Some(Guard::new(Pages::Writer(writer))?);
        }
        marking.bracket = Some(Bracket::Writing);
        Ok(())
    }

    /// Closes the bracket and marks the rest. If the program went back to a part that was sent
    /// already, it aborts the group and says so.
    pub fn end_writing(&mut self) -> Result<()> {
        let spoiled = self.close_bracket(Bracket::Writing)?.and_then(Guard::close);
        let element = self.delta()?.0.element;
        match spoiled {
            Some(Spoiled::At(byte)) => {
                let reason = format!(
                    "element {} was touched after it had been sent: write from front to back, or use a larger increment",
                    byte / element
                );
                Err(self.fail_with(Error::invalid("buffer", reason)))
            }
            Some(Spoiled::Junk) => Err(self.fail_with(made_from_junk())),
            None if self.owes_input() => self.ready(self.input_count()),
            None => Ok(()),
        }
    }

    /// Opens a bracket in which a read of output that has not arrived waits for it. Returns false,
    /// with no bracket open, if `idle` ended the wait for a start that cannot be protected. At a
    /// rank without output it does nothing.
    ///
    /// If the operation fails, the loop runs on over junk and [`Pending::end_reading`] says so.
    /// Until then no other delta call of this process passes anything on: each fails instead.
    ///
    /// # Safety
    /// Until the bracket is closed, nothing changes the protection of the buffer's pages or the
    /// handler of `SIGSEGV`.
    pub unsafe fn begin_reading(&mut self, idle: Idle) -> Result<bool> {
        let output = self.delta()?.0.output;
        self.check_bracket(output)?;
        if let Some(output) = output {
            if self.owes_input() {
                return Err(self.unmarked("request", "its output cannot be read"));
            }
            // Bools are made 0 or 1 as they arrive, which a fault cannot do.
            let watched = is_worth_guarding(output) && self.bools.is_none();
            let (marking, in_flight) = self.delta()?;
            let (element, step) = (marking.element, marking.increment * marking.element);
            let watched = watched && in_flight.is_some_and(|in_flight| in_flight.lies_shared().1);
            let unwatched =
                if watched { output.offset.next_multiple_of(page_size()) - output.offset } else { output.len };
            if self.arrive(unwatched.div_ceil(element), idle, None)?.is_none() {
                return Ok(false);
            }
            if watched && let (marking, Some(in_flight)) = self.delta()? {
                // SAFETY: the output is part of an arena buffer that has its pages to itself, and outlives the operation.
                let reader = unsafe { Reader::new(in_flight.watermarks(), output, step) };
                marking.guard = Some(Guard::new(Pages::Reader(reader))?);
            }
        }
        self.delta()?.0.bracket = Some(Bracket::Reading);
        Ok(true)
    }

    /// Closes the bracket. Only if this succeeds was all that the program read in it valid.
    pub fn end_reading(&mut self) -> Result<()> {
        self.close_bracket(Bracket::Reading)?;
        self.test().map(drop)
    }
}
