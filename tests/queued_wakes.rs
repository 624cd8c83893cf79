//! Each way to reach a pool's memory while a wake's copies are still queued. The simulated device fails a test on a
//! use that is not ordered after those copies, however early they happen to run.

use std::sync::Arc;

use cupool::sim::{Sim, SimStream};
use cupool::{Backing, Buffer, Lane, MIB, Pool, Slab, Waking};

const PAGE: usize = 2 * MIB as usize;

/// A pool of four pages.
struct Rig {
    sim: Sim,
    stream: Arc<SimStream>,
    lane: Lane<Sim>,
}

impl Rig {
    fn new(is_fixed: bool) -> Self {
        let sim = Sim::new(16 * PAGE as u64);
        let builder = Pool::builder(sim.clone()).budget(4 * PAGE as u64).page_size(PAGE as u64);
        let pool = if is_fixed { builder.fixed() } else { builder }.build().unwrap();
        let stream = sim.stream();
        Self { lane: pool.lane(&stream).unwrap(), sim, stream }
    }

    fn ones(&self, pages: usize) -> Buffer<u8, Sim> {
        let mut buffer = self.lane.alloc(pages * PAGE).unwrap();
        buffer.fill(&self.stream, 1).unwrap();
        buffer
    }

    fn sleep_and_begin_wake(&self) -> Waking<Sim> {
        let pool = self.lane.pool();
        let pinned = pool.companion(Backing::Pinned).budget(16 * PAGE as u64).build().unwrap();
        pool.sleep(Some(&pinned.lane(&self.sim.stream()).unwrap())).unwrap();
        pool.begin_wake().unwrap()
    }

    /// Frees the first and the third of four pages, and has the pool map them side by side for one buffer.
    fn remap(&self, [first, second, third, fourth]: [Buffer<u8, Sim>; 4]) -> [Buffer<u8, Sim>; 3] {
        drop((first, third));
        let joined = self.ones(2);
        assert!(self.lane.pool().stats().page_moves > 0);
        [joined, second, fourth]
    }
}

#[test]
fn a_graph_waits_for_the_copies() {
    let mut rig = Rig::new(false);
    let buffer = rig.ones(1);
    let read = |lane: &mut Lane<Sim>| {
        buffer.address(lane.stream()).map(|address| lane.stream().check(address, PAGE as u64, 1))
    };
    let (graph, ()) = rig.lane.capture(read).unwrap();
    let _waking = rig.sleep_and_begin_wake();
    graph.launch(&rig.stream).unwrap();
    rig.sim.assert_clean();
}

#[test]
fn a_remap_from_before_the_sleep_waits_for_the_copies_to_its_pages() {
    let rig = Rig::new(false);
    let [joined, _rest @ ..] = rig.remap([1; 4].map(|pages| rig.ones(pages)));
    let _waking = rig.sleep_and_begin_wake();
    rig.stream.check(joined.address(&rig.stream).unwrap(), joined.bytes(), 1);
    rig.sim.assert_clean();
}

#[test]
fn a_new_remap_waits_for_the_copies_to_its_pages() {
    let rig = Rig::new(false);
    let buffers = [1; 4].map(|pages| rig.ones(pages));
    let _waking = rig.sleep_and_begin_wake();
    rig.remap(buffers);
    rig.sim.assert_clean();
}

#[test]
fn memory_that_passes_to_a_child_waits_for_the_copies_to_it() {
    let rig = Rig::new(true);
    let child = rig.lane.pool().child("child", 4 * PAGE as u64).floor(0).build().unwrap();
    let buffer = rig.ones(4);
    let _waking = rig.sleep_and_begin_wake();
    drop(buffer);
    child.lane(&rig.sim.stream()).unwrap().alloc_zeros::<u8>(4 * PAGE).unwrap();
    rig.sim.assert_clean();
}

/// A loan's stream may use the slab's address, which never changes, as soon as the loan is made.
#[test]
fn a_new_loan_and_an_old_one_wait_for_the_copies() {
    let rig = Rig::new(false);
    let slab = Slab::<u8, Sim>::new(&rig.lane, 2, PAGE).unwrap();
    rig.stream.write(slab.address_mut(&rig.stream).unwrap(), 2 * PAGE as u64, 1);
    let [early, late] = [(); 2].map(|()| rig.sim.stream());
    let _lanes = [&early, &late].map(|stream| rig.lane.pool().lane(stream).unwrap());
    let old = slab.lend(&mut slab.take_batch(1).unwrap(), &early).unwrap();
    let _waking = rig.sleep_and_begin_wake();
    let address = old.address().unwrap();
    let _new = slab.lend(&mut slab.take_batch(1).unwrap(), &late).unwrap();
    [early, late].iter().for_each(|stream| stream.check(address, 2 * PAGE as u64, 1));
    rig.sim.assert_clean();
}
