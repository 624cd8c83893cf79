//! Putting a pool to sleep, and waking it.

use std::any::Any;

use super::retry::{Effort, FAMILY_PATIENCE, request};
use super::{Lane, Pool};
use crate::driver::Driver;
use crate::error::Error;
use crate::family::{self, Change};
use crate::pool::Keep;

/// Gets memory for a pool's contents from a pinned lane. The buffer is new, so no work uses it, and it
/// comes with its address.
fn keep_with<D: Driver>(lane: &Lane<D>) -> impl FnOnce(u64) -> Result<Keep, Error> {
    |bytes| {
        let buffer = lane.alloc_host::<u8>(bytes as usize)?;
        Ok((buffer.host_address()?, Box::new(buffer) as _))
    }
}

impl<D: Driver> Pool<D> {
    /// Gives the pool's pages back to the driver, and returns their size. Its buffers and graphs keep
    /// their addresses, and work again after [`wake`](Self::wake). A child also gives its share back to
    /// its parent, for the rest of the family to use. What it has free above its floor goes for good.
    ///
    /// The contents are kept in one buffer from `keep_in`, a lane of a pinned pool. With `None` they are
    /// discarded, and read as zeros afterwards. Meanwhile allocations, addresses and launches give
    /// [`Error::Asleep`], and drops work. Its children stay awake, and exportable buffers keep their memory.
    ///
    /// It blocks until the device is idle and the copy is done. Work for a raw address that was taken
    /// before must be queued by now.
    ///
    /// ```
    /// use cupool::{Backing, Error, GIB, Pool, sim::Sim};
    ///
    /// let sim = Sim::new(GIB);
    /// let stream = sim.stream();
    /// let pool = Pool::builder(sim.clone()).build()?;
    /// let pinned = pool.companion(Backing::Pinned).build()?;
    /// let mut weights = pool.lane(&stream)?.alloc::<u32>(2)?;
    /// weights.upload(&stream, &[1, 2])?;
    ///
    /// pool.sleep(Some(&pinned.lane(&stream)?))?;
    /// assert_eq!((sim.used_bytes(), weights.to_vec(&stream)), (0, Err(Error::Asleep)));
    /// pool.wake()?;
    /// assert_eq!(weights.to_vec(&stream)?, [1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// Unless the pool is awake and of a GPU's `Virtual` pages, or if `keep_in` has no room. The pool is
    /// then as it was. If the driver refuses to take a page back, or to wait for the copy, the pool is
    /// asleep all the same, and has lost nothing.
    ///
    /// It is also refused if cudarc could queue work on the pages meanwhile: if any other thread has ever
    /// passed one of the pool's buffers to cudarc, or while a graph that you captured yourself uses one.
    /// [`sleep_unchecked`](Self::sleep_unchecked) is for those programs.
    pub fn sleep(&self, keep_in: Option<&Lane<D>>) -> Result<u64, Error> {
        // SAFETY: the memory is as `keep_with` says, and the sleep is checked.
        unsafe { family::sleep(&self.handle, keep_in.map(keep_with), true) }
    }

    /// As [`sleep`](Self::sleep), for a program that keeps cudarc's work away from the pool itself.
    ///
    /// # Safety
    /// During this call, no other thread may be inside a cudarc call that takes one of the pool's buffers.
    /// Until the wake, no graph that you captured yourself with those buffers may be launched.
    pub unsafe fn sleep_unchecked(&self, keep_in: Option<&Lane<D>>) -> Result<u64, Error> {
        // SAFETY: the memory is as `keep_with` says, and the rest is the caller's promise.
        unsafe { self.sleep_in(keep_in.map(keep_with)) }
    }

    /// As [`sleep`](Self::sleep), for an adapter whose host brings its own memory. `keep` is asked for a
    /// number of bytes, at most the reserved ones, and gives their address and their owner.
    ///
    /// # Safety
    /// The bytes must be host memory, which stays valid and is left alone until the owner is dropped.
    /// The rules of [`sleep_unchecked`](Self::sleep_unchecked) apply too.
    #[doc(hidden)]
    pub unsafe fn sleep_in(
        &self,
        keep: Option<impl FnOnce(u64) -> Result<(u64, Box<dyn Any + Send>), Error>>,
    ) -> Result<u64, Error> {
        // SAFETY: the caller's promise.
        unsafe { family::sleep(&self.handle, keep, false) }
    }

    /// Maps new pages at a sleeping pool's addresses, fills them, and frees the pinned buffer. It blocks
    /// until that is done. A pool that is awake stays so.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`] if the device or the family has no room, and [`Error::Asleep`] if
    /// that parent is. After any error the pool is still asleep, has lost nothing, and can be woken later.
    pub fn wake(&self) -> Result<(), Error> {
        let Some(mut change) = Change::wake(&self.handle)? else { return Ok(()) };
        let regained = self.handle.share()?.map_or(Ok(()), |share| {
            request(&share.parent, &Effort::for_child(&self.handle), |parent| {
                family::regain_share(parent, &self.handle)
            })
        });
        let effort = Effort { patience: FAMILY_PATIENCE, ..Effort::ONCE };
        regained
            .and_then(|()| request(&self.handle, &effort, |pool| change.restore(pool)))
            .and_then(|()| change.refill())
            .inspect_err(|_| _ = change.evict())
    }

    /// Whether it is asleep, falling asleep or waking.
    pub fn is_asleep(&self) -> bool {
        self.handle.check_awake().is_err()
    }
}
