//! Waits for the device, and the calls that need one: trims and restores.
//!
//! The pool's lock is released for the length of a wait, so other threads allocate and free meanwhile.
//! `parking.rs` says what becomes of their frees.

use cupool_capi::Result;

use super::FrameworkPool;
use crate::blocks::Blocks;
use crate::checkpoint::{self, Checkpoint};
use crate::device::Device;
use crate::parking::Wait;
use crate::private::{Holding, PrivateId};
use crate::proxy::lock;
use crate::segments::{self, Released};

/// What a wait is for.
#[derive(Clone, Copy)]
pub(super) struct Purpose {
    /// Whether the open streams keep their free memory. The frameworks move that memory only in a
    /// shortage or on request, and a graph that reads a freed block relies on it.
    spares_streams: bool,
    /// Whether to wait for the process's other devices, even if no quarantined block needs that.
    covers_others: bool,
}

impl Purpose {
    /// To let every free byte go anywhere.
    pub(super) const GATHER: Self = Self { spares_streams: false, covers_others: false };
    /// To take back only the quarantine, and the memory of closed lanes and of unused private pools.
    pub(super) const TIDY: Self = Self { spares_streams: true, covers_others: false };
    /// To sleep. A peer may be reading any block without having said so. The wait also ends the quarantine,
    /// whose blocks then need no copy.
    pub(super) const SLEEP: Self = Self { covers_others: true, ..Self::TIDY };
}

/// Ends a wait after an error or a panic too, since a wait that never ended would park every free.
struct Ending<'a, D: Device>(&'a FrameworkPool<D>);

impl<D: Device> Drop for Ending<'_, D> {
    fn drop(&mut self) {
        _ = self.0.lock().map(|mut blocks| end_wait(&mut blocks));
    }
}

fn end_wait<D: Device>(blocks: &mut Blocks<D>) {
    let parked = blocks.wait.take().into_iter().flat_map(Wait::into_parked);
    parked.for_each(|allocation| blocks.give_back(allocation));
}

impl<D: Device> FrameworkPool<D> {
    /// Waits for the device, and then runs `action` under the lock, before any later free has reached a
    /// lane. The caller holds no lock, and `action` must run none of the caller's code.
    pub(super) fn after_wait<T>(
        &self,
        purpose: Purpose,
        action: impl FnOnce(&mut Blocks<D>) -> Result<T>,
    ) -> Result<T> {
        // Fail here in a forked child, where `waiting` may be held by a thread that no longer exists.
        drop(self.lock()?);
        let (_turn, _ending, driver) = (lock(&self.waiting), Ending(self), self.pool.driver());
        let mut blocks = self.lock()?;
        blocks.end_deferrals();
        blocks.wait = Some(Wait::new(segments::unused(&blocks).collect()));
        let covers_others = purpose.covers_others || driver.has_travellers();
        drop(blocks);

        driver.block(covers_others).map_err(cupool::Error::from)?;

        let blocks = &mut *self.lock()?;
        driver.finish_wait();
        if purpose.spares_streams {
            blocks.lanes.mark_open_busy(driver);
        }
        blocks.catch_up();
        blocks.wait.as_mut().expect("only this thread ends it").is_over = true;
        let output = action(blocks);
        // The lock is still held, so no thread can take a parked block from a pool that has fallen asleep.
        end_wait(blocks);
        output
    }

    /// Returns segments to their lenders, and lets the inner pool have their room. No lock is held.
    pub(super) fn return_segments(&self, mut released: Released) -> Result {
        let has_segments = released.has_segments();
        if !released.plain.is_empty() {
            released.plain.clear();
            self.lock()?.returning -= 1;
            self.has_returned.notify_all();
        }
        drop(released);
        if has_segments { self.apply_limit(&*self.lock()?) } else { Ok(()) }
    }

