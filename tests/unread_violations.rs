//! The simulated device fails a test that ends with a violation that nobody has read.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cupool::driver::{RawStream, entered};
use cupool::sim::{CaptureMode, Rule, Sim};
use cupool::{Backing, Buffer, Driver, GIB, MIB, Pool};

/// Records a [`Rule::BadAddress`] whose text names `address`.
fn read_unmapped(sim: &Sim, address: u64) {
    sim.stream().read(address, 1);
}

/// A buffer of zeros, which holds the only references to its pool, its lane and its stream.
fn lone_buffer(sim: &Sim) -> Buffer<u8, Sim> {
    let pool = Pool::builder(sim.clone()).budget(2 * MIB).build().unwrap();
    pool.lane(&sim.stream()).unwrap().alloc_zeros(256).unwrap()
}

/// Runs `body`, and returns the text of its panic if it has one.
fn complaint(body: impl FnOnce()) -> Option<String> {
    catch_unwind(AssertUnwindSafe(body)).err().map(|panic| *panic.downcast().unwrap())
}

fn complaint_at_drop<T>(handle: T) -> Option<String> {
    complaint(|| drop(handle))
}

#[test]
fn the_last_drop_panics_with_the_seed_and_each_violation() {
    let sim = Sim::new(GIB).with_seed(41);
    [0x10, 0x20].into_iter().for_each(|address| read_unmapped(&sim, address));
    let text = complaint_at_drop(sim).unwrap();
    let parts = ["seed 41", "BadAddress", "0x10,", "0x20,"];
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
}

#[test]
fn each_kind_of_handle_puts_off_the_panic_until_its_own_drop() {
    type Hold = fn(&Sim) -> Box<dyn Any>;
    let holders: [Hold; 7] = [
        |sim| Box::new(sim.clone()),
        |sim| Box::new(sim.new_device(GIB)),
        |sim| Box::new(sim.stream()),
        |sim| {
            let stream = sim.stream();
            stream.begin_capture(CaptureMode::Global);
            Box::new(stream.end_capture().unwrap())
        },
        |sim| Box::new(Pool::builder(sim.clone()).build().unwrap()),
        |sim| Box::new(lone_buffer(sim)),
        |sim| {
            let pool = Pool::builder(sim.clone()).budget(4 * MIB).build().unwrap();
            let child = pool.child("child", 2 * MIB).build().unwrap();
            Box::new(child.lane(&sim.stream()).unwrap())
        },
    ];
    for (index, hold) in holders.into_iter().enumerate() {
        let sim = Sim::new(GIB);
        let holder = hold(&sim);
        read_unmapped(&sim, 0x10);
        assert_eq!(complaint_at_drop(sim), None, "holder {index}");
        assert!(complaint_at_drop(holder).is_some_and(|it| it.contains("0x10,")), "holder {index}");
    }
}

#[test]
fn violations_that_were_read_or_taken_cause_no_panic() {
    for read in [Sim::violations, Sim::take_violations] {
        let sim = Sim::new(GIB);
        // The machine keeps only the first 64, so nobody could read the rest.
        (1..100).for_each(|address| read_unmapped(&sim, address));
        assert_eq!(read(&sim).len(), 64);
        assert_eq!(complaint_at_drop(sim), None);
    }
}

#[test]
fn a_violation_after_the_last_read_is_reported_alone() {
    for read in [Sim::violations, Sim::take_violations] {
        let sim = Sim::new(GIB);
        read_unmapped(&sim, 0x10);
        assert_eq!(read(&sim)[0].rule, Rule::BadAddress);
        read_unmapped(&sim, 0x20);
        let text = complaint_at_drop(sim).unwrap();
        assert!(text.contains("0x20,") && !text.contains("0x10,"), "{text}");
    }
}

#[test]
fn a_violation_in_a_pools_teardown_is_reported() {
    let sim = Sim::new(GIB);
    let (buffer, hidden) = (lone_buffer(&sim), sim.stream());
    let address = buffer.address(buffer.stream()).unwrap();
    buffer.stream().synchronize();
    let _gate = hidden.hold();
    hidden.read(address, 1);
    sim.assert_clean();
    drop((sim, hidden));
    assert!(complaint_at_drop(buffer).unwrap().contains("FreedInUse"));
}

#[test]
fn a_check_that_is_still_queued_runs_unless_a_violation_was_read() {
    for is_one_read in [false, true] {
        let sim = Sim::new(GIB);
        // A pool would finish the stream's work in its teardown, so the memory is the driver's own.
        // SAFETY: the legacy stream always exists.
        let allocate = || unsafe { sim.allocate(Backing::Plain, 1, RawStream::LEGACY) };
        let (stream, memory) = (sim.stream(), entered(&sim, allocate).unwrap());
        if is_one_read {
            read_unmapped(&sim, 0x10);
            assert_eq!(sim.take_violations().len(), 1);
        }
        let gate = stream.hold();
        stream.write(memory, 1, 1);
        stream.check(memory, 1, 2);
        assert_eq!(sim.violations(), []);
        let found = complaint_at_drop((stream, gate, sim));
        assert_eq!(found.map(|text| text.contains("WrongBytes")), (!is_one_read).then_some(true));
    }
}

#[test]
fn a_test_that_is_already_failing_keeps_its_own_panic() {
    let text = complaint(|| {
        let sim = Sim::new(GIB);
        read_unmapped(&sim, 0x10);
        std::panic::panic_any(String::from("the first failure"));
    });
    assert_eq!(text.unwrap(), "the first failure");
}

#[cfg(unix)]
#[test]
fn a_forked_child_leaves_the_violations_to_its_parent() {
    let mut sim = Some(Sim::new(GIB));
    read_unmapped(sim.as_ref().unwrap(), 0x10);
    assert_eq!(cupool_testkit::fork::in_child(|| drop(sim.take())), 0);
    assert!(complaint_at_drop(sim).unwrap().contains("0x10,"));
}
