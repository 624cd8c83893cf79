//! A slab's tokens, on up to three threads with three preemptions.
//!
//! A ledger that is leaked, or freed while another thread may still use it, fails the model.

use std::sync::Arc;

use cupool::slab::Bare;
use cupool_loom_tests::explore;
use loom::cell::UnsafeCell;
use loom::thread;

/// What block 0 stands for.
struct Contents(UnsafeCell<()>);

// SAFETY: loom checks every access to the cell.
unsafe impl Sync for Contents {}

#[test]
fn the_slab_goes_while_its_blocks_return() {
    explore(3, [()], |()| {
        let slab = Bare::new(4);
        let (shared, batch) = (slab.take().unwrap().share(), slab.take_batch(2).unwrap());
        let threads = [
            thread::spawn(move || drop((shared.clone(), shared))),
            thread::spawn(move || drop(batch)),
        ];
        drop(slab);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_shared_block_is_written_only_after_all_its_readers() {
    explore(3, [()], |()| {
        let (slab, contents) = (Bare::new(1), Arc::new(Contents(UnsafeCell::new(()))));
        let shared = slab.take().unwrap().share();
        let threads = [shared.clone(), shared.clone()].map(|holder| {
            let contents = Arc::clone(&contents);
            thread::spawn(move || {
                contents.0.with(|_| ());
                drop(holder);
            })
        });
        if let Some(_block) = shared.into_unique().ok().or_else(|| slab.take()) {
            contents.0.with_mut(|_| ());
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        let only = slab.take();
        assert!(only.is_some() && slab.take().is_none());
    });
}

/// The first block comes back in the middle of a batch, with a depth that the list never has.
#[test]
fn counting_free_blocks_against_a_take_and_a_return() {
    explore(3, [()], |()| {
        let slab = Arc::new(Bare::new(3));
        let (mut batch, shared) = (slab.take_batch(2).unwrap(), Arc::clone(&slab));
        let other = thread::spawn(move || {
            let last = batch.split_off(1);
            batch.append(shared.take().unwrap()).unwrap();
            batch.append(last).unwrap();
        });
        let counter = Arc::clone(&slab);
        let count = thread::spawn(move || counter.free_blocks()).join().unwrap();
        assert!(matches!(count, 1 | 0 | 3), "{count} blocks were never free");
        other.join().unwrap();
        assert_eq!(slab.free_blocks(), 3);
    });
}

/// Each writes its blocks' depths for a list that the other may change first.
#[test]
fn return_against_return_leaves_the_count_exact() {
    explore(3, [()], |()| {
        let slab = Bare::new(4);
        let (block, batch) = (slab.take(), slab.take_batch(2).unwrap());
        let threads = [thread::spawn(move || drop(block)), thread::spawn(move || drop(batch))];
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        let counts = [(); 4].map(|()| (slab.free_blocks(), slab.take()));
        assert_eq!(counts.map(|(count, _)| count), [4, 3, 2, 1]);
    });
}
