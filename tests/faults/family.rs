//! Driver calls that fail while memory passes between the pools of a family, or a slab changes its size.

use std::sync::{Arc, Mutex};

use cupool::sim::{Fault, Gate, Sim, SimStream};
use cupool::slab::{Batch, ResizableSlab};
use cupool::{Backing, Buffer, Error, Lane, Pool, Slab};
use cupool_testkit::input;
use cupool_testkit::models::family;
use cupool_testkit::models::pool::{Faults, RECORD_BYTES};

use super::{PAGE, assert_whole};

const BUDGET: usize = 12 * PAGE;
const FLOOR: usize = 2 * PAGE;
/// Most blocks lie on two chunks.
const BLOCK: usize = 3 * PAGE / 4;

/// The backing of the root, and whether it is fixed.
type Kind = (Backing, bool);

const PAGED: [Kind; 2] = [(Backing::Virtual, false), (Backing::Virtual, true)];
const KINDS: [Kind; 4] = [PAGED[0], PAGED[1], (Backing::Plain, false), (Backing::Plain, true)];

/// A child, with a buffer of ones that must survive whatever happens to the family.
struct Child {
    pool: Pool<Sim>,
    stream: Arc<SimStream>,
    lane: Lane<Sim>,
    kept: Buffer<u8, Sim>,
    /// Its recall handler frees these.
    cache: Arc<Mutex<Vec<Buffer<u8, Sim>>>>,
}

impl Child {
    fn new(root: &Pool<Sim>, name: &str) -> Self {
        let cache = Arc::new(Mutex::new(Vec::new()));
        let evicted = Arc::clone(&cache);
        let builder = root.child(name, BUDGET as u64).floor(FLOOR as u64);
        let pool =
            builder.on_recall(move |_| evicted.lock().unwrap().pop().is_some()).build().unwrap();
        let stream = root.driver().stream();
        let lane = pool.lane(&stream).unwrap();
        let mut kept = lane.alloc(FLOOR).unwrap();
        kept.fill(&stream, 1).unwrap();
        Self { pool, stream, lane, kept, cache }
    }

    fn borrow(&self, pages: usize) -> Result<Buffer<u8, Sim>, Error> {
        self.lane.alloc_zeros(pages * PAGE)
    }

    fn bounds(&self) -> (u64, u64) {
        (self.pool.stats().floor_bytes, self.pool.stats().budget_bytes)
    }
}

struct Family {
    sim: Sim,
    root: Pool<Sim>,
    a: Child,
    b: Child,
    gate: Option<Gate>,
    /// A slab of `a`, and blocks of twos.
    slab: Option<(ResizableSlab<u8, Sim>, Batch)>,
}

impl Family {
    fn new((backing, is_fixed): Kind) -> Self {
        let sim = Sim::new(2 * BUDGET as u64).counting_is_eager();
        let builder =
            super::builder(&sim).backing(backing).budget(BUDGET as u64).page_size(PAGE as u64);
        let root = if is_fixed { builder.fixed() } else { builder }.build().unwrap();
        Self {
            a: Child::new(&root, "a"),
            b: Child::new(&root, "b"),
            sim,
            root,
            gate: None,
            slab: None,
        }
    }

    /// Gives `a` all that the family has above the floors, as free memory.
    fn lend_all_to_a(&mut self) {
        drop(self.a.borrow(8).unwrap());
    }

    /// Gives `a` a slab, of which it holds the first two blocks.
    fn make_slab(&mut self, blocks: u32) {
        let (slab, stream) = (Slab::resizable(&self.a.lane, 16, BLOCK).unwrap(), &self.a.stream);
        slab.reserve(blocks).unwrap();
        slab.trim(blocks).unwrap();
        let (held, address) = (slab.take_batch(2).unwrap(), slab.address_mut(stream).unwrap());
        stream.write(address, u64::from(blocks) * BLOCK as u64, 2);
        self.slab = Some((slab, held));
    }

    fn slab(&self) -> &ResizableSlab<u8, Sim> {
        &self.slab.as_ref().unwrap().0
    }

    fn check(&self) {
        [&self.root, &self.a.pool, &self.b.pool].into_iter().for_each(Pool::audit);
        for Child { kept, stream, .. } in [&self.a, &self.b] {
            stream.check(kept.address(stream).unwrap(), kept.bytes(), 1);
        }
        if let Some((slab, held)) = &self.slab {
            let (stream, free) = (&self.a.stream, slab.take_batch(slab.blocks() - 2).unwrap());
            let address = slab.address_mut(stream).unwrap();
            let start = |block| address + u64::from(block) * BLOCK as u64;
            held.indices().for_each(|block| stream.check(start(block), BLOCK as u64, 2));
            free.indices().for_each(|block| stream.write(start(block), BLOCK as u64, 3));
        }
        self.sim.assert_clean();
    }

