use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;

use super::available::available_under;
use super::cpus::empty_set;
use super::mapping::page_bytes;
use super::touch::CHECK_BYTES;
use super::{Cpus, HUGE_PAGE_BYTES, Mapping, files, touch};
use crate::{GIB, MIB};

/// A folder that stands for `/`.
struct Root(PathBuf);

impl Root {
    fn new(name: &str) -> Self {
        Self(std::env::temp_dir().join(format!("cupool-{name}-{}", std::process::id())))
    }

    /// A machine of 64 GiB, whose margin is 1 GiB, with 41 GiB available.
    fn machine(name: &str, groups: &str) -> Self {
        let root = Self::new(name);
        let text = "MemTotal:  67108864 kB\nMemFree:  1024 kB\nMemAvailable:  42991616 kB";
        root.write("proc/meminfo", text);
        root.write("proc/self/cgroup", groups);
        root
    }

    fn path(&self) -> &str {
        self.0.to_str().unwrap()
    }

    fn write(&self, path: &str, text: impl std::fmt::Display) {
        let path = self.0.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    fn available(&self) -> u64 {
        available_under(self.path(), u64::MAX)
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}

#[test]
fn the_machine_has_what_is_available_less_a_margin() {
    let root = Root::machine("machine", "0::/");
    assert_eq!((root.available(), available_under(root.path(), 5)), (40 * GIB, 5));
    root.write("proc/meminfo", "MemTotal: 67108864 kB\nMemAvailable: 1024 kB");
    assert_eq!(root.available(), 0);
}

#[test]
fn files_that_are_missing_or_garbled_set_no_limit() {
    let root = Root::new("garbled");
    assert_eq!(root.available(), u64::MAX);
    root.write("proc/meminfo", "MemTotal: 1024 kB\nMemAvailable: plenty");
    root.write("sys/fs/cgroup/memory.max", "-1");
    for groups in ["", "nonsense", "0::/", "0::/gone", "4:memory:"] {
        root.write("proc/self/cgroup", groups);
        assert_eq!(root.available(), u64::MAX, "{groups}");
    }
}

#[test]
fn the_tightest_ancestor_decides_and_its_file_cache_is_available() {
    let root = Root::machine("v2", "0::/pod/job:1/task");
    root.write("sys/fs/cgroup/pod/job:1/task/memory.max", "max");
    root.write("sys/fs/cgroup/pod/job:1/memory.max", 4 * GIB);
    root.write("sys/fs/cgroup/pod/job:1/memory.current", 3 * GIB);
    // With no figure for the cache, only the limit is sure.
    assert_eq!(root.available(), 4 * GIB - 64 * MIB);
    let stat = format!("file {}\nshmem {GIB}\ninactive_file {GIB}\nactive_file {MIB}", 2 * GIB);
    root.write("sys/fs/cgroup/pod/job:1/memory.stat", stat);
    assert_eq!(root.available(), 2 * GIB - 63 * MIB);
    assert_eq!(available_under(root.path(), 3 * GIB / 2), 3 * GIB / 2);

    root.write("sys/fs/cgroup/memory.max", 32 * GIB);
    root.write("sys/fs/cgroup/memory.current", 31 * GIB);
    root.write("sys/fs/cgroup/memory.stat", "inactive_file 0\nactive_file 0");
    assert_eq!(root.available(), 512 * MIB);
    root.write("sys/fs/cgroup/memory.high", 30 * GIB);
    assert_eq!(root.available(), 0);
    root.write("proc/self/cgroup", "0::/../elsewhere");
    assert_eq!(root.available(), 40 * GIB);
}

#[test]
fn version_1_is_found_in_a_container_that_mounts_only_its_own_subtree() {
    let root = Root::machine("v1", "5:cpu:/\n4:blkio,memory:/docker/id/job\n0::/");
    let write = |name, text: String| root.write(&format!("sys/fs/cgroup/memory/job/{name}"), text);
    let cache = format!("active_file 1\ntotal_active_file {MIB}\ntotal_inactive_file {MIB}");
    write("memory.limit_in_bytes", "9223372036854771712".into());
    write("memory.usage_in_bytes", GIB.to_string());
    write("memory.stat", cache.clone());
    assert_eq!(root.available(), 40 * GIB);
    write("memory.limit_in_bytes", (4 * GIB).to_string());
    assert_eq!(root.available(), 3 * GIB - 62 * MIB);
    write("memory.stat", format!("hierarchical_memory_limit {}\n{cache}", 2 * GIB));
    assert_eq!(root.available(), GIB - 62 * MIB);
}

#[test]
fn a_long_file_is_cut_at_the_end_of_a_line() {
    let (root, mut text) = (Root::new("long"), files::EMPTY);
    root.write("file", "key 123456\n".repeat(1000));
    let text = files::read(format_args!("{}/file", root.path()), &mut text).unwrap();
    assert!(text.len() > 8000 && text.lines().all(|line| line == "key 123456"));
}

fn members(set: &libc::cpu_set_t) -> Vec<usize> {
    // SAFETY: a set has a bit for each of these.
    (0..1024).filter(|&cpu| unsafe { libc::CPU_ISSET(cpu, set) }).collect()
}

fn set_of(cpus: impl IntoIterator<Item = usize>) -> libc::cpu_set_t {
    let mut set = empty_set();
    // SAFETY: the tests name only CPUs that a set has bits for.
    cpus.into_iter().for_each(|cpu| unsafe { libc::CPU_SET(cpu, &mut set) });
    set
}

fn own_cpus() -> Vec<usize> {
    let mut set = empty_set();
    // SAFETY: writes only the set.
    assert_eq!(unsafe { libc::sched_getaffinity(0, size_of_val(&set), &mut set) }, 0);
    members(&set)
}

#[test]
fn nearby_cpus_are_the_devices_that_the_caller_may_use_or_else_all_of_the_callers() {
    let root = Root::new("cpus");
    let near = || {
        let cpus = Cpus::near_under(root.path(), "0000:3B:00.0", &set_of(2..10));
        (cpus.count, cpus.subset.as_ref().map(members))
    };
    let list = |text| root.write("sys/bus/pci/devices/0000:3b:00.0/local_cpulist", text);
    assert_eq!(near(), (8, None));
    list("0-3,6,9-99999");
    assert_eq!(near(), (4, Some(vec![2, 3, 6, 9])));
    for text in ["", "0-63", "16-31", "2-x", "5000"] {
        list(text);
        assert_eq!(near(), (8, None), "{text}");
    }
}

fn resident_bytes(mapping: &Mapping) -> usize {
    let mut pages = vec![0; mapping.bytes() / page_bytes()];
    // SAFETY: the range is mapped, and the vector has a byte for each of its pages.
    let code =
        unsafe { libc::mincore(mapping.address() as _, mapping.bytes(), pages.as_mut_ptr()) };
    assert_eq!(code, 0);
    pages.iter().filter(|&page| page & 1 != 0).count() * page_bytes()
}

#[test]
fn every_page_is_touched_from_the_chosen_cpus_and_the_caller_keeps_its_own() {
    let own = own_cpus();
    for subset in [None, Some(set_of([own[0]]))] {
        let mut mapping = Mapping::new(CHECK_BYTES + HUGE_PAGE_BYTES + 5000).unwrap();
        let seen = Mutex::new(Vec::new());
        let has_room = |_| {
            seen.lock().unwrap().push(own_cpus());
            true
        };
        assert!(touch(&mut mapping, &Cpus { count: 3, subset }, &has_room));
        assert_eq!(resident_bytes(&mapping), mapping.bytes());
        assert_eq!(*seen.lock().unwrap(), [subset.as_ref().map_or(own.clone(), members)]);
        assert_eq!(own_cpus(), own);
    }
}

#[test]
fn touching_stops_when_the_rest_no_longer_fits() {
    let mut mapping = Mapping::new(8 * CHECK_BYTES).unwrap();
    let has_room = |bytes| bytes > 5 * CHECK_BYTES as u64;
    assert!(!touch(&mut mapping, &Cpus { count: 1, subset: None }, &has_room));
    assert_eq!(resident_bytes(&mapping), 2 * CHECK_BYTES);
    assert!(!touch(&mut mapping, &Cpus { count: 4, subset: None }, &|_| false));
}
