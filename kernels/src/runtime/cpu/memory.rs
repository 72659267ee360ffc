//! How much memory this process may fill, where Linux tells it.

use std::fs;
use std::path::Path;

/// The least of the machine's memory and the limits of its container or Slurm job.
pub(crate) fn limit_bytes() -> usize {
    let own_groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(Path::new("/sys/fs/cgroup"), &own_groups).min(meminfo("MemTotal:"))
}

/// The part of that which other processes leave free.
pub(crate) fn available_bytes() -> usize {
    limit_bytes().min(meminfo("MemAvailable:"))
}

fn meminfo(key: &str) -> usize {
    let all = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kibibytes =
        all.lines().find_map(|line| line.strip_prefix(key)?.trim().strip_suffix(" kB")?.parse::<usize>().ok());
    kibibytes.map_or(usize::MAX, |count| count.saturating_mul(1024))
}

/// The least limit of the process's control groups and their ancestors, in either version of the interface.
fn cgroup_limit(root: &Path, own_groups: &str) -> usize {
    let paths = own_groups.lines().filter_map(|line| line.splitn(3, ':').nth(2)?.strip_prefix('/'));
    let mut least = usize::MAX;
    for group in paths.chain([""]).flat_map(|path| Path::new(path).ancestors()) {
        for file in [root.join(group).join("memory.max"), root.join("memory").join(group).join("memory.limit_in_bytes")]
        {
            if let Ok(limit) = fs::read_to_string(file).unwrap_or_default().trim().parse() {
                least = least.min(limit);
            }
        }
    }
    least
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_counts_on_any_group_above_the_process() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [("job/step/memory.max", "max"), ("job/memory.max", "700"), ("other/memory.max", "5")] {
            fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            fs::write(root.path().join(file), format!("{limit}\n")).unwrap();
        }
        assert_eq!(cgroup_limit(root.path(), "0::/job/step\n"), 700);
        assert_eq!(cgroup_limit(root.path(), "0::/\n"), usize::MAX);
        fs::write(root.path().join("memory.max"), "300").unwrap();
        assert_eq!(cgroup_limit(root.path(), ""), 300);
    }
}