    /// Gives free memory back to the driver, down to `keep_bytes`. It waits for the device, unless
    /// there is nothing to give.
    pub fn trim(&self, keep_bytes: u64) -> Result {
        self.give_up(|_| true, Purpose::GATHER, keep_bytes)
    }

    /// PyTorch's `emptyCache`, for one private pool or with [`PrivateId::NONE`] for all memory. As in
    /// PyTorch, the streams keep their free memory during a capture.
    pub fn empty_cache(&self, pool: PrivateId) -> Result {
        if pool != PrivateId::NONE {
            return self.give_up(|id| id == pool, Purpose::TIDY, self.initial_bytes);
        }
        let is_capturing = self.lock()?.routes.has_capture();
        if is_capturing { Ok(()) } else { self.trim(self.initial_bytes) }
    }

    /// Gives up the free segments of the unused private pools that `is_chosen`, and then free pages.
    fn give_up(
        &self,
        is_chosen: impl Fn(PrivateId) -> bool + Copy,
        purpose: Purpose,
        keep_bytes: u64,
    ) -> Result {
        let mut blocks = self.lock()?;
        blocks.end_deferrals();
        blocks.poll();
        let released = segments::release_unused(&mut blocks, is_chosen);
        let may_lose_pages = !purpose.spares_streams
            && !self.pool.is_fixed()
            && self.pool.stats().reserved_bytes > keep_bytes;
        let is_worth_a_wait =
            has_busy_segment(&blocks, is_chosen) || (may_lose_pages && has_free_page(&blocks));
        drop(blocks);
        self.return_segments(released)?;
        if !is_worth_a_wait {
            return Ok(());
        }
        let (released, trimmed) = self.after_wait(purpose, |blocks| {
            let released = segments::release_unused(blocks, is_chosen);
            Ok((released, blocks.calling(|it| it.pool.trim_to(keep_bytes))))
        })?;
        self.return_segments(released)?;
        Ok(trimmed.map(drop)?)
    }

    /// Frees the live blocks of the checkpoint's pool, returns their addresses, and makes its own live.
    pub fn restore(&self, checkpoint: &Checkpoint) -> Result<Vec<u64>> {
        let mut blocks = self.lock()?;
        blocks.end_deferrals();
        blocks.poll();
        // Another thread's wait may have parked blocks of the pool. This thread's wait queues behind
        // that one, and so finds them freed.
        if !checkpoint::must_wait(&blocks, checkpoint) && blocks.wait.is_none() {
            return checkpoint::restore(&mut blocks, checkpoint);
        }
        let covers_others = checkpoint::has_travelled(&blocks, checkpoint);
        drop(blocks);
        let purpose = Purpose { covers_others, ..Purpose::TIDY };
        self.after_wait(purpose, |blocks| checkpoint::restore(blocks, checkpoint))
    }
}

/// Whether an unused private pool that `is_chosen` has a segment with no live block. The caller has
/// released those that need no wait.
fn has_busy_segment<D: Device>(blocks: &Blocks<D>, is_chosen: impl Fn(PrivateId) -> bool) -> bool {
    segments::unused(blocks).filter(|&id| is_chosen(id)).any(|id| {
        let pool = &blocks.private[&id];
        let in_pool = blocks.live.values().filter_map(|it| it.place().filter(|at| at.pool == id));
        let used: rustc_hash::FxHashSet<_> = in_pool.map(|place| place.segment).collect();
        pool.segments().any(|segment| !used.contains(&segment.number))
    })
}

/// Whether the inner pool has a page or a segment with no live block, and no private pool's segment, on it.
fn has_free_page<D: Device>(blocks: &Blocks<D>) -> bool {
    let of_lanes = blocks.live.values().filter(|it| it.place().is_none()).map(|it| it.range());
    let segments = blocks.private.values().flat_map(|pool| pool.segments());
    let own = segments.filter(|it| matches!(it.holding, Holding::Own(_)));
    blocks.pool.driver().mappings().has_any_outside(of_lanes.chain(own.map(|it| it.range.clone())))
}
