//! The handler of `SIGSEGV`, which is installed only while some bracket is open.

use std::{
    ffi::{c_int, c_void},
    io, mem, process, ptr,
    sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, Ordering::SeqCst},
    thread,
};

use libc::{SA_ONSTACK, SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGSEGV, sigaction, siginfo_t};
use muster_api::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use super::pages::{Pages, Spoiled};

/// How many brackets a process may have open.
const MOST_BRACKETS: usize = 256;

struct Watched {
    pages: Pages,
    /// A forked child inherits the protection, but must not speak for its parent.
    process: u32,
}

/// Where the handler finds one bracket.
struct Entry {
    start: AtomicU64,
    end: AtomicU64,
    watched: AtomicPtr<Watched>,
    /// The handlers that may be using `watched`.
    users: AtomicU32,
}

static ENTRIES: [Entry; MOST_BRACKETS] = [const {
    Entry {
        start: AtomicU64::new(0),
        end: AtomicU64::new(0),
        watched: AtomicPtr::new(ptr::null_mut()),
        users: AtomicU32::new(0),
    }
}; MOST_BRACKETS];

/// What handled `SIGSEGV` before. It points into [`FOUND`].
static PREVIOUS: AtomicPtr<sigaction> = AtomicPtr::new(ptr::null_mut());

/// Every action that was ever found installed, since a handler on another thread may still be
/// reading one. Its lock also covers changes to the entries, and no handler takes it.
static FOUND: Mutex<Vec<&'static sigaction>> = Mutex::new(Vec::new());

type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// Returns the action for `SIGSEGV`, after which `new` replaces it.
fn exchange(new: Option<&sigaction>) -> sigaction {
    // SAFETY: zeros are a valid action, and both pointers are valid or null, so the call cannot fail.
    unsafe {
        let mut old = mem::zeroed();
        sigaction(SIGSEGV, new.map_or(ptr::null(), ptr::from_ref), &raw mut old);
        old
    }
}

fn action(handler: usize) -> sigaction {
    // The other stack is where a runtime's own handler expects to report that the first has overflowed.
    // SAFETY: zeros are a valid action.
    sigaction { sa_sigaction: handler, sa_flags: SA_SIGINFO | SA_ONSTACK | SA_RESTART, ..unsafe { mem::zeroed() } }
}

fn is_ours(action: &sigaction) -> bool {
    action.sa_sigaction == handle as Handler as usize
}

fn install(found: &mut Vec<&'static sigaction>) {
    let current = exchange(None);
    if is_ours(&current) {
        return;
    }
    let same = |known: &&sigaction| (known.sa_sigaction, known.sa_flags) == (current.sa_sigaction, current.sa_flags);
    let previous = found.iter().copied().find(same).unwrap_or_else(|| {
        found.push(Box::leak(Box::new(current)));
        found[found.len() - 1]
    });
    PREVIOUS.store(ptr::from_ref(previous).cast_mut(), SeqCst);
    exchange(Some(&action(handle as Handler as usize)));
}

fn previous() -> Option<&'static sigaction> {
    // SAFETY: it is null or points to a leaked action, which nothing changes.
    unsafe { PREVIOUS.load(SeqCst).as_ref() }
}

