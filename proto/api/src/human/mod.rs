//! Sizes, durations, paths and files as people type them. Flags, variables and files all use these readers.

#[cfg(feature = "toml")]
pub mod toml;

use std::{
    env,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    time::Duration,
};

/// Reads a number of bytes. `512M` is binary, as it is to Slurm.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let (parser, text) = (parse_size::Config::new().with_binary(), text.trim());
    let size = parser.parse_size(text).map_err(|_| format!("{text:?} is not a size, such as 4096, 512M or 2GiB"))?;
    // The parser would round it to whole bytes, though a unit was surely meant.
    if text.trim_end_matches(['b', 'B', ' ']).parse::<f64>().is_ok_and(|bytes| bytes.fract() != 0.0) {
        return Err(format!("{text:?} is not a whole number of bytes: add a unit, as in 0.5G"));
    }
    Ok(size)
}

/// Reads a duration with its units. Their case does not matter, so `10M` is ten minutes.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(&text.trim().to_lowercase())
        .map_err(|_| format!("{text:?} is not a duration with a unit, such as 500ms, 90s or 10min"))
}

/// Reads a file's path, in which `~/` is the home folder. A shell expands it in some places only, and a file in none.
pub fn parse_path(path: &Path) -> Result<PathBuf, String> {
    match path.as_os_str().as_encoded_bytes() {
        [] | [.., b'/'] => Err(format!("{path:?} is not the path of a file")),
        [b'~' | b'$', ..] => match (path.strip_prefix("~"), env::home_dir()) {
            (Ok(rest), Some(home)) if !rest.as_os_str().is_empty() => Ok(home.join(rest)),
            _ => Err(format!("{path:?} is not expanded: write the whole path")),
        },
        _ => Ok(path.to_owned()),
    }
}

/// Shows bytes a second as links are rated, such as `19.1 Mbit/s`.
pub fn bit_rate(bytes_per_second: u64) -> String {
    match bytes_per_second as f64 * 8.0 {
        bits @ 999.95e6.. => format!("{:.2} Gbit/s", bits / 1e9),
        bits @ 999.95e3.. => format!("{:.1} Mbit/s", bits / 1e6),
        bits => format!("{:.1} kbit/s", bits / 1e3),
    }
}

/// Reads a file of at most `limit` bytes. Bytes that are not UTF-8 become U+FFFD, which does no harm in a comment.
pub fn read_text(path: &Path, limit: usize) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
        return Err(io::Error::other(format!("it is longer than the {} KiB that it may have", limit >> 10)));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_never_rounded_for_want_of_a_unit() {
        for text in ["512M", "512 mb", " 0.5GIB ", "536870912", "536870912.0"] {
            assert_eq!(parse_size(text), Ok(512 << 20), "{text}");
        }
        for text in ["0.5", "1.5 B", "1.024", "5e-1", "1,5G", "-1", ""] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_duration_means_the_same_in_any_case() {
        for text in ["2H", "120M", "1h 60MIN", "7200 Seconds", "7200000MS"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(7200)), "{text}");
        }
    }

    #[test]
    fn a_path_is_expanded_or_refused() {
        assert_eq!(parse_path("~/x".as_ref()), Ok(env::home_dir().unwrap().join("x")));
        assert_eq!(parse_path("a/~x".as_ref()), Ok("a/~x".into()));
        for text in ["", "~", "~ann/x", "$HOME/x", "${HOME}/x", "/run/muster/"] {
            assert!(parse_path(text.as_ref()).is_err(), "{text}");
        }
    }
}
