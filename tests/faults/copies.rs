//! Driver calls that fail in copies of blocks, and in copies between devices.

use std::sync::Arc;

use cupool::sim::{Fault, Sim, SimStream};
use cupool::{Backing, Checking, Error, MIB, Pool, Slab};

use super::{BUDGET, assert_whole, builder, device};

const BLOCKS: u32 = 4;
const BLOCK_BYTES: usize = 512;

/// Has each driver call of `work` fail in turn, once and for good. `set_up` makes what it works on,
/// and `check` gets that once the driver works again, with whether the work succeeded.
fn sweep<T>(
    set_up: impl Fn(&Sim, &Pool<Sim>) -> T,
    work: impl Fn(&mut T) -> Result<(), Error>,
    check: impl Fn(T, bool),
) {
    for (call, lasting) in (0..).flat_map(|call| [(call, false), (call, true)]) {
        println!("call {call}, lasting {lasting}");
        let (sim, fault) = (device(), Fault::nth(call));
        let pool = builder(&sim).build().unwrap();
        let mut state = set_up(&sim, &pool);
        sim.inject(if lasting { fault.for_good() } else { fault });
        let result = work(&mut state);
        sim.heal();
        check(state, result.is_ok());
        assert_whole(&sim, pool, BUDGET);
        if sim.faults_injected() == 0 {
            return result.unwrap();
        }
    }
}

/// A slab of ones on the device, and a pinned one.
struct Caches {
    compute: Arc<SimStream>,
    transfer: Arc<SimStream>,
    device: Slab<u8, Sim>,
    pinned: Slab<u8, Sim>,
}

impl Caches {
    fn new(sim: &Sim, pool: &Pool<Sim>) -> Self {
        let (compute, transfer) = (sim.stream(), sim.stream());
        let pinned = builder(sim).backing(Backing::Pinned).build().unwrap();
        let slab = |pool: &Pool<Sim>, home, value| {
            let mut slab = Slab::new(&pool.lane(home).unwrap(), BLOCKS, BLOCK_BYTES).unwrap();
            slab.as_view_mut().fill(home, value).unwrap();
            slab
        };
        let (device, pinned) = (slab(pool, &compute, 1), slab(&pinned, &transfer, 2));
        Self { compute, transfer, device, pinned }
    }

    /// Swaps a shared block out and another in, and makes a copy of that one. All then hold ones.
    fn copy(&self, pool: &Pool<Sim>) -> Result<(), Error> {
        let Self { compute, transfer, device, pinned } = self;
        let _lane = pool.lane(transfer)?;
        let prefix = device.take().unwrap().share();
        let [mut restored, mut copy] = [(); 2].map(|()| device.take_batch(1).unwrap());
        let address = device.address_mut(compute)?;
        let start = |index| address + u64::from(index) * BLOCK_BYTES as u64;
        restored.indices().chain(copy.indices()).for_each(|it| compute.write(start(it), 1, 0));

        let mut saved = pinned.lend(&mut pinned.take_batch(1).unwrap(), transfer)?;
        saved.copy_from(&mut device.lend_shared(vec![prefix.clone()], transfer)?)?;
        let mut loan = device.lend(&mut restored, transfer)?;
        loan.copy_from(&mut saved)?;
        loan.is_ready()?;
        let restored = loan.recall()?;
        device.copy_blocks(compute, &mut copy, device, restored.indices())?;
        copy.indices().for_each(|index| compute.check(start(index), BLOCK_BYTES as u64, 1));
        Ok(())
    }
}

#[test]
fn each_call_of_a_swap_and_a_copy_of_blocks_fails_once_and_for_good() {
    sweep(
        |sim, pool| (Caches::new(sim, pool), pool.clone()),
        |(caches, pool)| caches.copy(pool),
        |(Caches { compute, transfer, mut device, pinned }, _), _| {
            // This must come after whatever a loan has left running.
            device.as_view_mut().fill(&compute, 3).unwrap();
            [compute, transfer].iter().for_each(|stream| stream.synchronize());
            assert_eq!([device.free_blocks(), pinned.free_blocks()], [BLOCKS; 2]);
        },
    );
}

#[test]
fn each_call_of_a_copy_between_devices_fails_once_and_for_good() {
    sweep(
        |sim, pool| {
            let peer = sim.new_device(BUDGET as u64);
            let far_pool = builder(&peer).build().unwrap();
            pool.enable_peer(&peer).and(far_pool.enable_peer(sim)).unwrap();
            let lanes = [pool.lane(&sim.stream()), far_pool.lane(&peer.stream())];
            let [near, far] = lanes.map(Result::unwrap);
            let mut buffers = [&near, &far, &near].map(|it| it.alloc_zeros::<u8>(8).unwrap());
            buffers[0].fill(near.stream(), 1).unwrap();
            buffers
        },
        |[first, far, last]| {
            // Each copy is on the stream that its source's pool can have no lane on.
            let (near_stream, far_stream) = (first.stream().clone(), far.stream().clone());
            let copied = far
                .copy_from(&far_stream, &*first)
                .and_then(|()| last.copy_from(&near_stream, &*far));
            // Where the driver refuses to wait for such a stream, only the caller can.
            if matches!(copied, Err(Error::Driver(error)) if error.call == "synchronize_stream") {
                [near_stream, far_stream].iter().for_each(|stream| stream.synchronize());
            }
            copied
        },
        |mut buffers, is_done| {
            for buffer in &mut buffers {
                let stream = buffer.stream().clone();
                assert!(buffer.to_vec(&stream).unwrap() == [1; 8] || !is_done);
                buffer.fill(&stream, 2).unwrap();
            }
        },
    );
}

#[test]
fn a_peer_reaches_a_buffer_that_has_a_segment_of_its_own() {
    let sim = device();
    let (pool, peer) = (builder(&sim).checking(Checking::PassThrough), sim.new_device(MIB));
    let pool = pool.build().unwrap();
    pool.enable_peer(&peer).unwrap();
    pool.lane(&sim.stream()).unwrap().alloc::<u8>(1).unwrap().fill(&peer.stream(), 1).unwrap();
    sim.assert_clean();
}
