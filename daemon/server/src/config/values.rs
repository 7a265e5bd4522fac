//! Addresses, sizes and durations, as people type them.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use muster_api::{DEFAULT_PORT, Error, Result};
use serde::{Deserialize, Deserializer, de};

use super::address;

pub(super) fn parse_listen(text: &str) -> Result<SocketAddr> {
    address::parse(text.trim(), DEFAULT_PORT).ok_or_else(|| {
        Error::invalid("listen", format!("{text:?} is not an IP address, such as 10.0.0.5, 0.0.0.0:7411 or [::]:7411"))
    })
}

pub(super) fn resolve_advertise(text: &str, listen: SocketAddr) -> Result<SocketAddr> {
    let text = text.trim();
    let port = if listen.port() == 0 { DEFAULT_PORT } else { listen.port() };
    if let Some(address) = address::parse(text, port) {
        return Ok(address);
    }
    let invalid = |reason: String| Error::invalid("advertise", format!("{text:?} {reason}: give this node's address"));
    let found = if text.contains(':') { text.to_socket_addrs() } else { (text, port).to_socket_addrs() };
    let prefers_ipv4 = listen.is_ipv4() || listen.ip().is_unspecified();
    let address = found
        .map_err(|cause| address::unless_early(invalid(format!("does not resolve ({cause})"))))?
        .min_by_key(|found| (found.ip().is_loopback() != listen.ip().is_loopback(), found.is_ipv4() != prefers_ipv4))
        .ok_or_else(|| invalid("has no address".to_owned()))?;
    // Debian resolves a host's own name to 127.0.1.1, where every other node would dial itself.
    if address.ip().is_loopback() && !listen.ip().is_loopback() && text.split(':').next() != Some("localhost") {
        return Err(invalid(format!("resolves to {}, which other nodes cannot reach", address.ip())));
    }
    Ok(address)
}

/// `512M` is binary, as it is to Slurm.
pub(super) fn parse_bytes(text: &str) -> Result<u64, String> {
    let parser = parse_size::Config::new().with_binary();
    parser.parse_size(text.trim()).map_err(|_| format!("{text:?} is not a size, such as 512M or 2GiB"))
}

pub(super) fn parse_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text).map_err(|_| format!("{text:?} is not a duration with a unit, such as 500ms or 90s"))
}

/// A TOML string or number as text, so that the file and the flags share their parsers.
fn text_in_file<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    match toml::Value::deserialize(input)? {
        toml::Value::String(text) => Ok(text),
        other => Ok(other.to_string()),
    }
}

pub(super) fn bytes_in_file<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    parse_bytes(&text_in_file(input)?).map(Some).map_err(de::Error::custom)
}

pub(super) fn duration_in_file<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    parse_duration(&text_in_file(input)?).map(Some).map_err(de::Error::custom)
}
