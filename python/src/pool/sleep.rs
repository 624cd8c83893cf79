//! A pool's calls for sleeping, waking and switching.

use cupool_capi::{Keep, Result, lock_both};

use super::FrameworkPool;
use super::wait::Purpose;
use crate::blocks::{Blocks, raw};
use crate::device::Device;
use crate::sleep::{change, order};

impl<D: Device> FrameworkPool<D> {
    /// Waits for every device in use, gives the pool's pages back to the driver, and returns their size.
    /// `keep` may also be an optional range of addresses. Lenders' segments stay as they are.
    ///
    /// # Safety
    /// As for [`Sleeper::sleep`](cupool_capi::Sleeper::sleep).
    pub unsafe fn sleep(&self, keep: impl Into<Keep>) -> Result<u64> {
        self.after_wait(Purpose::SLEEP, |blocks| {
            // SAFETY: the caller's promise.
            change(blocks, |it| unsafe { it.sleeper.sleep(&it.pool, keep.into()) })
        })
    }

    /// As [`Pool::keep_backup`](cupool::Pool::keep_backup).
    pub fn keep_backup(&self) -> Result {
        self.lock()?.calling(|it| it.sleeper.keep_backup(&it.pool))
    }

    /// As [`Pool::drop_backup`](cupool::Pool::drop_backup).
    pub fn drop_backup(&self) -> Result {
        self.lock()?.calling(|it| it.sleeper.drop_backup(&it.pool))
    }

    /// As [`Pool::wake`](cupool::Pool::wake). It also finishes a wake that has only begun.
    pub fn wake(&self) -> Result {
        let mut blocks = self.lock()?;
        if self.is_asleep() {
            return change(&mut blocks, |it| Ok(it.pool.wake()?));
        }
        blocks.calling(|it| it.sleeper.finish())
    }

    /// As [`Pool::begin_wake`](cupool::Pool::begin_wake). New allocations are safe to use at once, and older
    /// ones after [`wait_for_contents`](Self::wait_for_contents).
    pub fn begin_wake(&self) -> Result {
        let mut blocks = self.lock()?;
        if !self.is_asleep() {
            return Ok(());
        }
        change(&mut blocks, |it| it.sleeper.begin_wake(&it.pool))
    }

    /// Sleeps, into the backup if the contents are kept, and leaves `next` as [`begin_wake`](Self::begin_wake)
    /// would. The copies run both ways at once.
    ///
    /// # Safety
    /// No work uses this pool's memory until it is awake.
    pub unsafe fn begin_switch(&self, next: &Self, is_kept: bool) -> Result {
        // Fail here in a forked child, where `switching` may be held by a thread that no longer exists.
        self.lock().map(drop).and_then(|()| next.lock().map(drop))?;
        let _turns = lock_both(&self.switching, &next.switching)?;
        self.after_wait(Purpose::SLEEP, |blocks| {
            let next = &mut *next.lock()?;
            change(blocks, |it| {
                // SAFETY: the caller's promise.
                change(next, |next| unsafe {
                    it.sleeper.begin_switch(&it.pool, (&mut next.sleeper, &next.pool), is_kept)
                })
            })
        })
    }

    /// Whether a wake has begun and has not been finished, so that its copies may be running.
    pub fn is_waking(&self) -> bool {
        self.lock().is_ok_and(|blocks| blocks.sleeper.waking().is_some())
    }

    /// Has `stream` wait on the GPU until a wake that has begun has put one allocation's contents back. For a
    /// stream that is capturing, it finishes the wake. Zero is ignored.
    ///
    /// # Safety
    /// As for [`alloc`](Self::alloc).
    pub unsafe fn wait_for_contents(&self, address: u64, stream: u64) -> Result {
        let mut blocks = self.lock()?;
        blocks.check_awake()?;
        // SAFETY: the caller's promise.
        if address == 0 { Ok(()) } else { unsafe { order(&mut blocks, address, raw(stream)) } }
    }
}

/// Returns a new block, once no copy of a queued wake can overwrite what `stream` puts in it. A wake also
/// copies small holes, and blocks that were freed during the sleep.
///
/// # Safety
/// The stream is alive.
#[inline]
pub(super) unsafe fn behind_wake<D: Device>(
    blocks: &mut Blocks<D>,
    address: u64,
    stream: u64,
) -> Result<u64> {
    if blocks.sleeper.waking().is_some() {
        // SAFETY: the caller's promise.
        unsafe { order(blocks, address, raw(stream)) }.inspect_err(|_| _ = blocks.free(address))?;
    }
    Ok(address)
}
