//! Backups, switches, queued wakes and families' sleeps, with the simulated device as the judge.

use std::sync::Arc;

use cupool::sim::{CaptureMode, Fault, Live, Sim, SimStream};
use cupool::{MIB, Pool};
use cupool_capi::ffi::Status;
use cupool_capi::{Allocator, Capacities, Error, Keep, Result};

/// So much that a wake takes several steps, each with an event of its own.
const BYTES: u64 = 512 * MIB;
const ASLEEP: Error = Error::Pool(cupool::Error::Asleep);

/// An allocator, and a stream that outlives it.
struct Model {
    pool: Allocator<Sim>,
    stream: Arc<SimStream>,
}

impl Model {
    fn new(sim: &Sim) -> Self {
        let capacities = Capacities { allocations: 1000, streams: 4, graphs: 4 };
        let pool = Allocator::new(Pool::builder(sim.clone()).budget(BYTES), capacities).unwrap();
        Self { pool, stream: sim.stream() }
    }

    fn child(&self) -> Self {
        Self {
            pool: self.pool.child("child", BYTES, |it| it.floor(0)).unwrap(),
            stream: self.stream.clone(),
        }
    }

    fn filled(&self, bytes: u64, value: u8) -> u64 {
        // SAFETY: the stream outlives the allocator.
        let address = unsafe { self.pool.alloc(bytes as usize, self.stream.raw().0) }.unwrap();
        self.stream.write(address, bytes, value);
        address
    }

    fn sleep(&self) {
        // SAFETY: the tests use no sleeping memory, and the judge checks that.
        unsafe { self.pool.sleep(Keep::Backup) }.unwrap();
    }

    fn switch_to(&self, next: &Self, blocks: bool) -> Result {
        // SAFETY: as in `sleep`.
        unsafe { self.pool.switch_to(&next.pool, true, blocks) }
    }

    fn wait_for(&self, address: u64) -> Result {
        // SAFETY: the stream outlives the allocator.
        unsafe { self.pool.wait_for_contents(address, self.stream.raw().0) }
    }
}

/// Runs a test on several seeds, and checks that no rule was broken and that all went back.
fn run(test: impl Fn(&Sim)) {
    for seed in 0..4 {
        let sim = Sim::new(4 << 30).with_seed(seed);
        test(&sim);
        sim.assert_clean();
        assert_eq!(sim.live(), Live::default());
    }
}

/// Runs a test on two pools with no parent, and then on two siblings of which only one fits.
fn run_on_pairs(test: impl Fn(&Sim, &Model, &Model)) {
    run(|sim| test(sim, &Model::new(sim), &Model::new(sim)));
    run(|sim| {
        let parent = Model::new(sim);
        test(sim, &parent.child(), &parent.child());
    });
}

fn pinned_bytes(sim: &Sim) -> u64 {
    sim.live().bytes - sim.used_bytes()
}

#[test]
fn a_backup_is_pinned_once_and_its_memory_goes_with_it() {
    run(|sim| {
        let model = Model::new(sim);
        let block = model.filled(BYTES, 1);
        model.pool.keep_backup().unwrap();
        let pinnings = sim.calls("allocate");
        for value in 1..4 {
            assert!(pinned_bytes(sim) >= BYTES);
            model.sleep();
            assert_eq!((model.pool.drop_backup(), sim.used_bytes()), (Err(ASLEEP), 0));
            model.pool.wake().unwrap();
            model.stream.check(block, BYTES, value);
            model.stream.write(block, BYTES, value + 1);
        }
        assert_eq!(sim.calls("allocate"), pinnings);
        model.pool.drop_backup().and(model.pool.drop_backup()).unwrap();
        assert_eq!(pinned_bytes(sim), 0);
    });
}

#[test]
fn a_later_sleep_copies_nothing_but_a_changed_byte() {
    run(|sim| {
        let model = Model::new(sim);
        let block = model.filled(BYTES, 1);
        let copies_out = || {
            let before = sim.calls("copy");
            model.sleep();
            let copies = sim.calls("copy") - before;
            model.pool.wake().map(|()| copies).unwrap()
        };
        assert!(copies_out() > 0);
        assert_eq!(copies_out(), 0);
        model.stream.write(block + BYTES - 1, 1, 2);
        assert_eq!(copies_out(), 1);
        model.stream.check(block, BYTES - 1, 1);
        model.stream.check(block + BYTES - 1, 1, 2);
    });
}

#[test]
fn two_pools_take_turns_and_keep_their_contents() {
    for blocks in [true, false] {
        run_on_pairs(|_, a, b| {
            let second = b.filled(BYTES, 100);
            b.sleep();
            let mut turns = [(a, a.filled(BYTES, 0), 0), (b, second, 100)];
            for _ in 0..4 {
                let [(from, ..), (to, block, value)] = &mut turns;
                from.switch_to(to, blocks).unwrap();
                assert!(from.pool.pool().is_asleep());
                if !blocks {
                    to.wait_for(*block).unwrap();
                }
                to.stream.check(*block, BYTES, *value);
                *value += 1;
                to.stream.write(*block, BYTES, *value);
                turns.reverse();
            }
        });
    }
}

#[test]
fn a_switch_can_discard_and_cannot_go_to_the_same_pool() {
    run_on_pairs(|_, a, b| {
        b.sleep();
        let block = a.filled(BYTES, 1);
        assert_eq!(a.switch_to(a, true), Err(Error::Invalid("a pool cannot switch to itself")));
        // SAFETY: nothing uses the memory until the next switch.
        unsafe { a.pool.switch_to(&b.pool, false, true) }.unwrap();
        assert_eq!(a.wait_for(block), Err(ASLEEP));
        b.switch_to(a, true).unwrap();
        assert_eq!(a.wait_for(block + 1), Err(Error::UnknownAddress(block + 1)));
        a.stream.check(block, BYTES, 0);
    });
}

