//! Choosing the CPUs that first touch pinned memory.
//!
//! Linux puts a page on the memory node of the CPU that first touches it, and copies are fastest
//! from the node that the GPU is attached to.

use arrayvec::ArrayString;

use super::files::{self, EMPTY};

const SET_BYTES: usize = size_of::<libc::cpu_set_t>();
const MOST_CPUS: usize = 8 * SET_BYTES;

/// Some of the CPUs that the calling thread may run on.
pub(crate) struct Cpus {
    /// At least one.
    pub(super) count: usize,
    /// Which they are, or `None` if they are all of the calling thread's.
    pub(super) subset: Option<libc::cpu_set_t>,
}

impl Cpus {
    /// The calling thread's CPUs that are near the PCI device `bus_id`, such as `0000:3B:00.0`. If
    /// none is, or the system does not say, it is all of that thread's CPUs.
    pub(crate) fn near(bus_id: &str) -> Self {
        let mut allowed = empty_set();
        // SAFETY: the call writes only the set, whose size it is given.
        if unsafe { libc::sched_getaffinity(0, SET_BYTES, &mut allowed) } != 0 {
            // The usual cause is a machine with more CPUs than the set can name.
            return Self { count: MOST_CPUS, subset: None };
        }
        Self::near_under("", bus_id, &allowed)
    }

    /// As [`near`](Self::near), among `allowed`, and with `/sys` inside the folder `root`.
    pub(super) fn near_under(root: &str, bus_id: &str, allowed: &libc::cpu_set_t) -> Self {
        let all = count(allowed);
        match local_cpus(root, bus_id, allowed).filter(|near| (1..all).contains(&count(near))) {
            Some(near) => Self { count: count(&near), subset: Some(near) },
            None => Self { count: all.max(1), subset: None },
        }
    }

    /// Moves the calling thread to these CPUs. A failure only costs speed.
    pub(super) fn confine_this_thread(&self) {
        if let Some(set) = &self.subset {
            // SAFETY: the call reads only the set, whose size it is given.
            unsafe { libc::sched_setaffinity(0, SET_BYTES, set) };
        }
    }
}

pub(super) fn empty_set() -> libc::cpu_set_t {
    // SAFETY: a set is an array of integers.
    unsafe { std::mem::zeroed() }
}

fn count(set: &libc::cpu_set_t) -> usize {
    // SAFETY: it only counts the set's bits.
    unsafe { libc::CPU_COUNT(set) as usize }
}

/// Those of `allowed` that are in the device's list, which is like `0-15,32-47,64`. A device on no
/// particular node lists every CPU.
fn local_cpus(root: &str, bus_id: &str, allowed: &libc::cpu_set_t) -> Option<libc::cpu_set_t> {
    let (mut name, mut text) = (ArrayString::<32>::from(bus_id).ok()?, EMPTY);
    name.make_ascii_lowercase();
    let list =
        files::read(format_args!("{root}/sys/bus/pci/devices/{name}/local_cpulist"), &mut text)?;
    let mut near = empty_set();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        for cpu in first.parse().ok()?..=last.parse::<usize>().ok()?.min(MOST_CPUS - 1) {
            // SAFETY: both sets have a bit for each number below `MOST_CPUS`.
            unsafe {
                if libc::CPU_ISSET(cpu, allowed) {
                    libc::CPU_SET(cpu, &mut near);
                }
            }
        }
    }
    Some(near)
}
