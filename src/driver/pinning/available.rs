//! How much more memory this process can touch before the kernel would have to kill something.
//!
//! The answer is the least that any of these has left: the machine, the process's memory cgroup, and
//! each ancestor of that cgroup. File cache counts as available, since the kernel gives it up on
//! demand. Swap does not, since pinned memory cannot go there. A file that cannot be read sets no limit.

use super::files::{self, EMPTY, Text, field};
use crate::MIB;

/// Where one version of cgroups is mounted, and what it calls its figures.
struct Version {
    mount: &'static str,
    /// Files that each hold a limit in bytes, or else a word.
    limits: &'static [&'static str],
    /// The file that holds the bytes in use, with the file cache.
    usage: &'static str,
    /// The keys in `memory.stat` that add up to the file cache. They leave out shared memory, which
    /// the kernel cannot drop.
    cache: [&'static str; 2],
    /// The key in `memory.stat` for the lowest limit of all ancestors, even those above the mount.
    inherited_limit: Option<&'static str>,
}

const V1: Version = Version {
    mount: "/sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
    inherited_limit: Some("hierarchical_memory_limit"),
};

/// Past `memory.high` a process is not killed, but is slowed almost to a halt until it frees memory.
const V2: Version = Version {
    mount: "/sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
    inherited_limit: None,
};

/// Version 1 spells "no limit" as a number above this one.
const NO_LIMIT: u64 = 1 << 62;

/// The bytes that are available, or `most_bytes` if that is less.
pub(crate) fn available_bytes(most_bytes: u64) -> u64 {
    available_under("", most_bytes)
}

/// Whether so many bytes are available.
pub(crate) fn has_room(bytes: u64) -> bool {
    available_bytes(bytes) == bytes
}

/// As [`available_bytes`], with `/proc` and `/sys` inside the folder `root`.
pub(super) fn available_under(root: &str, most_bytes: u64) -> u64 {
    let (mut text, mut groups) = (EMPTY, EMPTY);
    let mut bytes = machine_room(root, &mut text).unwrap_or(u64::MAX).min(most_bytes);
    let groups = files::read(format_args!("{root}/proc/self/cgroup"), &mut groups);
    let Some((version, path)) = groups.and_then(memory_group) else { return bytes };
    let own = Group { root, version, path }.as_mounted();
    for group in std::iter::successors(Some(own), Group::parent) {
        let inherited = version.inherited_limit.filter(|_| group.path == own.path);
        bytes = group.room(inherited, bytes, &mut text).unwrap_or(bytes);
    }
    bytes
}

/// What is kept back from a limit, for the driver's tables and for the rest of the program.
fn margin_bytes(limit_bytes: u64) -> u64 {
    (limit_bytes / 64).clamp(64 * MIB, 4096 * MIB)
}

fn machine_room(root: &str, text: &mut Text) -> Option<u64> {
    let text = files::read(format_args!("{root}/proc/meminfo"), text)?;
    let bytes = |key| field(text, key)?.checked_mul(1024);
    Some(bytes("MemAvailable:")?.saturating_sub(margin_bytes(bytes("MemTotal:")?)))
}

/// Finds the cgroup that accounts for memory, among lines like `4:memory:/a/b` (version 1) and
/// `0::/a/b` (version 2). Where there are both, it is the first kind.
fn memory_group(groups: &str) -> Option<(&'static Version, &str)> {
    let path_of = |controller: &str| {
        groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|it| it == controller).then(|| path.trim_end_matches('/'))
        })
    };
    let group = path_of("memory").map(|path| (&V1, path)).or_else(|| Some((&V2, path_of("")?)));
    // Such a path lies outside the process's cgroup namespace, so its files are not mounted.
    group.filter(|(_, path)| !path.starts_with("/.."))
}

/// One cgroup's folder.
#[derive(Clone, Copy)]
struct Group<'a> {
    root: &'a str,
    version: &'static Version,
    /// Like `/a/b`, and empty for the mount itself.
    path: &'a str,
}

impl Group<'_> {
    /// A container may have only its own subtree mounted, so that `/docker/id/job` is found as
    /// `/job`. This drops names from the front of the path until the folder exists.
    fn as_mounted(self) -> Self {
        let (root, mount) = (self.root, self.version.mount);
        let mut tails = self.path.match_indices('/').map(|(index, _)| &self.path[index..]);
        let found = tails.find(|tail| files::open(format_args!("{root}{mount}{tail}")).is_some());
        Self { path: found.unwrap_or(""), ..self }
    }

    fn parent(&self) -> Option<Self> {
        self.path.rsplit_once('/').map(|(path, _)| Self { path, ..*self })
    }

    fn read<'t>(&self, name: &str, text: &'t mut Text) -> Option<&'t str> {
        files::read(format_args!("{}{}{}/{name}", self.root, self.version.mount, self.path), text)
    }

    fn number(&self, name: &str, text: &mut Text) -> Option<u64> {
        self.read(name, text)?.trim().parse().ok()
    }

    /// The bytes left under its limit, up to `most_bytes`, or `None` if it has no limit. `inherited`
    /// is the key in `memory.stat` of a further limit.
    fn room(&self, inherited: Option<&str>, most_bytes: u64, text: &mut Text) -> Option<u64> {
        let inherited = inherited.and_then(|key| field(self.read("memory.stat", text)?, key));
        let limits = self.version.limits.iter().filter_map(|name| self.number(name, text));
        let limit_bytes = limits.chain(inherited).min().filter(|&bytes| bytes < NO_LIMIT)?;
        let usable_bytes = limit_bytes.saturating_sub(margin_bytes(limit_bytes));
        let mut used_bytes = self.number(self.version.usage, text).unwrap_or(0);
        // `memory.stat` is the slowest file, so the cache is counted only if it can change the answer.
        if usable_bytes.saturating_sub(used_bytes) < most_bytes {
            // Without that figure, all that is in use might be cache.
            used_bytes = used_bytes.saturating_sub(self.cache_bytes(text).unwrap_or(used_bytes));
        }
        Some(usable_bytes.saturating_sub(used_bytes).min(most_bytes))
    }

    fn cache_bytes(&self, text: &mut Text) -> Option<u64> {
        let (text, [active, inactive]) = (self.read("memory.stat", text)?, self.version.cache);
        field(text, active)?.checked_add(field(text, inactive)?)
    }
}