extern "C" fn handle(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`, and `errno` is this thread's own.
    let (code, address, errno) = unsafe { ((*info).si_code, (*info).si_addr() as u64, *libc::__errno_location()) };
    // A signal that a process sent has a code of zero or less, and no address.
    let is_fault = code > 0;
    let resolved = is_fault && ENTRIES.iter().any(|entry| entry.resolve(address));
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno };
    let Some(previous) = previous().filter(|_| !resolved) else { return };
    match previous.sa_sigaction {
        SIG_IGN if !is_fault => {}
        SIG_DFL | SIG_IGN => {
            // A fault comes again on return, and then ends the process as if we had never been here.
            exchange(Some(&action(SIG_DFL)));
            if !is_fault {
                // SAFETY: it has no preconditions.
                unsafe { libc::raise(signal) };
            }
        }
        handler => {
            if previous.sa_flags & SA_RESETHAND != 0 {
                exchange(Some(&action(SIG_DFL)));
            }
            // SAFETY: the program installed it as a handler of the type that its flags say. The kernel
            // restores the mask when this handler returns.
            unsafe {
                libc::pthread_sigmask(libc::SIG_BLOCK, &raw const previous.sa_mask, ptr::null_mut());
                if previous.sa_flags & libc::SA_NODEFER != 0 {
                    let mut only = mem::zeroed();
                    libc::sigaddset(&raw mut only, signal);
                    libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const only, ptr::null_mut());
                }
                if previous.sa_flags & SA_SIGINFO != 0 {
                    mem::transmute::<usize, Handler>(handler)(signal, info, context);
                } else {
                    mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal);
                }
            }
        }
    }
}

impl Entry {
    fn is_vacant(&self) -> bool {
        self.watched.load(SeqCst).is_null()
    }

    /// Returns whether the fault was this bracket's.
    fn resolve(&self, address: u64) -> bool {
        if !(self.start.load(SeqCst)..self.end.load(SeqCst)).contains(&address) {
            return false;
        }
        self.users.fetch_add(1, SeqCst);
        // SAFETY: a guard empties its entry, and waits for the users, before it frees what was there.
        let watched = unsafe { self.watched.load(SeqCst).as_ref() };
        match watched.filter(|watched| watched.pages.range().contains(&address)) {
            Some(watched) if watched.process == process::id() => watched.pages.fault(address),
            Some(watched) => watched.pages.unprotect(),
            // The bracket has just been closed, so the access succeeds when it is tried again.
            None => {}
        }
        self.users.fetch_sub(1, SeqCst);
        true
    }
}

/// Keeps a bracket's pages protected, and their faults handled, until dropped.
pub(crate) struct Guard {
    entry: &'static Entry,
}

impl Guard {
    pub(crate) fn new(pages: Pages) -> Result<Guard> {
        let (mut found, range) = (FOUND.lock(), pages.range());
        if ENTRIES.iter().any(|entry| entry.start.load(SeqCst) < range.end && range.start < entry.end.load(SeqCst)) {
            return Err(Error::invalid("buffer", "another bracket is open on it"));
        }
        let Some(entry) = ENTRIES.iter().find(|entry| entry.is_vacant()) else {
            return Err(Error::new(ErrorKind::Limit, format!("{MOST_BRACKETS} brackets are open: close some first")));
        };
        install(&mut found);
        entry.watched.store(Box::into_raw(Box::new(Watched { pages, process: process::id() })), SeqCst);
        entry.start.store(range.start, SeqCst);
        entry.end.store(range.end, SeqCst);
        drop(found);
        let guard = Guard { entry };
        guard.pages().protect().map_err(|cause: io::Error| Error::system("protect the buffer", cause))?;
        Ok(guard)
    }

    fn pages(&self) -> &Pages {
        // SAFETY: the entry holds what `new` put there until this guard is dropped.
        &unsafe { &*self.entry.watched.load(SeqCst) }.pages
    }

    /// Ends the protection, and says what a writing bracket has found wrong.
    pub(crate) fn close(self) -> Option<Spoiled> {
        self.pages().spoiled()
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let (entry, _lock) = (self.entry, FOUND.lock());
        self.pages().unprotect();
        let watched = entry.watched.swap(ptr::null_mut(), SeqCst);
        // SAFETY: it is not freed yet. In a forked child, the users were other threads of the parent.
        while unsafe { (*watched).process } == process::id() && entry.users.load(SeqCst) > 0 {
            thread::yield_now();
        }
        // SAFETY: it came from a box, and the last handler has left it.
        let watched = unsafe { Box::from_raw(watched) };
        // One of those handlers may have protected a part again.
        watched.pages.unprotect();
        entry.end.store(0, SeqCst);
        entry.start.store(0, SeqCst);
        if ENTRIES.iter().all(Entry::is_vacant) && is_ours(&exchange(None)) {
            exchange(previous());
        }
    }
}
