//! The default limit of an arena.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};
use tensorferry_core::host::total_memory;

use super::ADDRESSES_PER_BYTE;

/// Half the lesser of the machine's memory and the limit of any control group that we are in;
/// or less, if `ulimit` would not allow that.
pub fn default_limit() -> u64 {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let by_memory =
        group_limits(&groups, Path::new("/sys/fs/cgroup")).fold(total_memory(), u64::min) / 2;
    // Half of the addresses are left to the program.
    let rlimits =
        [Resource::As, Resource::Fsize].into_iter().filter_map(|it| getrlimit(it).current);
    rlimits.map(|bytes| bytes / 2 / ADDRESSES_PER_BYTE).fold(by_memory, u64::min)
}

/// The limits of our groups and of their ancestors. In a container only the root may be visible.
fn group_limits(groups: &str, mount: &Path) -> impl Iterator<Item = u64> {
    let hierarchies = groups.lines().filter_map(move |line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        match controllers {
            "" => Some((mount.to_owned(), group, "memory.max")),
            _ if controllers.split(',').any(|name| name == "memory") => {
                Some((mount.join("memory"), group, "memory.limit_in_bytes"))
            }
            _ => None,
        }
    });
    hierarchies.flat_map(|(root, group, file)| {
        Path::new(group).ancestors().filter_map(move |group| {
            fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse().ok()
        })
    })
}

#[test]
fn the_tightest_ancestor_counts_under_either_cgroup_version() {
    let mount = std::env::temp_dir().join(format!("tensorferry-cgroups-{}", std::process::id()));
    for (file, text) in [
        ("a/memory.max", "700\n"),
        ("a/b/memory.max", "max\n"),
        ("memory/memory.limit_in_bytes", "900\n"),
    ] {
        fs::create_dir_all(mount.join(file).parent().unwrap()).unwrap();
        fs::write(mount.join(file), text).unwrap();
    }
    let tightest = |groups| group_limits(groups, &mount).min();
    let found = ["0::/a/b\n", "3:cpu:/a\n2:memory:/hidden\n", "0::/\n"].map(tightest);
    fs::remove_dir_all(&mount).unwrap();
    assert_eq!(found, [Some(700), Some(900), None]);
}
