//! Merges the output of several ranks so that their lines stay whole. It does no I/O.
//!
//! The start of a line is held back until its end comes. Only a prompt, a progress bar, binary data or a line too long
//! to hold is shown early. The others then wait for its end, but not for ever: its rank may be waiting for them.

use std::time::Duration;

/// How long the start of a line is held back, if it may be a prompt or a progress bar.
const HOLD: Duration = Duration::from_millis(100);
/// How long the others wait for the end of a line that has been begun, at a terminal and elsewhere.
const LINE_TIMEOUT_AT_TERMINAL: Duration = Duration::from_secs(2);
const LINE_TIMEOUT: Duration = Duration::from_secs(10);
/// So much at once comes from a full buffer, which ends in mid-line by chance.
const BLOCK: usize = 4000;
/// What may be held for all sources together, and for each however many there are.
const MOST_HELD: usize = 64 << 20;
const LEAST_EACH: usize = 64 << 10;

#[derive(Default)]
struct Source {
    label: String,
    held: Vec<u8>,
    /// How much of that is whole lines.
    whole: usize,
    since: Duration,
    has_stdin: bool,
    /// Whether somebody may be waiting to see the line that it has begun.
    is_urgent: bool,
    /// Whether that line has a carriage return, and so will be drawn again.
    is_redrawn: bool,
    is_binary: bool,
    has_ended: bool,
}

pub(super) struct Lines {
    sources: Vec<Source>,
    /// Those that hold something, the oldest first.
    waiting: Vec<usize>,
    /// Whose line has been shown in part, and since when.
    open: Option<(usize, Duration)>,
    last_byte: u8,
    is_terminal: bool,
}

impl Lines {
    pub(super) fn new(is_terminal: bool) -> Lines {
        Lines { sources: Vec::new(), waiting: Vec::new(), open: None, last_byte: b'\n', is_terminal }
    }

    /// Sources are numbered from zero, in the order of these calls.
    pub(super) fn add_source(&mut self, label: String, has_stdin: bool) {
        self.sources.push(Source { label, has_stdin, ..Source::default() });
    }

    pub(super) fn has_room(&self, source: usize) -> bool {
        self.sources[source].held.len() < LEAST_EACH.max(MOST_HELD / self.sources.len())
    }

    /// No bytes mean that the source has ended.
    pub(super) fn put(&mut self, index: usize, bytes: &[u8], now: Duration) {
        let source = &mut self.sources[index];
        source.has_ended = bytes.is_empty();
        if source.has_ended {
            return;
        }
        if source.held.is_empty() {
            source.since = now;
            self.waiting.push(index);
        }
        let whole = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        if whole > 0 {
            (source.whole, source.is_redrawn) = (source.held.len() + whole, false);
        }
        source.is_redrawn |= bytes[whole..].contains(&b'\r');
        source.is_binary |= bytes.contains(&0);
        let may_be_prompt = self.is_terminal || (source.has_stdin && bytes.len() < BLOCK);
        source.is_urgent = may_be_prompt || source.is_redrawn || source.is_binary;
        source.held.extend_from_slice(bytes);
    }

    /// Appends what can be shown, and returns when there will be more, unless that takes more input.
    pub(super) fn take(&mut self, now: Duration, out: &mut Vec<u8>) -> Option<Duration> {
        loop {
            if let Some((owner, _)) = self.open.filter(|&(owner, _)| !self.sources[owner].held.is_empty()) {
                self.show(owner, now, out);
                continue;
            }
            let due = self.waiting.iter().filter_map(|&index| Some((self.due(index)?, index)));
            // Whole lines go first, since they keep nobody waiting.
            let (when, next) = due.min_by_key(|&(when, index)| (when.max(now), self.sources[index].whole == 0))?;
            if when > now {
                return Some(when);
            }
            if let Some((owner, _)) = self.open.take() {
                let (owner, next) = (&self.sources[owner], &self.sources[next]);
                let is_drawn_over = owner.is_redrawn && !owner.has_ended && next.held.starts_with(b"\r");
                let is_data = owner.is_binary && owner.label.is_empty();
                if !is_drawn_over && !is_data {
                    self.last_byte = b'\n';
                    out.push(b'\n');
                }
            }
            self.show(next, now, out);
        }
    }

    /// Ends the last line if it has a label. Without labels, the output of one rank is left exactly as it was.
    pub(super) fn finish(&self, out: &mut Vec<u8>) {
        if self.open.is_some_and(|(owner, _)| !self.sources[owner].label.is_empty()) {
            out.push(b'\n');
        }
    }