#[test]
fn a_switch_that_fails_at_any_call_can_be_made_again() {
    for index in 0.. {
        let sim = Sim::new(4 << 30).with_seed(index);
        let (a, b) = (Model::new(&sim), Model::new(&sim));
        let (first, second) = (a.filled(4 * MIB, 1), b.filled(4 * MIB, 2));
        b.sleep();
        sim.inject(Fault::nth(index));
        let switched = a.switch_to(&b, true);
        sim.heal();
        switched.or_else(|_| a.switch_to(&b, true)).unwrap();
        b.stream.check(second, 4 * MIB, 2);
        b.switch_to(&a, true).unwrap();
        a.stream.check(first, 4 * MIB, 1);
        sim.synchronize();
        sim.assert_clean();
        if sim.faults_injected() == 0 {
            break;
        }
    }
}

#[test]
fn two_threads_can_switch_in_opposite_directions() {
    run_on_pairs(|_, a, b| {
        let blocks =
            [(a, 1), (b, 2)].map(|(model, value)| (model, model.filled(MIB, value), value));
        std::thread::scope(|scope| {
            for (from, to) in [(a, b), (b, a)] {
                scope.spawn(move || (0..20).for_each(|_| from.switch_to(to, false).unwrap()));
            }
        });
        for (model, block, value) in blocks {
            model.pool.wake().unwrap();
            model.stream.check(block, MIB, value);
        }
    });
}

#[test]
fn a_queued_wake_does_not_order_a_stream_that_has_not_asked() {
    let has_race = |seed| {
        let sim = Sim::new(4 << 30).with_seed(seed);
        let model = Model::new(&sim);
        let block = model.filled(BYTES, 1);
        model.sleep();
        model.pool.begin_wake().unwrap();
        model.stream.read(block, BYTES);
        sim.synchronize();
        !sim.take_violations().is_empty()
    };
    assert!((0..4).any(has_race));
}

#[test]
fn no_late_copy_lands_on_new_memory() {
    // The last request fits no hole, so it gets a second mapping of the holes' pages.
    for (bytes, is_captured) in [(MIB, false), (MIB, true), (BYTES / 2, false)] {
        run(|sim| {
            let model = Model::new(sim);
            let blocks = [(); 4].map(|()| model.filled(BYTES / 4, 1));
            model.sleep();
            model.pool.free(blocks[1]).and(model.pool.free(blocks[3])).unwrap();
            model.pool.begin_wake().unwrap();
            if is_captured {
                model.stream.begin_capture(CaptureMode::Global);
            }
            let block = model.filled(bytes, 2);
            if is_captured {
                model.stream.end_capture().unwrap().launch(&model.stream);
            }
            model.pool.wake().unwrap();
            model.stream.check(block, bytes, 2);
            sim.synchronize();
        });
    }
}

#[test]
fn a_pool_can_be_trimmed_and_closed_during_a_queued_wake() {
    run(|sim| {
        let model = Model::new(sim);
        let blocks = [(); 2].map(|()| model.filled(BYTES / 2, 1));
        model.sleep();
        model.pool.begin_wake().and(model.pool.free(blocks[1])).unwrap();
        model.pool.pool().trim_to(0).unwrap();
        model.pool.close().unwrap();
    });
}

#[test]
fn a_family_sleeps_and_wakes_but_for_a_member_that_slept_before() {
    for is_kept in [true, false] {
        run(|sim| {
            let parent = Model::new(sim);
            let (child, idle) = (parent.child(), parent.child());
            let members = [&parent, &child, &child.child()];
            let blocks = members.map(|model| model.filled(4 * MIB, 7));
            idle.sleep();
            child.sleep();
            child.pool.begin_wake().unwrap();
            // SAFETY: nothing uses the memory until the wake.
            unsafe { parent.pool.sleep_family(is_kept) }.unwrap();
            assert_eq!(sim.used_bytes(), 0);
            let refusal = child.wait_for(blocks[1]).unwrap_err();
            assert_eq!(refusal.status(), Status::CupoolErrorAsleep);
            parent.pool.wake_family().unwrap();
            assert!(idle.pool.pool().is_asleep());
            child.pool.drop_backup().unwrap();
            assert_eq!(pinned_bytes(sim), 0);
            for block in blocks {
                parent.stream.check(block, 4 * MIB, if is_kept { 7 } else { 0 });
            }
        });
    }
}

#[test]
fn each_members_own_wake_unpins_its_contents() {
    run(|sim| {
        let parent = Model::new(sim);
        let child = parent.child();
        _ = (parent.filled(4 * MIB, 1), child.filled(8 * MIB, 2));
        // SAFETY: nothing uses the memory until the wake.
        unsafe { parent.pool.sleep_family(true) }.unwrap();
        parent.pool.wake().unwrap();
        assert_eq!(pinned_bytes(sim), 8 * MIB);
        child.pool.wake().unwrap();
        assert_eq!(pinned_bytes(sim), 0);
    });
}

#[test]
fn a_sleep_into_too_little_memory_leaves_the_backup_as_it_was() {
    run(|sim| {
        let model = Model::new(sim);
        model.filled(4 * MIB, 1);
        model.pool.keep_backup().unwrap();
        // SAFETY: no byte is lent.
        let refusal = unsafe { model.pool.sleep(Keep::In(0..0)) };
        assert_eq!(refusal, Err(Error::KeepTooSmall { needed_bytes: 4 * MIB, given_bytes: 0 }));
        assert_eq!(pinned_bytes(sim), 4 * MIB);
    });
}
