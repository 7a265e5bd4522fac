//! The cluster key: the secret that a cluster's daemons share, of which there are several while it is rotated.

use std::fmt;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use muster_api::{Error, Result};

/// Far more than the keys with any likely padding, so that naming a huge file fails quickly.
const MAX_FILE_BYTES: u64 = 64 << 10;

/// Each adds a certificate to every handshake. A rotation needs two.
const MOST_KEYS: usize = 8;

/// The secrets with which daemons prove themselves to each other. Two daemons link if they have one in common.
#[derive(Clone, PartialEq, Eq)]
pub struct Key(Vec<[u8; 32]>);

fn new_line() -> String {
    hex::encode(rand::random::<[u8; 32]>()) + "\n"
}

impl Key {
    /// A new random key.
    pub fn generate() -> Key {
        Key(vec![rand::random()])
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
        file.write_all(new_line().as_bytes()).and_then(|()| file.sync_all()).map_err(|cause| {
            // Half a key would stand in the way of the next attempt.
            let _ = fs::remove_file(path);
            failed(cause)
        })
    }

    /// Adds a new key to the end of a key file, which keeps its owner and mode.
    pub fn add_to_file(path: impl AsRef<Path>) -> Result<()> {
        let (path, name) = (path.as_ref(), quoted(path.as_ref()));
        if Key::read(path)?.count() == MOST_KEYS {
            return Err(Error::invalid("key-file", format!("{name} has {MOST_KEYS} keys already: remove the oldest")));
        }
        let append = || {
            let (before, mut file) = (fs::read(path)?, OpenOptions::new().append(true).open(path)?);
            let text = if before.ends_with(b"\n") { new_line() } else { format!("\n{}", new_line()) };
            // Half a key would spoil the whole file.
            file.write_all(text.as_bytes())
                .and_then(|()| file.sync_all())
                .inspect_err(|_| _ = file.set_len(before.len() as u64))
        };
        append().map_err(|cause| Error::system(&format!("write the key file {name}"), cause))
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

        let text = String::from_utf8_lossy(&bytes);
        let words = text.trim_start_matches('\u{feff}').split_whitespace();
        let keys: Vec<[u8; 32]> = words.map(hex::FromHex::from_hex).collect::<Result<_, _>>().unwrap_or_default();
        if keys.is_empty() {
            let form = "64 hexadecimal digits on each line";
            return Err(invalid(format!("{name} does not hold a key ({form}): make one with `muster keygen`")));
        }
        if keys.len() > MOST_KEYS {
            return Err(invalid(format!("{name} has more than {MOST_KEYS} keys: remove the oldest")));
        }
        if !is_private(metadata.mode(), metadata.uid(), metadata.gid(), rustix::process::geteuid().as_raw()) {
            return Err(invalid(format!("other users can read or change {name}: run `chmod 600 {name}`")));
        }
        Ok(Key(keys))
    }

    /// How many keys there are.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn secrets(&self) -> &[[u8; 32]] {
        &self.0
    }

    /// The inverse of [`Key::secrets`], laid end to end.
    pub(crate) fn from_secrets(bytes: &[u8]) -> Option<Key> {
        let (secrets, rest) = bytes.as_chunks();
        (!secrets.is_empty() && rest.is_empty()).then(|| Key(secrets.to_vec()))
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
        assert_eq!(text, hex::encode(Key::read(&path).unwrap().0[0]) + "\n");
    }

    #[test]
    fn keys_are_added_after_the_old_ones_up_to_a_limit() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        assert!(Key::add_to_file(&path).unwrap_err().to_string().contains("does not exist"));
        Key::create_file(&path).unwrap();
        fs::write(&path, "ab".repeat(32)).unwrap();
        for count in 2..=MOST_KEYS {
            let before = Key::read(&path).unwrap();
            Key::add_to_file(&path).unwrap();
            let after = Key::read(&path).unwrap();
            assert!(
                after.count() == count && after.0.starts_with(&before.0) && !before.0.contains(&after.0[count - 1])
            );
        }
        assert!(Key::add_to_file(&path).unwrap_err().to_string().contains("remove the oldest"));
        assert_eq!(Key::read(&path).unwrap().0[0], [0xab; 32]);
    }

    #[test]
    fn a_key_survives_an_editor_and_is_never_printed() {
        let key = read_as(&format!("\u{feff} {}\r\n\r\n", "aB".repeat(32)), 0o400).unwrap();
        assert_eq!(key.0, [[0xab; 32]]);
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
        for text in [String::new(), "ab".repeat(31), "ab".repeat(33), "zz".repeat(32), "ab".repeat(32) + "\nab"] {
            assert!(read_as(&text, 0o600).unwrap_err().to_string().contains("64 hexadecimal digits"));
        }
    }
}
