//! Threads that take, share, lend and return a slab's blocks.

use std::sync::Arc;

use cupool::Slab;
use cupool_loom_tests::*;

const BLOCK_BYTES: u64 = 256;

struct Cache {
    slab: Slab<u8, Device>,
    stream: Arc<Stream>,
    address: u64,
}

impl Cache {
    fn new(pool: &cupool::Pool<Device>, blocks: u32) -> Arc<Self> {
        let stream = pool.driver().stream(1);
        let slab = Slab::new(&pool.lane(&stream).unwrap(), blocks, BLOCK_BYTES as usize).unwrap();
        Arc::new(Self { address: slab.address_mut(&stream).unwrap(), slab, stream })
    }

    fn of(device: &Device, blocks: u32) -> Arc<Self> {
        Self::new(&builder(device, 1).build().unwrap(), blocks)
    }

    fn touch(&self, stream: &Stream, index: u32, writes: bool) {
        stream.kernel(self.address + u64::from(index) * BLOCK_BYTES, BLOCK_BYTES, writes);
    }

    /// Takes a batch if there is one, writes it and returns it.
    fn churn(&self, count: u32) -> bool {
        let Some(batch) = self.slab.take_batch(count) else { return false };
        batch.indices().for_each(|index| self.touch(&self.stream, index, true));
        true
    }
}

#[test]
fn slab_batch_against_slab_batch() {
    explore_device(|device| {
        let cache = Cache::of(device, 3);
        let shared = Arc::clone(&cache);
        let other = spawn(move || shared.churn(2));
        assert!(cache.churn(1));
        cache.churn(2);
        other.join().unwrap();
        assert!(cache.churn(3));
    });
}

#[test]
fn returning_batches_against_the_slabs_drop() {
    explore_device(|device| {
        let cache = Cache::of(device, 4);
        let (first, second) = (cache.slab.take_batch(2), cache.slab.take());
        let other = spawn(move || drop((first, second)));
        drop(cache);
        other.join().unwrap();
    });
}

fn last_holder(device: &Device, finish: fn(&Cache, cupool::slab::SharedBlock)) {
    let cache = Cache::of(device, 1);
    let block = cache.slab.take().unwrap().share();
    let (shared, clone) = (Arc::clone(&cache), block.clone());
    let other = spawn(move || shared.touch(&shared.stream, clone.index(), false));
    finish(&cache, block);
    other.join().unwrap();
    assert!(cache.churn(1));
}

#[test]
fn shared_block_against_its_other_holder() {
    explore_device(|device| {
        last_holder(device, |cache, block| {
            drop(block);
            cache.churn(1);
        });
    });
}

#[test]
fn making_a_block_unique_against_its_other_holder() {
    explore_device(|device| {
        last_holder(device, |cache, block| {
            if let Ok(block) = block.into_unique() {
                cache.touch(&cache.stream, block.index(), true);
            }
        });
    });
}

#[test]
fn ending_a_loan_against_take() {
    explore_device(|device| {
        let (pool, stream) = (builder(device, 1).build().unwrap(), device.stream(2));
        let (cache, _lane) = (Cache::new(&pool, 2), pool.lane(&stream).unwrap());
        let (shared, mut batch) = (Arc::clone(&cache), cache.slab.take_batch(2).unwrap());
        let other = spawn(move || {
            let loan = shared.slab.lend(&mut batch, &stream).unwrap();
            loan.blocks().indices().for_each(|index| shared.touch(&stream, index, true));
            drop(loan);
            shared.churn(1);
        });
        cache.churn(1);
        other.join().unwrap();
        assert!(cache.churn(2));
    });
}

/// The reclaim may have seen the first loan's work finish when the second joins it.
#[test]
fn two_loans_of_a_shared_block_against_reclaim() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let (cache, lanes) = (Cache::new(&pool, 1), [2, 3].map(|n| lane_on(&pool, n)));
        let block = cache.slab.take().unwrap().share();
        let [first, second] = lanes.each_ref().map(|lane| {
            let loan = cache.slab.lend_shared(vec![block.clone()], lane.stream()).unwrap();
            cache.touch(lane.stream(), 0, false);
            loan
        });
        drop(block);
        let other = spawn(move || drop(second));
        drop(first);
        cache.slab.reclaim().unwrap();
        other.join().unwrap();
        assert!(cache.churn(1));
    });
}

/// The mark has passed, and says nothing of the work that the loan's new thread queues.
#[test]
fn a_loan_on_another_thread_against_take() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let (cache, lane) = (Cache::new(&pool, 1), lane_on(&pool, 2));
        let (stream, mut batch) = (lane.stream().clone(), cache.slab.take_batch(1).unwrap());
        let mut loan = cache.slab.lend(&mut batch, &stream).unwrap();
        loan.mark().unwrap();
        let other = spawn(move || stream.kernel(loan.address().unwrap(), BLOCK_BYTES, true));
        cache.churn(1);
        other.join().unwrap();
        assert!(cache.churn(1));
    });
}
