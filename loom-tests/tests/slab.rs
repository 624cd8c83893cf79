//! A slab's tokens, on up to three threads with three preemptions.
//!
//! The ledger is compiled here from the shipped source, over atomics that watch their own life: a
//! ledger that is leaked, or freed while another thread may still use it, fails the model.
#![allow(dead_code, reason = "the models use a part of the slab's code")]

#[path = "../../src/arena/list.rs"]
mod arena;
#[path = "../../src/api/slab/ledger.rs"]
mod ledger;
#[path = "../../src/api/slab/tokens.rs"]
mod tokens;

use std::sync::Arc;

use cupool_loom_tests::explore;
use ledger::Owner;
use loom::cell::UnsafeCell;
use loom::thread;
use tokens::{Batch, Block};

mod sync {
    use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicU32, Ordering, fence};

    /// Each use reads the cell and the drop writes it. Loom reports an `Arc` that is never dropped.
    #[derive(Debug)]
    pub struct AtomicU64(loom::sync::atomic::AtomicU64, UnsafeCell<()>, loom::sync::Arc<()>);

    impl AtomicU64 {
        pub fn new(value: u64) -> Self {
            Self(value.into(), UnsafeCell::new(()), loom::sync::Arc::new(()))
        }
    }

    impl std::ops::Deref for AtomicU64 {
        type Target = loom::sync::atomic::AtomicU64;

        fn deref(&self) -> &Self::Target {
            self.1.with(|_| &self.0)
        }
    }

    impl std::ops::DerefMut for AtomicU64 {
        fn deref_mut(&mut self) -> &mut Self::Target {
            &mut self.0
        }
    }

    impl Drop for AtomicU64 {
        fn drop(&mut self) {
            self.1.with_mut(|_| ());
        }
    }
}

/// What block 0 stands for.
struct Contents(UnsafeCell<()>);

// SAFETY: loom checks every access to the cell.
unsafe impl Sync for Contents {}

fn take(owner: &Owner) -> Option<Block> {
    owner.take(1, || ()).map(Block)
}

#[test]
fn the_slab_goes_while_its_blocks_return() {
    explore(3, [()], |()| {
        let owner = Owner::new(4);
        let (shared, batch) = (take(&owner).unwrap().share(), Batch(owner.take(2, || ())));
        let threads = [
            thread::spawn(move || drop((shared.clone(), shared))),
            thread::spawn(move || drop(batch)),
        ];
        drop(owner);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_shared_block_is_written_only_after_all_its_readers() {
    explore(3, [()], |()| {
        let (owner, contents) = (Owner::new(1), Arc::new(Contents(UnsafeCell::new(()))));
        let shared = take(&owner).unwrap().share();
        let threads = [shared.clone(), shared.clone()].map(|holder| {
            let contents = Arc::clone(&contents);
            thread::spawn(move || {
                contents.0.with(|_| ());
                drop(holder);
            })
        });
        if let Some(_block) = shared.into_unique().ok().or_else(|| take(&owner)) {
            contents.0.with_mut(|_| ());
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        let only = take(&owner);
        assert!(only.is_some() && take(&owner).is_none());
    });
}

/// The first block comes back in the middle of a batch, with a depth that the list never has.
#[test]
fn counting_free_blocks_against_a_take_and_a_return() {
    explore(3, [()], |()| {
        let owner = Arc::new(Owner::new(3));
        let (mut batch, shared) = (Batch(owner.take(2, || ())), Arc::clone(&owner));
        let other = thread::spawn(move || {
            let last = batch.split_off(1);
            batch.append(take(&shared).unwrap()).unwrap();
            batch.append(last).unwrap();
        });
        let counter = Arc::clone(&owner);
        let count = thread::spawn(move || counter.free_blocks()).join().unwrap();
        assert!(matches!(count, 1 | 0 | 3), "{count} blocks were never free");
        other.join().unwrap();
        assert_eq!(owner.free_blocks(), 3);
    });
}

/// Each writes its blocks' depths for a list that the other may change first.
#[test]
fn return_against_return_leaves_the_count_exact() {
    explore(3, [()], |()| {
        let owner = Owner::new(4);
        let (block, batch) = (take(&owner), Batch(owner.take(2, || ())));
        let threads = [thread::spawn(move || drop(block)), thread::spawn(move || drop(batch))];
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        let counts = [(); 4].map(|()| (owner.free_blocks(), take(&owner)));
        assert_eq!(counts.map(|(count, _)| count), [4, 3, 2, 1]);
    });
}