    /// When what a source holds is to be shown.
    fn due(&self, index: usize) -> Option<Duration> {
        let source = &self.sources[index];
        let is_ready = source.whole > 0 || source.has_ended || !self.has_room(index);
        let ready = if is_ready { source.since } else { source.is_urgent.then(|| source.since + HOLD)? };
        let timeout = if self.is_terminal { LINE_TIMEOUT_AT_TERMINAL } else { LINE_TIMEOUT };
        Some(match self.open.map(|(owner, since)| (&self.sources[owner], since)) {
            Some((owner, since)) if !owner.has_ended && !owner.is_redrawn => ready.max(since) + timeout,
            _ => ready,
        })
    }

    /// Shows a source's whole lines, or else the part that it has.
    fn show(&mut self, index: usize, now: Duration, out: &mut Vec<u8>) {
        let source = &mut self.sources[index];
        let rest = source.held.split_off(if source.whole > 0 { source.whole } else { source.held.len() });
        let shown = std::mem::replace(&mut source.held, rest);
        for piece in shown.split_inclusive(|byte| b"\r\n".contains(byte)) {
            if self.last_byte == b'\n' || (self.last_byte == b'\r' && piece != b"\n") {
                out.extend_from_slice(source.label.as_bytes());
            }
            out.extend_from_slice(piece);
            self.last_byte = piece[piece.len() - 1];
        }
        self.open = (source.whole == 0).then(|| self.open.unwrap_or((index, now)));
        (source.whole, source.since) = (0, now);
        self.waiting.retain(|&other| other != index);
        if !source.held.is_empty() {
            self.waiting.push(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What three ranks' writes, each at a time in milliseconds, have come to after the last.
    fn merged(is_terminal: bool, has_labels: bool, writes: &[(u64, usize, &str)]) -> String {
        let (mut lines, mut out, mut wake) = (Lines::new(is_terminal), Vec::new(), None);
        for rank in 0..3 {
            lines.add_source(if has_labels { format!("{rank}: ") } else { String::new() }, rank == 0);
        }
        for &(time, rank, text) in writes {
            let now = Duration::from_millis(time);
            while let Some(when) = wake.filter(|&when| when <= now) {
                wake = lines.take(when, &mut out);
            }
            lines.put(rank, text.as_bytes(), now);
            wake = lines.take(now, &mut out);
        }
        lines.finish(&mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_line_in_a_log_stays_whole_however_slowly_it_comes() {
        assert_eq!(merged(false, false, &[(0, 1, "a"), (1, 2, "c\nd"), (99_000, 1, "b\n")]), "c\nab\n");
        let block = "x".repeat(4096);
        assert_eq!(
            merged(false, false, &[(0, 0, &block), (500, 1, "c\n"), (99_000, 0, "\n")]),
            format!("c\n{block}\n")
        );
    }

    #[test]
    fn a_prompt_is_shown_and_holds_the_others_back_only_for_a_while() {
        for is_terminal in [false, true] {
            assert_eq!(merged(is_terminal, false, &[(0, 0, "name? "), (200, 2, "")]), "name? ");
            assert_eq!(merged(is_terminal, false, &[(0, 0, "a"), (200, 1, "c\n"), (900, 0, "b\n")]), "ab\nc\n");
            assert_eq!(
                merged(is_terminal, true, &[(0, 0, "a"), (200, 1, "c\n"), (99_000, 0, "b\n")]),
                "0: a\n1: c\n0: b\n"
            );
        }
    }

    #[test]
    fn a_progress_bar_keeps_its_label_and_holds_nobody_back() {
        let writes = [(0, 1, "\r1%"), (200, 2, "\r2%"), (400, 0, "c\r\n")];
        assert_eq!(merged(false, false, &writes), "\r1%\r2%\nc\r\n");
        assert_eq!(merged(false, true, &writes), "1: \r1: 1%\r2: 2%\n0: c\r\n");
    }

    #[test]
    fn only_text_gains_a_newline_and_only_where_it_is_needed() {
        assert_eq!(merged(false, false, &[(0, 1, "a"), (0, 2, "b"), (1, 1, ""), (1, 2, "")]), "a\nb");
        assert_eq!(merged(false, true, &[(0, 1, "\na"), (1, 1, "")]), "1: \n1: a\n");
        assert_eq!(merged(false, false, &[(0, 1, "\0a"), (0, 2, "\0b"), (1, 1, ""), (1, 2, "")]), "\0a\0b");
    }

    #[test]
    fn a_line_too_long_to_hold_goes_out_before_its_end_and_stays_whole() {
        let long = "x".repeat(MOST_HELD / 3);
        assert!(merged(false, false, &[(0, 1, &long)]) == long);
        assert!(merged(false, false, &[(0, 1, &long), (1, 2, "c\n"), (2, 1, "\n")]) == long + "\nc\n");
    }
}
