//! The file that `muster tune` wrote.

use std::path::Path;

use muster_api::{Error, Result, human};
use muster_schedule::profile::{MAX_BYTES, Profile};

/// Reads and checks a profile.
pub fn read_profile(path: &Path) -> Result<Profile> {
    let text = human::read_text(path, MAX_BYTES)
        .map_err(|cause| Error::system(&format!("read the profile {}", path.display()), cause))?;
    text.parse().map_err(|refusal| Error::invalid("profile", format!("{}: {refusal}", path.display())))
}
