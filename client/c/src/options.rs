//! `muster_options`, which is opaque so that it can grow.

use std::{
    ffi::{OsStr, c_int, c_void},
    os::unix::ffi::OsStrExt,
    time::Duration,
};

use client::{Result, raw::Idle};

use crate::{
    argument::{Out, Text, hand_out, index, present},
    status::{Status, guard},
};

type IdleFunction = Option<unsafe extern "C" fn(*mut c_void) -> c_int>;

/// A `muster_idle` with its context.
#[derive(Clone, Copy, Default)]
pub struct IdleCallback {
    function: IdleFunction,
    context: *mut c_void,
}

impl IdleCallback {
    /// Lends the callback to a wait.
    #[inline]
    pub fn during<T>(self, wait: impl FnOnce(Idle) -> T) -> T {
        // SAFETY: whoever set the callback promised that it can be called with its context.
        let mut call = self.function.map(|function| move || unsafe { function(self.context) } != 0);
        wait(call.as_mut().map(|call| call as &mut dyn FnMut() -> bool))
    }
}

pub struct Options {
    pub client: client::Options,
    pub idle: IdleCallback,
}

impl From<client::Options> for Options {
    fn from(client: client::Options) -> Self {
        Options { client, idle: IdleCallback::default() }
    }
}

#[unsafe(no_mangle)]
extern "C" fn muster_options_from_env(options: Out<*mut Options>) -> Status {
    hand_out("options", options, || client::Options::from_env().map(Options::from))
}

#[unsafe(no_mangle)]
extern "C" fn muster_options_new(job: Text, rank: c_int, size: c_int, options: Out<*mut Options>) -> Status {
    hand_out("options", options, || {
        let (rank, size) = (index("rank", rank)?, index("size", size)?);
        client::Options::new(job.string("job")?, rank, size).map(Options::from)
    })
}

#[unsafe(no_mangle)]
extern "C" fn muster_options_free(_: Option<Box<Options>>) {}

macro_rules! setters {
    ($($name:ident($($argument:ident: $type:ty),*) sets $($field:ident).+ = $value:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(options: Option<&mut Options>, $($argument: $type),*) -> Status {
            guard(|| -> Result<()> {
                present("options", options)?.$($field).+ = $value;
                Ok(())
            })
        }
    )*};
}

setters! {
    muster_options_set_socket(path: Text) sets client.socket = OsStr::from_bytes(present("path", path.bytes())?).into();
    muster_options_set_rendezvous(address: Text)
        sets client.rendezvous = Some(address.string("address")?).filter(|address| !address.is_empty());
    muster_options_set_token(token: Text) sets client.token = token.string("token")?;
    muster_options_set_timeout_ms(limit: u64) sets client.timeout = (limit > 0).then(|| Duration::from_millis(limit));
    muster_options_set_algorithm(choices: Text) sets client.algorithm = choices.string("choices")?;
    muster_options_set_reproducible(reproducible: c_int) sets client.reproducible = reproducible != 0;
    muster_options_set_newcomer(newcomer: c_int) sets client.newcomer = newcomer != 0;
    muster_options_set_arena_size(bytes: u64) sets client.arena_size = Some(bytes);
    muster_options_set_idle(function: IdleFunction, context: *mut c_void)
        sets idle = IdleCallback { function, context };
}

#[unsafe(no_mangle)]
extern "C" fn muster_idle_within(microseconds: u32) {
    client::raw::idle_within(Duration::from_micros(microseconds.into()));
}
