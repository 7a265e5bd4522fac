//! Carries the ranks' output to the command's own, through [`Lines`].

use std::{
    fs::File,
    io::{self, IsTerminal, Read, Write},
    mem,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    process::Command,
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    buffer::spare_capacity,
    event::{
        PollFd, PollFlags,
        epoll::{self, CreateFlags, EventData, EventFlags},
        poll,
    },
    io::{Errno, ioctl_fionbio},
};

use super::lines::Lines;

/// A source that is armed anew after each read is reported in the order in which the ranks wrote.
const READABLE: EventFlags = EventFlags::IN.union(EventFlags::ONESHOT);
/// Stands for the pipe whose end says that the job is over.
const OVER: u64 = u64::MAX;

/// The command's stdout or stderr, or both if they are one file, and all that leads to it.
struct Stream {
    out: File,
    lines: Lines,
    sources: Vec<Option<File>>,
    epoll: OwnedFd,
}

/// The streams, while the ranks are being started.
pub(super) struct Streams {
    streams: Vec<Stream>,
    /// How many digits a label has, if there are labels.
    digits: Option<usize>,
}

/// The threads that serve the streams. Meanwhile this process's own stderr is one more source.
pub(super) struct Relay {
    stderr: OwnedFd,
    /// Closed when the job is over.
    running: Option<io::PipeWriter>,
    outcomes: Receiver<io::Result<()>>,
}

impl Streams {
    pub(super) fn new(ranks: usize, has_labels: bool) -> io::Result<Streams> {
        let mut files = vec![File::from(io::stdout().as_fd().try_clone_to_owned()?)];
        files.push(io::stderr().as_fd().try_clone_to_owned()?.into());
        // One pipe for both keeps a rank's output in order.
        files.dedup_by_key(|file| file.metadata().ok().map(|found| (found.dev(), found.ino())));
        let stream = |out: File| {
            let (lines, epoll) = (Lines::new(out.is_terminal()), epoll::create(CreateFlags::CLOEXEC)?);
            Ok(Stream { out, lines, sources: Vec::new(), epoll })
        };
        let streams = files.into_iter().map(stream).collect::<io::Result<_>>()?;
        Ok(Streams { streams, digits: has_labels.then(|| (ranks - 1).to_string().len()) })
    }

    pub(super) fn connect(&mut self, rank: usize, command: &mut Command) -> io::Result<()> {
        let label = self.digits.map(|digits| format!("{rank:digits$}: ")).unwrap_or_default();
        let stdout = self.streams[0].add_source(label.clone(), rank == 0)?;
        let stderr =
            self.streams.get_mut(1).map_or_else(|| stdout.try_clone(), |own| own.add_source(label, rank == 0))?;
        command.stdout(stdout).stderr(stderr);
        Ok(())
    }

    pub(super) fn relay(mut self) -> io::Result<Relay> {
        let (stderr, (over, running)) = (io::stderr().as_fd().try_clone_to_owned()?, io::pipe()?);
        let last = self.streams.len() - 1;
        let own = self.streams[last].add_source(String::new(), false)?;
        let (sender, outcomes) = mpsc::channel();
        for stream in self.streams {
            let (sender, over) = (sender.clone(), over.try_clone()?);
            epoll::add(&stream.epoll, &over, EventData::new_u64(OVER), READABLE)?;
            // Each has a thread, so that errors still show while nobody reads stdout.
            thread::Builder::new().name("muster-output".into()).spawn(move || (sender.send(stream.run()), over))?;
        }
        set_stderr(&own);
        Ok(Relay { stderr, running: Some(running), outcomes })
    }
}

fn set_stderr(file: &OwnedFd) {
    // SAFETY: descriptor 2 stays open, and no object owns it.
    unsafe { libc::dup2(file.as_raw_fd(), libc::STDERR_FILENO) };
}

impl Relay {
    /// Writes out the rest, unless `gives_up` says so first. A reader that has gone is no error.
    pub(super) fn finish(mut self, mut gives_up: impl FnMut() -> bool) -> io::Result<()> {
        set_stderr(&self.stderr);
        self.running = None;
        let mut outcome = Ok(());
        loop {
            match self.outcomes.recv_timeout(Duration::from_millis(100)) {
                Ok(Err(cause)) if cause.kind() != io::ErrorKind::BrokenPipe => outcome = Err(cause),
                Err(RecvTimeoutError::Disconnected) => return outcome,
                Err(RecvTimeoutError::Timeout) if gives_up() => return outcome,
                _ => {}
            }
        }
    }
}

