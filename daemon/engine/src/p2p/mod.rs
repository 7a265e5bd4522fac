//! Matching sends with receives. A send is an operation at both ends from the moment that it is posted; a receive
//! waits in its rank's mailbox until it matches one.

mod mailbox;

pub(crate) use mailbox::{Mailbox, Receive};
