//! The cluster key: the one secret that a cluster's daemons share.

use std::fmt;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use muster_api::{Error, Result};

/// Far more than a key with any likely padding, so that naming a huge file fails quickly.
const MAX_FILE_BYTES: u64 = 4096;

/// The secret with which daemons prove themselves to each other.
#[derive(Clone)]
pub struct Key([u8; 32]);

impl Key {
    /// A new random key.
    pub fn generate() -> Key {
        Key(rand::random())
    }

    /// Writes a new key to a file that only its owner can read. Never overwrites a file.
    pub fn create_file(path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AlreadyExists => {
                Error::invalid("key-file", format!("{} already exists: remove it or pick another name", quoted(path)))
            }
            _ => Error::system(&format!("write the key file {}", quoted(path)), cause),
        };
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path).map_err(failed)?;
        let line = hex::encode(Key::generate().0) + "\n";
        file.write_all(line.as_bytes()).and_then(|()| file.sync_all()).map_err(|cause| {
            // Half a key would stand in the way of the next attempt.
            let _ = fs::remove_file(path);
            failed(cause)
        })
    }

    /// Reads a file made by [`Key::create_file`]. Refuses one that is open to anyone but its owner, unless
    /// root owns it and lets one group read it.
    pub fn read(path: impl AsRef<Path>) -> Result<Key> {
        let name = quoted(path.as_ref());
        let invalid = |reason: String| Error::invalid("key-file", reason);
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::NotFound => invalid(format!("{name} does not exist: make it with `muster keygen {name}`")),
            _ => Error::system(&format!("read the key file {name}"), cause),
        };
        let file = File::open(path).map_err(failed)?;
        let metadata = file.metadata().map_err(failed)?;
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map_err(failed)?;

        let mut key = [0; 32];
        let text = String::from_utf8_lossy(&bytes);
        hex::decode_to_slice(text.trim_start_matches('\u{feff}').trim(), &mut key).map_err(|_| {
            invalid(format!("{name} does not hold a key (64 hexadecimal digits): make one with `muster keygen`"))
        })?;
        if !is_private(metadata.mode(), metadata.uid(), metadata.gid(), rustix::process::geteuid().as_raw()) {
            return Err(invalid(format!("other users can read or change {name}: run `chmod 600 {name}`")));
        }
        Ok(Key(key))
    }

    pub(crate) fn secret(&self) -> &[u8; 32] {
        &self.0
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// Root hands a secret to a service by letting the service's group read it: so do packages, Kubernetes' `fsGroup`
/// and systemd's credentials, whose access list shows as the group's bits. To root itself root's group adds nothing.
fn is_private(mode: u32, owner: u32, group: u32, reader: u32) -> bool {
    let handed_over = owner == 0 && (group != 0 || reader != 0);
    mode & if handed_over { 0o026 } else { 0o066 } == 0
}

/// A path as one shell word, since the errors suggest commands to paste.
fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy();
    if !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c)) {
        text.into_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn read_as(text: &str, mode: u32) -> Result<Key> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("my key");
        fs::write(&path, text).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        Key::read(&path)
    }

    #[test]
    fn a_new_key_file_is_private_and_never_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        assert!(Key::read(&path).unwrap_err().to_string().contains("muster keygen"));
        Key::create_file(&path).unwrap();
        let text = fs::read_to_string(&path).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert!(Key::create_file(&path).unwrap_err().to_string().contains("already exists"));
        assert_eq!(text, hex::encode(Key::read(&path).unwrap().0) + "\n");
    }

    #[test]
    fn a_key_survives_an_editor_and_is_never_printed() {
        let key = read_as(&format!("\u{feff} {}\r\n\r\n", "aB".repeat(32)), 0o400).unwrap();
        assert_eq!(key.0, [0xab; 32]);
        assert_eq!(format!("{key:?}"), "Key(..)");
    }

    #[test]
    fn a_key_that_others_can_read_is_refused_with_the_fix() {
        for mode in [0o640, 0o604] {
            let message = read_as(&"ab".repeat(32), mode).unwrap_err().to_string();
            assert!(message.contains("`chmod 600 '") && message.ends_with("my key'`"), "{message}");
        }
    }

    #[test]
    fn only_root_may_share_a_key_with_a_group_and_only_to_read() {
        assert!(is_private(0o640, 0, 999, 999) && is_private(0o640, 0, 999, 0) && is_private(0o440, 0, 0, 999));
        assert!(!is_private(0o640, 999, 999, 999) && !is_private(0o640, 999, 100, 0));
        assert!(!is_private(0o660, 0, 999, 999) && !is_private(0o444, 0, 999, 999));
    }

    #[test]
    fn other_text_is_not_a_key() {
        for text in [String::new(), "ab".repeat(31), "ab".repeat(33), "zz".repeat(32)] {
            assert!(read_as(&text, 0o600).unwrap_err().to_string().contains("64 hexadecimal digits"));
        }
    }
}
