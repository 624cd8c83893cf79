//! Pinned and managed memory, and memory that is only pending.

use std::time::Duration;

use cupool::{Backing, Error, GIB, Limit, Pool};
use cupool_testkit::out_of_memory;

use crate::rig::{MIB, PATIENCE, Rig, simulated};

scenarios!(
    staging_buffer_recycled,
    pending_memory_is_reported_or_waited_for,
    host_access_waits_for_conflicting_work,
    a_declaration_outlasts_a_write_by_the_host,
    the_host_cannot_have_device_memory,
    pinned_sizes_are_not_rounded_to_powers_of_two,
    pinned_buffers_work_from_another_context,
    managed_memory_is_shared_with_the_host,
);

/// Reserved at once, since the driver may wait for the device when it pins memory.
pub fn pinned<R: Rig>(rig: &R, budget_bytes: usize) -> Pool<R::Driver> {
    rig.builder(budget_bytes).backing(Backing::Pinned).fixed().build().unwrap()
}

fn staging_buffer_recycled<R: Rig>(rig: &R) {
    let (device, stream) = rig.lane(&rig.pool(2 * MIB));
    let host = pinned(rig, 2 * MIB).lane(&stream).unwrap();
    let (mut x, mut staging) = (device.alloc::<u8>(MIB).unwrap(), host.alloc_host(MIB).unwrap());
    rig.host_write(&mut staging, 1);
    let gate = rig.hold(&stream);
    x.copy_from(&stream, &staging).unwrap();
    drop(staging);
    rig.host_write(&mut host.alloc_host(MIB).unwrap(), 2);
    rig.open(gate);
    rig.check(&stream, x.as_view(), 1);
}

fn pending_memory_is_reported_or_waited_for<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&pinned(rig, MIB));
    let gate = rig.hold(&stream);
    drop(rig.filled(&lane, MIB, 1));
    let error = out_of_memory(lane.alloc::<u8>(MIB));
    assert_eq!((error.limit, error.pending_bytes), (Limit::Pending, MIB as u64));
    assert!(lane.alloc_wait::<u8>(MIB, Duration::from_millis(2)).unwrap_err().is_pending());
    // Waiting cannot help this one, so it fails at once: the gate would expire otherwise.
    assert_eq!(out_of_memory(lane.alloc_wait::<u8>(MIB + 1, Duration::MAX)).limit, Limit::Budget);
    rig.open_soon(gate);
    let mut x = lane.alloc_wait::<u8>(MIB, PATIENCE).unwrap().into_host().unwrap();
    rig.host_write(&mut x, 2);
    rig.check(&stream, x.as_view(), 2);
}

fn host_access_waits_for_conflicting_work<R: Rig>(rig: &R) {
    let pool = pinned(rig, MIB);
    let ((lane, a), (_side, b)) = (rig.lane(&pool), rig.lane(&pool));
    let mut x = lane.alloc_host::<u8>(4096).unwrap();
    rig.open_soon(rig.hold(&a));
    rig.write(&a, x.as_view_mut(), 1);
    assert_eq!(rig.host_read(&x), [1; 4096]);

    let gate = rig.hold(&b);
    rig.check(&b, x.as_view(), 1);
    assert_eq!(rig.host_read(&x), [1; 4096]);
    rig.open_soon(gate);
    rig.host_write(&mut x, 2);
    rig.check(&a, x.as_view(), 2);
}

fn a_declaration_outlasts_a_write_by_the_host<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&pinned(rig, MIB));
    let mut x = lane.alloc_host::<u8>(MIB).unwrap();
    x.declare(&stream).unwrap();
    rig.host_write(&mut x, 1);
    let (address, _gate) = (x.host_address().unwrap(), rig.hold(&stream));
    rig.check_raw(&stream, address, MIB, 1);
    drop(x);
    assert!(lane.alloc_host::<u8>(MIB).unwrap_err().is_pending());
}

fn the_host_cannot_have_device_memory<R: Rig>(rig: &R) {
    let (lane, _) = rig.lane(&rig.pool(2 * MIB));
    assert!(matches!(lane.alloc_host::<u8>(1), Err(Error::Invalid(_))));
    assert!(lane.alloc::<u8>(1).unwrap().into_host().is_err());
}

fn pinned_sizes_are_not_rounded_to_powers_of_two<R: Rig>(rig: &R) {
    let pool = Pool::builder(rig.driver()).backing(Backing::Pinned).build().unwrap();
    let x = rig.lane(&pool).0.alloc_host::<u8>(33 * MIB).unwrap();
    assert!((x.bytes()..=x.bytes() + 2 * MIB as u64).contains(&pool.stats().reserved_bytes));
}

fn pinned_buffers_work_from_another_context<R: Rig>(rig: &R) {
    let other = rig.other_context();
    let (device, far) = other.lane(&other.pool(2 * MIB));
    let (host, near) = rig.lane(&pinned(rig, MIB));
    let (mut x, mut staging) = (device.alloc::<u8>(MIB).unwrap(), host.alloc_host(MIB).unwrap());
    rig.open_soon(rig.hold(&near));
    rig.write(&near, staging.as_view_mut(), 1);
    x.copy_from(&far, &staging).unwrap();
    rig.host_write(&mut staging, 2);
    staging.copy_from(&far, &x).unwrap();
    assert!(rig.host_read(&staging) == [1; MIB]);
    assert_eq!(host.pool().lane(&far).unwrap_err(), Error::ForeignStream { device: None });
}

fn managed_memory_is_shared_with_the_host<R: Rig>(rig: &R) {
    let budget_bytes = 2 * rig.memory().1 as usize;
    let pool = rig.builder(budget_bytes).backing(Backing::Managed).build().unwrap();
    let (lane, stream) = rig.lane(&pool);
    let mut x = lane.alloc_host::<u8>(4096).unwrap();
    rig.host_write(&mut x, 1);
    x.prefetch(&stream, false).unwrap();
    rig.check(&stream, x.as_view(), 1);
    rig.write(&stream, x.as_view_mut(), 2);
    x.prefetch(&stream, true).unwrap();
    assert_eq!(rig.host_read(&x), [2; 4096]);

    let gate = rig.hold(&stream);
    rig.check(&stream, x.as_view(), 2);
    let address = x.host_address().unwrap();
    drop(x);
    assert_ne!(lane.alloc_host::<u8>(4096).unwrap().host_address().unwrap(), address);
    rig.open(gate);
}

#[test]
fn managed_memory_exceeds_the_card_and_is_prefetched() {
    simulated::run(|rig| {
        let builder = Pool::builder(rig.driver()).backing(Backing::Managed);
        let (lane, stream) = rig.lane(&builder.budget(200 * GIB).build().unwrap());
        let parts = [1, 2, 3].map(|value| rig.filled(&lane, 60 << 30, value));
        assert_eq!(rig.sim.calls("prefetch"), 3, "one for each growth");
        parts[0].prefetch(&stream, false).unwrap();
        assert_eq!(rig.sim.calls("prefetch"), 4);
        rig.check(&stream, parts[0].as_view(), 1);
    });
}

#[test]
fn managed_memory_is_refused_where_any_kernel_locks_the_host_out() {
    let sim = cupool::sim::Sim::new(GIB).without_concurrent_managed_access();
    let error = Pool::builder(sim).backing(Backing::Managed).build().unwrap_err();
    assert!(error.to_string().contains("while any kernel runs"), "{error}");
}
