//! Driver calls that fail while a pool falls asleep or wakes.

use std::sync::Arc;

use cupool::sim::{Fault, Live, Sim, SimStream};
use cupool::{Backing, Buffer, Checking, Error, Growable, Lane, Pool};

use super::{BUDGET, PAGE, assert_whole, builder, device};

/// Which pool of a family sleeps.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Growing,
    Guarded,
    Fixed,
    Child,
    ChildOfFixed,
}

const KINDS: [Kind; 5] =
    [Kind::Growing, Kind::Guarded, Kind::Fixed, Kind::Child, Kind::ChildOfFixed];

/// A pool with buffers of ones.
struct Sleeper {
    sim: Sim,
    stream: Arc<SimStream>,
    root: Pool<Sim>,
    pool: Pool<Sim>,
    pinned: Lane<Sim>,
    buffer: Buffer<u8, Sim>,
    /// It is a view, where the pool can have one.
    growable: Option<Growable<u8, Sim>>,
}

impl Sleeper {
    fn new(kind: Kind) -> Self {
        let sim = device();
        let root = match kind {
            Kind::Growing | Kind::Child => builder(&sim),
            Kind::Guarded => builder(&sim).checking(Checking::Guards),
            Kind::Fixed | Kind::ChildOfFixed => builder(&sim).fixed().page_size(PAGE as u64),
        };
        let (root, stream) = (root.build().unwrap(), sim.stream());
        let pool = match kind {
            Kind::Child | Kind::ChildOfFixed => {
                root.child("child", 3 * PAGE as u64).build().unwrap()
            }
            _ => root.clone(),
        };
        let lane = pool.lane(&stream).unwrap();
        let mut growable = (!pool.is_fixed()).then(|| lane.alloc_growable(1, PAGE).unwrap());
        growable.iter_mut().for_each(|it| it.fill(&stream, 1).unwrap());
        let mut buffer = lane.alloc(PAGE + 1).unwrap();
        buffer.fill(&stream, 1).unwrap();
        let pinned = builder(&sim).backing(Backing::Pinned).build().unwrap().lane(&stream).unwrap();
        Self { sim, stream, root, pool, pinned, buffer, growable }
    }

    fn sleep(&self, keeps: bool) -> Result<u64, Error> {
        self.pool.sleep(keeps.then_some(&self.pinned))
    }

    fn assert_holds(&self, value: u8) {
        for view in self.growable.iter().map(Growable::as_view).chain([self.buffer.as_view()]) {
            self.stream.check(view.address(&self.stream).unwrap(), view.bytes(), value);
        }
        self.sim.assert_clean();
    }

    /// Drops all but the root, which must then be whole.
    fn finish(self) {
        let Self { sim, root, pool, pinned, buffer, growable, .. } = self;
        drop((buffer, growable, pool, pinned));
        root.wake().unwrap();
        assert_whole(&sim, root, BUDGET - 512);
    }

    /// Drops everything as it is.
    fn abandon(self) {
        let sim = self.sim.clone();
        drop(self);
        sim.assert_clean();
        assert_eq!(sim.live(), Live::default());
    }
}

#[test]
fn each_call_of_a_sleep_and_a_wake_fails_once_and_for_good() {
    let cases = KINDS.into_iter().flat_map(|kind| [(kind, false), (kind, true)]);
    for (kind, keeps) in cases {
        let sleeper = Sleeper::new(kind);
        let before = sleeper.sim.total_calls();
        sleeper.sleep(keeps).and_then(|_| sleeper.pool.wake()).unwrap();
        let calls = 0..sleeper.sim.total_calls() - before;
        for (call, lasting) in calls.flat_map(|call| [(call, false), (call, true)]) {
            for is_abandoned in [false, true] {
                println!("{kind:?}, keeps {keeps}, call {call}, lasting {lasting}, {is_abandoned}");
                let (sleeper, fault) = (Sleeper::new(kind), Fault::nth(call));
                sleeper.sim.inject(if lasting { fault.for_good() } else { fault });
                let slept = sleeper.sleep(keeps);
                let is_discarded = !keeps && sleeper.pool.is_asleep();
                let result = slept.and(sleeper.pool.wake());
                assert!(result.is_err() || !lasting, "a dead driver went unnoticed");
                sleeper.sim.heal();
                [&sleeper.root, &sleeper.pool].into_iter().for_each(Pool::audit);
                if is_abandoned {
                    sleeper.abandon();
                    continue;
                }
                sleeper.pool.wake().unwrap();
                sleeper.assert_holds(u8::from(!is_discarded));
                assert_eq!(sleeper.pinned.stats().requested_bytes, 0);
                sleeper.finish();
            }
        }
    }
}

#[test]
fn a_page_that_the_driver_does_not_take_back_serves_the_wake() {
    let sim = device();
    let pool = builder(&sim).fixed().build().unwrap();
    sim.inject(Fault::nth(0).of("release_page").for_good());
    assert!(matches!(pool.sleep(None), Err(Error::Driver(_))) && pool.is_asleep());
    pool.wake().unwrap();
    assert_eq!(sim.used_bytes(), BUDGET as u64);
    sim.heal();
    assert_whole(&sim, pool, BUDGET);
}

#[test]
fn a_child_inside_a_sleeping_one_wakes_after_it() {
    let sim = device();
    let root = builder(&sim).build().unwrap();
    let child =
        root.child("child", 2 * PAGE as u64).fixed().page_size(PAGE as u64).build().unwrap();
    let inner = child.child("inner", PAGE as u64).build().unwrap();
    inner.sleep(None).and_then(|_| child.sleep(None)).unwrap();
    assert_eq!((root.stats().child_bytes, inner.wake()), (0, Err(Error::Asleep)));
    child.wake().and_then(|()| inner.wake()).unwrap();
    assert_eq!(sim.used_bytes(), 2 * PAGE as u64);
}

#[test]
fn a_fixed_pool_gets_back_a_child_that_was_dropped_asleep_on_a_full_card() {
    let sim = device();
    let pool = builder(&sim).fixed().page_size(PAGE as u64).build().unwrap();
    let child = pool.child("child", 2 * PAGE as u64).build().unwrap();
    child.sleep(None).unwrap();
    let rival = builder(&sim).budget((BUDGET + PAGE) as u64).fixed().build().unwrap();
    drop(child);
    assert_eq!(pool.stats().child_bytes, 0);
    assert!(pool.lane(&sim.stream()).unwrap().alloc::<u8>(BUDGET).is_err());
    drop(rival);
    assert_whole(&sim, pool, BUDGET);
}

#[test]
fn a_wake_after_a_failed_one_waits_for_no_other_stream() {
    let sleeper = Sleeper::new(Kind::Growing);
    let (sim, pool) = (&sleeper.sim, &sleeper.pool);
    sleeper.sleep(true).unwrap();
    let _gate = sim.stream().hold();
    for call in 0.. {
        sim.inject(Fault::nth(call).for_good());
        if pool.wake().is_ok() {
            break;
        }
        // This gets past the wait for the copies that are left, and no further.
        sim.inject(Fault::nth(0).of("copy"));
        let waits = sim.calls("synchronize_device");
        pool.wake().unwrap_err();
        assert_eq!(sim.calls("synchronize_device"), waits);
    }
    sim.heal();
    sleeper.assert_holds(1);
}
