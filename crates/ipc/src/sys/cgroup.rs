//! The memory that this process's control groups allow it, under either version of them.

use std::fs;
use std::path::{Path, PathBuf};

/// A control group that has a limit on memory.
pub struct MemoryGroup {
    folder: PathBuf,
    /// From here on the kernel kills, or slows the group to a crawl.
    pub limit: u64,
}

impl MemoryGroup {
    /// Our own groups and their ancestors. In a container only the root may be visible.
    pub fn all() -> Vec<Self> {
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self::under(Path::new("/sys/fs/cgroup"), &groups)
    }

    fn under(mount: &Path, groups: &str) -> Vec<Self> {
        let hierarchies = groups.lines().filter_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
            let has_memory = controllers.split(',').any(|name| name == "memory");
            (controllers.is_empty() || has_memory)
                .then(|| (if has_memory { mount.join("memory") } else { mount.into() }, group))
        });
        let folders = hierarchies
            .flat_map(|(root, group)| Path::new(group).ancestors().map(move |it| root.join(it)));
        let limited = |folder: PathBuf| {
            let files = ["memory.max", "memory.high", "memory.limit_in_bytes"];
            let limit = files.iter().filter_map(|file| number_in(&folder.join(file))).min()?;
            Some(Self { folder, limit })
        };
        folders.filter_map(limited).collect()
    }

    /// How much more the group can hold, once the kernel has evicted and swapped all that it may.
    pub fn room(&self) -> u64 {
        let stat = fs::read_to_string(self.folder.join("memory.stat")).unwrap_or_default();
        let field = |name: &str| {
            stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
        };
        let either = |first, second| field(first).or_else(|| field(second)).unwrap_or(0u64);
        let held = either("total_rss", "anon") + either("total_shmem", "shmem");
        let system = rustix::system::sysinfo();
        let swap = system.freeswap as u64 * u64::from(system.mem_unit);
        let swap = swap.min(number_in(&self.folder.join("memory.swap.max")).unwrap_or(u64::MAX));
        self.limit.saturating_add(swap).saturating_sub(held)
    }
}

fn number_in(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

#[test]
fn the_tightest_limit_counts_under_either_version() {
    let mount = std::env::temp_dir().join(format!("tensorferry-cgroups-{}", std::process::id()));
    for (file, text) in [
        ("a/memory.max", "700\n"),
        ("a/b/memory.max", "max\n"),
        ("a/c/memory.max", "max\n"),
        ("a/c/memory.high", "500\n"),
        ("memory/memory.limit_in_bytes", "900\n"),
    ] {
        fs::create_dir_all(mount.join(file).parent().unwrap()).unwrap();
        fs::write(mount.join(file), text).unwrap();
    }
    let tightest = |groups| MemoryGroup::under(&mount, groups).iter().map(|it| it.limit).min();
    let found = ["0::/a/b\n", "0::/a/c\n", "3:cpu:/a\n2:memory:/hidden\n", "0::/\n"].map(tightest);
    fs::remove_dir_all(&mount).unwrap();
    assert_eq!(found, [Some(700), Some(500), Some(900), None]);
}
