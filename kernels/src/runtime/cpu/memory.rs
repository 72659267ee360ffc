//! How much memory this process may fill.

use std::fs;

/// The least of the machine's memory and its container's limit, where Linux tells them.
pub(crate) fn memory_bytes() -> usize {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let machine = read("/proc/meminfo").lines().find_map(|line| {
        line.strip_prefix("MemTotal:")?.trim().strip_suffix(" kB")?.parse::<usize>().ok()?.checked_mul(1024)
    });
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    limits.into_iter().filter_map(|path| read(path).trim().parse().ok()).chain(machine).min().unwrap_or(usize::MAX)
}