impl Stream {
    /// Gives the end to write to. For a terminal that is a terminal, so that programs keep their colours and flush
    /// each line.
    fn add_source(&mut self, label: String, has_stdin: bool) -> io::Result<OwnedFd> {
        let pipe = || io::pipe().map(|(reader, writer)| (OwnedFd::from(reader).into(), writer.into()));
        let (reader, writer) = terminal_like(&self.out).map_or_else(pipe, Ok)?;
        ioctl_fionbio(&reader, true)?;
        epoll::add(&self.epoll, &reader, EventData::new_u64(self.sources.len() as u64), READABLE)?;
        self.sources.push(Some(reader));
        self.lines.add_source(label, has_stdin);
        Ok(writer)
    }

    /// After an error the sources close, so that the ranks learn of it as they would of a closed pipe.
    fn run(mut self) -> io::Result<()> {
        let (mut events, mut buffer, mut text) = (Vec::with_capacity(64), vec![0; 64 << 10], Vec::new());
        // Time in which the reader holds us up counts against no rank.
        let (mut start, mut wake) = (Instant::now(), None::<Duration>);
        let (mut unarmed, mut is_over) = (Vec::new(), false);
        while self.sources.iter().any(Option::is_some) {
            let limit = wake.map(|wake| wake.saturating_sub(start.elapsed()));
            let limit = if is_over && unarmed.is_empty() { Some(Duration::ZERO) } else { limit };
            let limit = limit.and_then(|limit| limit.try_into().ok());
            match epoll::wait(&self.epoll, spare_capacity(&mut events), limit.as_ref()) {
                Err(Errno::INTR) => continue,
                outcome => outcome?,
            };
            let mut ready: Vec<u64> = events.drain(..).map(|event| event.data.u64()).collect();
            if is_over && ready.is_empty() {
                // A process outside the job may hold a source open.
                ready.extend((0..self.sources.len() as u64).filter(|&index| self.lines.has_room(index as usize)));
            }
            for index in ready {
                is_over |= index == OVER;
                let Some(Some(source)) = self.sources.get_mut(index as usize) else { continue };
                // A terminal ends with an error.
                let length = match source.read(&mut buffer) {
                    Err(cause) if cause.kind() == io::ErrorKind::WouldBlock && !is_over => None,
                    outcome => Some(outcome.unwrap_or(0)),
                };
                if let Some(length) = length {
                    self.lines.put(index as usize, &buffer[..length], start.elapsed());
                }
                if length == Some(0) { self.sources[index as usize] = None } else { unarmed.push(index) }
            }
            wake = self.lines.take(start.elapsed(), &mut text);
            for index in unarmed.extract_if(.., |index| self.lines.has_room(*index as usize)) {
                if let Some(source) = &self.sources[index as usize] {
                    epoll::modify(&self.epoll, source, EventData::new_u64(index), READABLE)?;
                }
            }
            let before = Instant::now();
            self.write(&mut text)?;
            start += before.elapsed();
        }
        self.lines.finish(&mut text);
        self.write(&mut text)
    }

    fn write(&mut self, text: &mut Vec<u8>) -> io::Result<()> {
        let mut rest = &text[..];
        while !rest.is_empty() {
            match self.out.write(rest) {
                Ok(written) => rest = &rest[written..],
                // Another program that shares the file may have made it non-blocking.
                Err(cause) if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                    _ = poll(&mut [PollFd::new(&self.out, PollFlags::OUT)], None);
                }
                Err(cause) => return Err(cause),
            }
        }
        text.clear();
        Ok(())
    }
}

/// Both ends of a new terminal of the same size that changes no byte, if `real` is a terminal and the system has one left.
fn terminal_like(real: &File) -> Option<(File, OwnedFd)> {
    let mut options = File::options();
    let reader =
        real.is_terminal().then(|| options.read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx"));
    let reader = reader?.ok()?;
    // SAFETY: both files are open, all zeros is a value of either struct, and the new descriptor is checked.
    unsafe {
        let (mut size, mut modes): (libc::winsize, libc::termios) = mem::zeroed();
        libc::ioctl(real.as_raw_fd(), libc::TIOCGWINSZ, &mut size);
        libc::ioctl(reader.as_raw_fd(), libc::TIOCSWINSZ, &size);
        libc::tcgetattr(reader.as_raw_fd(), &mut modes);
        modes.c_oflag &= !libc::OPOST;
        libc::tcsetattr(reader.as_raw_fd(), libc::TCSANOW, &modes);
        libc::unlockpt(reader.as_raw_fd());
        let writer =
            libc::ioctl(reader.as_raw_fd(), libc::TIOCGPTPEER, libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC);
        (writer >= 0).then(|| (reader, OwnedFd::from_raw_fd(writer)))
    }
}
