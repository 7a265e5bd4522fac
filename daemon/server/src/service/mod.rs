//! What ranks reach on the control thread: the gRPC services and the shared-memory socket.

mod admin;
mod attach;
mod caller;
mod cancel;
mod direct;
mod groups;
mod grow;
mod handover;
mod join;
mod joiner;
mod listeners;
mod muster;
mod newcomers;
mod operation;
mod packet;
mod relay;
mod reply;
mod run;
mod server;
mod session;
mod shm;
mod status;
mod trace;
mod transfer;

pub(crate) use self::{
    listeners::Listeners,
    server::{Setup, serve},
    status::Reporter,
};
