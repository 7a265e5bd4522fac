//! Finding the daemon, joining a job, and leaving it by request or at exit.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, c_char},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    ptr::NonNull,
    sync::{Arc, Once},
    time::Duration,
};

use client::{Error, Result};
use parking_lot::Mutex;

use crate::{
    argument::{Out, Text, hand_out, present, write_text},
    group::Group,
    options::Options,
    status::{Status, guard},
};

/// The worlds that have not been finalised.
static JOINED: Mutex<BTreeMap<u64, client::Group>> = Mutex::new(BTreeMap::new());

extern "C" fn leave_all() {
    guard(|| {
        // A forked child may have inherited the lock from a thread that it lacks.
        for world in JOINED.try_lock_for(Duration::from_secs(1)).iter().flat_map(|joined| joined.values()) {
            // The client itself reports a mismatch.
            let _ = world.leave();
        }
        Ok(())
    });
}

fn join(options: &Options) -> Result<Group> {
    static AT_EXIT: Once = Once::new();
    let client = options.idle.during(|idle| options.client.join_with(idle))?;
    // SAFETY: the handler never unwinds, and the C library runs it before unloading this code.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(leave_all) });
    let mut joined = JOINED.lock();
    let job = joined.last_key_value().map_or(0, |(last, _)| last + 1);
    joined.insert(job, client.clone());
    Ok(Group { client, idle: options.idle, job: Some(job), handles: Arc::default() })
}

#[unsafe(no_mangle)]
extern "C" fn muster_init(world: Out<*mut Group>) -> Status {
    hand_out("world", world, || join(&client::Options::from_env()?.into()))
}

#[unsafe(no_mangle)]
extern "C" fn muster_init_with(options: Option<&Options>, world: Out<*mut Group>) -> Status {
    hand_out("world", world, || join(present("options", options)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn muster_finalize(world: Option<NonNull<Group>>) -> Status {
    guard(|| {
        let world = present("world", world)?;
        // SAFETY: a group that is not NULL came from `hand_out`.
        let Some(job) = unsafe { world.as_ref() }.job else {
            return Err(Error::invalid("world", "it is another group: free it with muster_group_free"));
        };
        // SAFETY: as above, and the caller gives it up.
        let world = unsafe { Box::from_raw(world.as_ptr()) }.client;
        JOINED.lock().remove(&job);
        let closed = world.clone().release();
        closed.and(world.leave())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn muster_default_socket(path: *mut c_char, capacity: usize) -> Status {
    // SAFETY: the caller has room for `capacity` bytes.
    guard(|| unsafe { write_text("path", client::default_socket().as_os_str().as_bytes(), path, capacity) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn muster_daemon_address(socket: Text, address: *mut c_char, capacity: usize) -> Status {
    guard(|| {
        let socket = socket.bytes().map_or_else(client::default_socket, |path| PathBuf::from(OsStr::from_bytes(path)));
        let found = client::daemon_address(&socket)?.unwrap_or_default();
        // SAFETY: the caller has room for `capacity` bytes.
        unsafe { write_text("address", found.as_bytes(), address, capacity) }
    })
}
