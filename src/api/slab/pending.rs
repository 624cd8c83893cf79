//! The blocks of dropped loans, which wait for their streams before they can be reused.

use super::ledger::{Owner, Shelf};
use super::{Batch, SharedBlock};
use crate::error::Error;
use crate::stream::{Awaited, Fence, SharedSet, Tick};
use crate::sync::{AtomicU64, Ordering};

/// What one block waits for.
#[derive(Default)]
struct Wait {
    /// The streams of its loans, and the latest of their ends. `loans` orders both.
    streams: SharedSet,
    tick: AtomicU64,
    /// How many loans have left it here since it was put on the shelf, or zero while it is not there.
    loans: AtomicU64,
}

impl Wait {
    fn awaited(&self) -> Awaited {
        // Relaxed: see `Wait`.
        let tick = Tick::from_number(self.tick.load(Ordering::Relaxed));
        Awaited { streams: self.streams.get(), tick }
    }
}

/// Each block here has one share on the shelf, however many loans have left it. The first of them
/// gives its own. The others only count themselves, which keeps that share from being dropped by a
/// thread that has not seen their fences.
pub(super) struct Pending {
    shelf: Shelf,
    waits: Box<[Wait]>,
}

impl Pending {
    pub(super) fn new(blocks: u32) -> Self {
        Self { shelf: Shelf::default(), waits: (0..blocks).map(|_| Wait::default()).collect() }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.shelf.is_empty()
    }

    /// Keeps blocks until the fence has passed. Lock-free.
    pub(super) fn add(
        &self,
        mut own: Batch,
        shared: impl Iterator<Item = SharedBlock>,
        end: Fence,
    ) {
        let own = std::iter::from_fn(|| own.pop_front()).map(|block| {
            // No other loan has the block, so the streams of earlier ones are done with it.
            self.waits[block.index() as usize].streams.clear();
            block.share()
        });
        for block in own.chain(shared) {
            let wait = &self.waits[block.index() as usize];
            wait.streams.insert(end.stream);
            // Relaxed: see `Wait`.
            wait.tick.fetch_max(end.tick.number(), Ordering::Relaxed);
            // Release: pairs with the Acquire in `release`. Acquire: pairs with the Release there, so
            // that thread has read the block's link before it is written again.
            if wait.loans.fetch_add(1, Ordering::AcqRel) == 0 {
                self.shelf.put(block.into_chain());
            }
        }
    }

    /// Lets go of the blocks whose work `has_finished`, and returns their number. First it shows `poll`
    /// what each block waits for, so that the driver can be asked once for all of them.
    ///
    /// # Safety
    /// Every block that was added is of `owner`.
    pub(super) unsafe fn release(
        &self,
        owner: &Owner,
        poll: impl FnOnce(&mut dyn Iterator<Item = Awaited>) -> Result<(), Error>,
        has_finished: impl Fn(Awaited) -> bool,
    ) -> Result<usize, Error> {
        // SAFETY: the caller's promise. Each block is taken out as the share that it was put in as.
        let mut blocks = Batch(unsafe { self.shelf.clear(owner) });
        let polled = poll(&mut blocks.indices().map(|index| self.waits[index as usize].awaited()));
        let mut released = 0;
        while let Some(block) = blocks.pop_front() {
            let wait = &self.waits[block.index() as usize];
            // Acquire: pairs with the Release in `add`, so the fences of these loans are seen.
            let loans = wait.loans.load(Ordering::Acquire);
            // Release: pairs with the Acquire in `add`. Relaxed: after a failure the block stays.
            if has_finished(wait.awaited())
                && wait
                    .loans
                    .compare_exchange(loans, 0, Ordering::Release, Ordering::Relaxed)
                    .is_ok()
            {
                // SAFETY: `add` made this chain from a share, which has not been dropped since.
                if let Ok(_last) = unsafe { SharedBlock::from_chain(block.0) }.into_unique() {
                    // No loan can have the block just now, so its next one need not wait for these streams.
                    wait.streams.clear();
                }
                released += 1;
            } else {
                self.shelf.put(block.0);
            }
        }
        polled.map(|()| released)
    }
}
