//! Addresses, limits and paths in the settings, as people type them.

use std::net::{SocketAddr, ToSocketAddrs};
use std::{io, path::PathBuf, time::Duration};

use clap::builder::{OsStringValueParser, TypedValueParser};
use muster_api::{DEFAULT_PORT, Error, Result, human};

use super::address;

/// A duration, or `none` for [`Duration::MAX`].
pub(super) fn parse_limit(text: &str) -> Result<Duration, String> {
    if text.trim().eq_ignore_ascii_case("none") { Ok(Duration::MAX) } else { human::parse_duration(text) }
}

/// Each text is an address, or several with commas or spaces between.
pub(super) fn parse_listen(texts: &[String]) -> Result<Vec<SocketAddr>> {
    let refuse = |text: &str| {
        Error::invalid("listen", format!("{text:?} is not an IP address, such as 10.0.0.5, 0.0.0.0:7411 or [::]:7411"))
    };
    let mut all = Vec::new();
    for text in texts {
        let mut words = text.split(',').flat_map(str::split_whitespace).peekable();
        words.peek().ok_or_else(|| refuse(text))?;
        for word in words {
            all.push(address::parse(word, DEFAULT_PORT).ok_or_else(|| refuse(word))?);
        }
    }
    Ok(all)
}

pub(super) fn resolve_advertise(text: &str, listen: SocketAddr) -> Result<SocketAddr> {
    let text = text.trim();
    let port = if listen.port() == 0 { DEFAULT_PORT } else { listen.port() };
    if let Some(address) = address::parse(text, port) {
        return Ok(address);
    }
    let invalid = |reason: String| Error::invalid("advertise", format!("{text:?} {reason}: give this node's address"));
    address::check_name(text).map_err(|cause| Error::invalid("advertise", format!("{text:?}: {cause}")))?;
    let found = if text.contains(':') { text.to_socket_addrs() } else { (text, port).to_socket_addrs() };
    let prefers_ipv4 = listen.is_ipv4() || listen.ip().is_unspecified();
    let address = found
        .map_err(|cause| address::unless_early(invalid(format!("does not resolve ({cause})"))))?
        .min_by_key(|found| (found.ip().is_loopback() != listen.ip().is_loopback(), found.is_ipv4() != prefers_ipv4))
        .ok_or_else(|| invalid("has no address".to_owned()))?;
    // Debian resolves a host's own name to 127.0.1.1, where every other node would dial itself.
    let is_localhost = text.split(':').next().is_some_and(|host| host.eq_ignore_ascii_case("localhost"));
    if address.ip().is_loopback() && !listen.ip().is_loopback() && !is_localhost {
        return Err(invalid(format!("resolves to {}, which other nodes cannot reach", address.ip())));
    }
    Ok(address)
}

pub(super) fn resolve_metrics(text: &str) -> Result<SocketAddr> {
    let text = text.trim();
    let invalid = |cause| Error::invalid("metrics", format!("{text:?}: {cause}; give HOST:PORT, as in localhost:7412"));
    let found = address::check_name(text).and_then(|()| text.to_socket_addrs()).map_err(invalid)?;
    // A scraper that is given the same name tries each of its addresses.
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| invalid(io::ErrorKind::NotFound.into()))
}

pub(super) fn path_parser() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().try_map(|path| human::parse_path(path.as_ref()))
}
