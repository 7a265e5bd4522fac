//! Sizes, times and operations, as people type and read them.

use muster_api::{Kind, human};

/// Seconds, from such as `25us` or `1.5 ms`.
pub(crate) fn parse_time(text: &str) -> Result<f64, String> {
    Ok(human::parse_duration(text)?.as_secs_f64())
}

/// Bytes a second, from such as `500mbit`, `10 Gb/s` or `60MB/s`. It is decimal, as links are rated.
pub(crate) fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let refusal = "expected a rate in bits or bytes, such as 10Gbit/s or 60MB/s";
    let amount = ["/s", "ps"].iter().find_map(|per| text.trim().strip_suffix(per)).unwrap_or(text.trim());
    let bits = ["bit", "Bit", "b"].iter().find_map(|unit| amount.strip_suffix(unit));
    let number = parse_size::parse_size(bits.or(amount.strip_suffix('B')).ok_or(refusal)?).map_err(|_| refusal)?;
    Ok(number as f64 / if bits.is_some() { 8.0 } else { 1.0 })
}

/// Finds `text` among `known`, in any case and with `-` for `_`.
pub(crate) fn parse_name<T: ToString>(text: &str, known: impl Iterator<Item = T> + Clone) -> Result<T, String> {
    let name = text.trim().to_ascii_lowercase().replace('-', "_");
    known
        .clone()
        .find(|word| word.to_string() == name)
        .ok_or_else(|| format!("expected one of {}", known.map(|word| word.to_string()).collect::<Vec<_>>().join(", ")))
}

pub(crate) fn collectives() -> impl Iterator<Item = Kind> + Clone {
    (1..).map_while(Kind::from_repr).filter(|kind| kind.is_collective())
}

/// Such as "1 rank" or "6 ranks".
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(crate) fn size(bytes: u64) -> String {
    let text = scaled(bytes as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]);
    text.replace(".00 ", " ").replace(".0 ", " ")
}

pub(crate) fn time(seconds: f64) -> String {
    scaled(seconds * 1e6, 1000.0, &["us", "ms", "s"])
}

pub(crate) fn percent(share: f32) -> String {
    format!("{:.0}%", share * 100.0)
}

/// Decimal, as links are rated.
pub(crate) fn rate(bytes_per_second: f64) -> String {
    scaled(bytes_per_second, 1000.0, &["B/s", "kB/s", "MB/s", "GB/s"])
}

/// About three digits, in the largest unit that fits.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value.round() >= step && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let decimals = [9.995, 99.95].iter().filter(|&&limit| value < limit).count();
    format!("{value:.decimals$} {}", units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_shown_in_the_largest_unit_that_fits() {
        assert_eq!([0, 24, 1536, (8 << 20) - 8].map(size), ["0 B", "24 B", "1.50 KiB", "8 MiB"]);
        assert_eq!([3e-7, 16.04e-6, 0.1614, 2000.0].map(time), ["0.30 us", "16.0 us", "161 ms", "2000 s"]);
        assert_eq!(rate(62.5e6), "62.5 MB/s");
    }

    #[test]
    fn rates_and_times_are_read_as_people_write_them() {
        for text in ["500mbit", "500 Mbit/s", "0.5Gbps", "500Mb/s", " 62.5 MB/s "] {
            assert_eq!(parse_rate(text), Ok(62.5e6), "{text}");
        }
        assert!(["500", "10G", "fast", "-1MB/s"].map(parse_rate).iter().all(Result::is_err));
        assert_eq!(["1500us", "1.5 ms", "1500 µs", "0"].map(parse_time), [Ok(1.5e-3), Ok(1.5e-3), Ok(1.5e-3), Ok(0.0)]);
    }
}