    /// Drops the children, after which the root must be whole.
    fn finish(self) {
        let Self { sim, root, a, b, gate, slab } = self;
        drop((gate, slab, a, b));
        assert_eq!(root.stats().child_bytes, 0);
        assert_whole(&sim, root, BUDGET);
    }
}

/// Fails each driver call of `act`, once and for good. The family must then be in order, and a second try must work.
fn sweep(
    kinds: &[Kind],
    prepare: impl Fn(&mut Family),
    act: impl Fn(&Family) -> Result<(), Error>,
) {
    for &kind in kinds {
        let start = || {
            let mut family = Family::new(kind);
            prepare(&mut family);
            family
        };
        let family = start();
        let before = family.sim.total_calls();
        act(&family).unwrap();
        let calls = 0..family.sim.total_calls() - before;
        family.finish();
        for (call, lasting) in calls.flat_map(|call| [(call, false), (call, true)]) {
            println!("{kind:?}, call {call}, lasting {lasting}");
            let (mut family, fault) = (start(), Fault::nth(call));
            let bounds = [family.a.bounds(), family.b.bounds()];
            family.sim.inject(if lasting { fault.for_good() } else { fault });
            let result = act(&family);
            family.sim.heal();
            assert!(result.is_err() || !lasting, "a dead driver went unnoticed");
            family.check();
            if result.is_err() {
                assert_eq!(
                    [family.a.bounds(), family.b.bounds()],
                    bounds,
                    "a failed call took effect"
                );
                family.gate = None;
                family.sim.synchronize();
                act(&family).unwrap();
                family.check();
            }
            family.finish();
        }
    }
}

#[test]
fn each_call_of_a_borrow_fails_once_and_for_good() {
    sweep(&KINDS, |_| {}, |family| family.b.borrow(8).map(drop));
}

#[test]
fn each_call_of_a_recall_of_idle_memory_fails_once_and_for_good() {
    let prepare = |family: &mut Family| {
        family.lend_all_to_a();
        family.sim.synchronize();
    };
    sweep(&KINDS, prepare, |family| family.b.borrow(8).map(drop));
}

#[test]
fn each_call_of_a_recall_of_busy_memory_fails_once_and_for_good() {
    let prepare = |family: &mut Family| {
        family.gate = Some(family.a.stream.hold());
        family.lend_all_to_a();
    };
    // A growing pool's segments change owner only by way of the driver, once they are idle.
    sweep(&[PAGED[0], PAGED[1], KINDS[3]], prepare, |family| family.b.borrow(8).map(drop));
}

#[test]
fn each_call_of_a_recall_through_a_handler_fails_once_and_for_good() {
    let prepare = |family: &mut Family| {
        let cache = [4, 4].map(|pages| family.a.borrow(pages).unwrap());
        family.a.cache.lock().unwrap().extend(cache);
        family.sim.synchronize();
    };
    sweep(&KINDS, prepare, |family| family.b.borrow(8).map(drop));
}

#[test]
fn each_call_of_a_change_of_floor_or_budget_fails_once_and_for_good() {
    sweep(&KINDS, Family::lend_all_to_a, |family| family.b.pool.set_floor(8 * PAGE as u64));
    sweep(&KINDS, Family::lend_all_to_a, |family| family.a.pool.set_budget(3 * PAGE as u64));
    // A slab's dropped view still maps the pages that must go, so this takes more than events.
    let prepare = |family: &mut Family| {
        family.a.pool.set_floor(10 * PAGE as u64).unwrap();
        family.make_slab(8);
        family.slab = None;
    };
    sweep(&PAGED, prepare, |family| family.a.pool.set_budget(3 * PAGE as u64));
}

#[test]
fn each_call_of_a_slabs_growth_fails_once_and_for_good() {
    let prepare = |family: &mut Family| {
        family.make_slab(2);
        drop(family.b.borrow(6).unwrap());
        family.sim.synchronize();
    };
    sweep(&PAGED, prepare, |family| family.slab().reserve(8));
}

#[test]
fn each_call_of_a_slabs_trim_fails_once_and_for_good() {
    let trim = |family: &Family| {
        // The first trim puts a fence behind the slab's work, and the second finds that fence passed.
        family.slab().trim(0)?;
        family.sim.synchronize();
        family.slab().trim(0)?;
        assert_eq!(family.slab().allocated_bytes(), 2 * PAGE as u64);
        Ok(())
    };
    // The pages go on to a sibling, or back to the slab. The driver may have refused to unmap them from their chunks.
    let prepare = |family: &mut Family| family.make_slab(5);
    sweep(&PAGED, prepare, |family| trim(family).and(family.b.borrow(6).map(drop)));
    sweep(&PAGED, prepare, |family| trim(family).and(family.slab().reserve(3)));
}

#[test]
fn each_call_of_random_families_fails_once_and_for_good() {
    input::for_seeds(4, 20 * RECORD_BYTES, |program| {
        for call in 0..family::run(program, Faults::None) {
            family::run(program, Faults::At { call, lasting: false });
            family::run(program, Faults::At { call, lasting: true });
        }
    });
}
