//! The first bytes each way: what two daemons must agree on before they link.

use tokio::io::{AsyncRead, AsyncReadExt};

use super::failure::Failure;
use super::id::Instance;

/// Raised whenever anything on a link changes meaning. The preamble's own layout never changes, so that
/// any two releases can tell each other their versions, and a daemon can pass a call on to its predecessor.
const VERSION: u16 = 10;

/// Earlier versions end their preamble before the instance.
const FIRST_WITH_INSTANCE: u16 = 6;

pub const MAGIC: [u8; 6] = *b"muster";

/// One end's terms. The acceptor repeats the dialer's lane and instance, so ends that agree send the same bytes.
#[derive(Clone, Copy, Debug)]
pub struct Preamble {
    pub version: u16,
    pub lane: u32,
    pub plaintext: bool,
    /// The daemon that is called.
    pub instance: Instance,
}

impl Preamble {
    pub fn new(plaintext: bool, instance: Instance) -> Preamble {
        Preamble { version: VERSION, lane: 0, plaintext, instance }
    }

    /// What the daemon with these terms says to a dialer, and whether the two may go on.
    pub fn answer(self, theirs: Preamble) -> (Preamble, Result<(), Failure>) {
        let own = if theirs.instance == Instance::ANY { Preamble { instance: Instance::ANY, ..self } } else { self };
        let verdict = own.agree(theirs).map_err(|failure| match failure {
            Failure::Restarted => Failure::broken("it called an earlier run of this daemon"),
            other => other,
        });
        (own, verdict)
    }

    pub fn encode(self) -> Vec<u8> {
        let (version, lane, instance) =
            (self.version.to_le_bytes(), self.lane.to_le_bytes(), self.instance.0.to_le_bytes());
        [&MAGIC[..], &version, &lane, &[self.plaintext.into()], &instance].concat()
    }

    /// Reads a preamble and not a byte more.
    pub async fn read(input: &mut (impl AsyncRead + Unpin)) -> Result<Preamble, Failure> {
        let mut bytes = [0; 13];
        input.read_exact(&mut bytes).await?;
        let [magic @ .., v0, v1, l0, l1, l2, l3, plaintext] = bytes;
        if magic != MAGIC {
            return Err(Failure::broken("it is not a Muster daemon"));
        }
        let (version, lane) = (u16::from_le_bytes([v0, v1]), u32::from_le_bytes([l0, l1, l2, l3]));
        let instance = if version < FIRST_WITH_INSTANCE { Instance::ANY } else { Instance(input.read_u64_le().await?) };
        Ok(Preamble { version, lane, plaintext: plaintext != 0, instance })
    }

    pub fn agree(self, theirs: Preamble) -> Result<(), Failure> {
        if self.instance != theirs.instance && theirs.version >= FIRST_WITH_INSTANCE {
            Err(Failure::Restarted)
        } else if self.version != theirs.version {
            Err(Failure::Version { ours: self.version, theirs: theirs.version })
        } else if self.plaintext != theirs.plaintext {
            Err(Failure::Plaintext { ours: self.plaintext })
        } else if self.lane != theirs.lane {
            Err(Failure::broken("the lane changed during the handshake"))
        } else {
            Ok(())
        }
    }
}
