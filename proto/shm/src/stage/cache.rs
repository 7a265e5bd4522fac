//! How much a machine's last-level caches hold.

use std::{fs, sync::LazyLock};

/// The bytes in all of them together, if the kernel says.
pub(super) static TOTAL: LazyLock<Option<u64>> = LazyLock::new(|| {
    let read = |name| fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index3/{name}")).ok();
    // SAFETY: it only reads a figure.
    let processors = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
    total(&read("size")?, &read("shared_cpu_map")?, processors.try_into().ok()?)
});

/// From one cache's size, and the mask of the processors that share it.
fn total(size: &str, mask: &str, processors: u64) -> Option<u64> {
    let kib: u64 = size.trim().strip_suffix('K')?.parse().ok()?;
    let sharers: u32 = mask.chars().filter_map(|digit| digit.to_digit(16)).map(u32::count_ones).sum();
    ((kib << 10) * processors).checked_div(sharers.into()).filter(|&total| total > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_group_of_processors_has_its_own() {
        assert_eq!(total("32768K\n", "000000ff,000000ff\n", 64), Some(128 << 20));
        assert_eq!([total("0K\n", "3\n", 2), total("8192K\n", "0\n", 2), total("", "3\n", 2)], [None; 3]);
    }
}
