//! The first bytes each way: what two daemons must agree on before they link.

use tokio::io::{AsyncRead, AsyncReadExt};

use super::failure::Failure;

/// Raised whenever anything on a link changes meaning. The preamble's own layout never changes, so that
/// any two releases can tell each other their versions.
const VERSION: u16 = 5;

pub const MAGIC: [u8; 6] = *b"muster";

/// One end's terms. The acceptor repeats the dialer's lane, so ends that agree send the same bytes.
#[derive(Clone, Copy, Debug)]
pub struct Preamble {
    pub version: u16,
    pub lane: u32,
    pub plaintext: bool,
}

impl Preamble {
    pub fn new(plaintext: bool) -> Preamble {
        Preamble { version: VERSION, lane: 0, plaintext }
    }

    pub fn encode(self) -> Vec<u8> {
        [&MAGIC[..], &self.version.to_le_bytes(), &self.lane.to_le_bytes(), &[self.plaintext.into()]].concat()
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
        Ok(Preamble { version, lane, plaintext: plaintext != 0 })
    }

    pub fn agree(self, theirs: Preamble) -> Result<(), Failure> {
        if self.version != theirs.version {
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
