//! Pinned segments: registered where that is possible, and otherwise from `cuMemHostAlloc`.

use std::fs;

use cupool::driver::{DriverError, DriverResult, RawStream, entered};
use cupool::{Backing, Cuda, Driver, Error, Limit, MIB, Pool};
use cupool_testkit::fork::in_child;
use cupool_testkit::host_heap::{Counting, host_allocations};

use crate::Device;
use crate::fake::Fake;

scenarios! {
    fake: a_large_segment_is_registered_once_and_a_small_one_is_the_drivers,
        the_driver_allocates_what_it_cannot_register,
        a_segment_of_the_drivers_is_never_taken_for_a_registered_one,
        pinning_needs_neither_huge_pages_nor_threads,
        failures_leave_nothing_mapped,
        a_segment_stays_mapped_until_it_is_unregistered,
        pinning_does_not_use_the_host_allocator,
        a_forked_child_neither_inherits_pinned_memory_nor_touches_it,
        more_than_the_host_has_is_out_of_memory;
    both: ;
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const NOT_SUPPORTED: i32 = 801;

fn driver(device: &Device) -> Cuda {
    Cuda::new(&device.context).unwrap()
}

fn pin(driver: &Cuda, bytes: u64) -> DriverResult<u64> {
    // SAFETY: pinned memory ignores the stream.
    entered(driver, || unsafe { driver.allocate(Backing::Pinned, bytes, RawStream::LEGACY) })
}

fn free(driver: &Cuda, address: u64) -> DriverResult {
    // SAFETY: the tests free only segments from `pin`, and queue no work on them.
    entered(driver, || unsafe { driver.free(Backing::Pinned, address, RawStream::LEGACY) })
}

/// The live segments that are registered, and those that the driver has allocated.
fn counts(fake: &Fake) -> [i32; 2] {
    ["registrations", "segments"].map(|it| fake.get(it))
}

fn kib_as_bytes(text: &str) -> u64 {
    text.trim().trim_end_matches(" kB").parse::<u64>().unwrap() * 1024
}

/// The size of the mappings that have a flag: `dc` is `MADV_DONTFORK`, `hg` is `MADV_HUGEPAGE`,
/// and `wr` is writable.
fn bytes_with(flag: &str) -> u64 {
    let text = fs::read_to_string("/proc/self/smaps").unwrap();
    let values = |key| text.lines().filter_map(move |line| line.strip_prefix(key));
    let mappings = values("Size:").zip(values("VmFlags:"));
    let flagged = mappings.filter(|(_, flags)| flags.split(' ').any(|it| it == flag));
    flagged.map(|(size, _)| kib_as_bytes(size)).sum()
}

/// Pins a segment, writes all of it, and frees it. Returns the `counts` while it was live.
#[track_caller]
fn round_trip(driver: &Cuda, fake: &Fake, bytes: u64) -> [i32; 2] {
    let address = pin(driver, bytes).unwrap();
    assert_eq!(address % 256, 0);
    // SAFETY: the segment is live, and has that size.
    unsafe { (address as *mut u8).write_bytes(0xFF, bytes as usize) };
    let live = counts(fake);
    free(driver, address).unwrap();
    assert_eq!((counts(fake), bytes_with("dc")), ([0, 0], 0));
    live
}

fn a_large_segment_is_registered_once_and_a_small_one_is_the_drivers(device: &Device, fake: &Fake) {
    let driver = driver(device);
    for bytes in [256, 2 * MIB - 256] {
        assert_eq!(round_trip(&driver, fake, bytes), [0, 1]);
    }
    for bytes in [2 * MIB, 2 * MIB + 256, 131 * MIB] {
        assert_eq!(round_trip(&driver, fake, bytes), [1, 0]);
        assert!((bytes..bytes + MIB).contains(&(fake.get("last_registered_bytes") as u64)));
    }
    let (before, address) = (bytes_with("hg"), pin(&driver, 8 * MIB).unwrap());
    assert_eq!(address % (2 * MIB), 0);
    if fs::exists("/sys/kernel/mm/transparent_hugepage").unwrap() {
        assert_eq!(bytes_with("hg") - before, 8 * MIB);
    }
}

fn the_driver_allocates_what_it_cannot_register(device: &Device, fake: &Fake) {
    const CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: i32 = 91;
    const HOST_REGISTER_SUPPORTED: i32 = 99;
    for (quirk, value) in [
        ("missing_attribute", CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM),
        ("missing_attribute", HOST_REGISTER_SUPPORTED),
        ("register_error", NOT_SUPPORTED),
        ("register_error", DriverError::OUT_OF_MEMORY as i32),
    ] {
        fake.set(quirk, value);
        assert_eq!(round_trip(&driver(device), fake, 8 * MIB), [0, 1], "{quirk} {value}");
        fake.set(quirk, 0);
    }
}

fn a_segment_of_the_drivers_is_never_taken_for_a_registered_one(device: &Device, fake: &Fake) {
    for offset in [0, 256, 512, 2 * MIB - 512, 2 * MIB - 256] {
        fake.set("host_offset", offset as i32);
        assert_eq!(round_trip(&driver(device), fake, MIB), [0, 1], "{offset}");
    }
}

fn pinning_needs_neither_huge_pages_nor_threads(device: &Device, fake: &Fake) {
    // SAFETY: this changes only a setting of the test's own process.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1_u64, 0_u64, 0_u64, 0_u64) }, 0);
    assert_eq!(round_trip(&driver(device), fake, 32 * MIB), [1, 0]);

    unsafe extern "C" {
        fn pthread_setattr_default_np(attributes: *const libc::pthread_attr_t) -> i32;
    }
    // SAFETY: the attributes are initialised before their use. No thread can start with such a stack.
    unsafe {
        let mut attributes = std::mem::zeroed();
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setstacksize(&mut attributes, 1 << 60);
        assert_eq!(pthread_setattr_default_np(&attributes), 0);
    }
    assert_eq!(round_trip(&driver(device), fake, 32 * MIB), [1, 0]);
}

fn failures_leave_nothing_mapped(device: &Device, fake: &Fake) {
    let driver = driver(device);
    let fail =
        |bytes| assert_eq!(pin(&driver, bytes).unwrap_err().code, DriverError::OUT_OF_MEMORY);
    fake.set("host_is_full", 1);
    // The C library keeps the stacks of the first call's threads.
    fail(8 * MIB);
    let before = bytes_with("wr");
    (0..32).for_each(|step| fail(2 * MIB + step * 128 * 1024));
    assert_eq!((counts(fake), bytes_with("dc")), ([0, 0], 0));
    // The slack is for the test's own heap. The mappings' padding alone would be 64 MiB.
    assert!(bytes_with("wr") < before + 2 * MIB);
}

fn a_segment_stays_mapped_until_it_is_unregistered(device: &Device, fake: &Fake) {
    let driver = driver(device);
    let address = pin(&driver, 4 * MIB).unwrap();
    fake.set("unregister_error", NOT_SUPPORTED);
    assert_eq!(free(&driver, address).unwrap_err().call, "cuMemHostUnregister");
    assert!(bytes_with("dc") >= 4 * MIB);
    fake.set("unregister_error", 0);
    free(&driver, address).unwrap();
    assert_eq!((counts(fake), bytes_with("dc")), ([0, 0], 0));
}

fn pinning_does_not_use_the_host_allocator(device: &Device, _: &Fake) {
    let driver = driver(device);
    let work = || {
        for bytes in [MIB, 8 * MIB, 130 * MIB] {
            free(&driver, pin(&driver, bytes).unwrap()).unwrap();
        }
        pin(&driver, u64::MAX).unwrap_err();
        driver.memory(Backing::Pinned).unwrap();
    };
    assert_eq!(host_allocations(work), 0);
}

fn a_forked_child_neither_inherits_pinned_memory_nor_touches_it(device: &Device, fake: &Fake) {
    let pool = device.builder().backing(Backing::Pinned).build().unwrap();
    let lane = pool.lane(&device.stream).unwrap();
    let mut buffer = lane.alloc_host::<u8>(8 << 20).unwrap();
    buffer.write().unwrap().fill(7);
    let address = buffer.host_address().unwrap() as usize & !((2 << 20) - 1);
    let mut everything = Some((pool, lane, buffer));
    let status = in_child(|| {
        // This succeeds only if the parent's memory is not there. The child's own must then be left alone.
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: the flags keep the call from replacing anything.
        let own = unsafe { libc::mmap(address as _, 1, libc::PROT_NONE, flags, -1, 0) };
        assert_eq!(own as usize, address);
        let (pool, lane, mut buffer) = everything.take().unwrap();
        let errors = [
            buffer.read().err(),
            buffer.try_read().err(),
            buffer.read_with(|_| ()).err(),
            buffer.write().err(),
            buffer.try_write().err(),
            buffer.write_with(|_| ()).err(),
            buffer.host_address().err(),
            buffer.host_address_mut().err(),
            buffer.to_vec(&device.stream).err(),
            pool.trim().err(),
        ];
        assert_eq!(errors, [Some(Error::Forked); 10]);
        drop((buffer, lane, pool));
        // SAFETY: the page is the child's own. The call fails if it has been unmapped.
        assert_eq!(unsafe { libc::mprotect(own, 1, libc::PROT_READ) }, 0);
        assert_eq!(counts(fake), [1, 0]);
    });
    assert_eq!(status, 0);
    let (pool, lane, buffer) = everything.unwrap();
    assert!(buffer.read().unwrap() == vec![7; 8 << 20]);
    drop((buffer, lane));
    pool.close().unwrap();
    assert_eq!((counts(fake), bytes_with("dc")), ([0, 0], 0));
}

fn more_than_the_host_has_is_out_of_memory(device: &Device, fake: &Fake) {
    // If the check were lost, the request would go to the fake driver, which touches none of it.
    fake.set("missing_attribute", 99);
    let (free_bytes, total_bytes) = driver(device).memory(Backing::Pinned).unwrap();
    assert!(0 < free_bytes && free_bytes < total_bytes);
    let host = Pool::host().build().unwrap();
    assert_eq!(host.driver().memory(Backing::Pinned), Ok((total_bytes, total_bytes)));

    let builder = || Pool::device(&device.context).backing(Backing::Pinned);
    crate::assert_says(builder().budget(total_bytes).fixed().build(), &["free memory"]);
    let lane = builder().budget(2 * total_bytes).build().unwrap().lane(&device.stream).unwrap();
    let refusal = cupool_testkit::out_of_memory(lane.alloc::<u8>(total_bytes as usize));
    assert_eq!((refusal.limit, counts(fake)), (Limit::Device, [0, 0]));
    lane.alloc::<u8>(8 << 20).unwrap();
}
