//! Putting a pool to sleep.

mod backup;
mod family;
mod switch;
mod wake;

use std::any::Any;

use self::backup::pinned_source;
pub use self::wake::Waking;
use super::{Lane, Pool};
use crate::driver::Driver;
use crate::error::Error;
use crate::sleep::{Change, Source};

impl<D: Driver> Pool<D> {
    /// Gives the pool's pages back to the driver, and returns their size. Its buffers and graphs keep
    /// their addresses, and work again after [`wake`](Self::wake). A child also gives its share back to
    /// its parent, for the rest of the family to use. What it has free above its floor goes for good.
    ///
    /// The contents are kept in a *backup*, whose memory comes from `keep_in`, a lane of a pinned pool. The wake frees
    /// that memory, unless the pool [keeps its backup](Self::keep_backup). With `None` the contents are discarded, and
    /// read as zeros afterwards. Meanwhile allocations, addresses and launches give [`Error::Asleep`], and drops work.
    /// Its children stay awake, and exportable buffers keep their memory.
    ///
    /// It blocks until the device is idle and the copy is done. Work for a raw address that was taken
    /// before must be queued by now.
    ///
    /// A pool that a [switch](Self::switch_to) has left partly on the device gives up the rest. Its contents stay as
    /// the switch has left them, whatever `keep_in` is. So does a pool whose sleep the driver has failed.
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
    /// Unless the pool is of a GPU's `Virtual` pages, if it is asleep and has nothing more to give, or if `keep_in`
    /// has no room. The pool is then as it was. After an error of the driver
    /// the pool may be asleep all the same, and has lost nothing.
    ///
    /// It is also refused if cudarc could queue work on the pages meanwhile: if any other thread has ever
    /// passed one of the pool's buffers to cudarc, or while a graph that you captured yourself uses one.
    /// [`sleep_unchecked`](Self::sleep_unchecked) is for those programs.
    pub fn sleep(&self, keep_in: Option<&Lane<D>>) -> Result<u64, Error> {
        // SAFETY: the sleep is checked.
        unsafe { self.sleep_with(keep_in.map(pinned_source), true) }
    }

    /// As [`sleep`](Self::sleep), for a program that keeps cudarc's work away from the pool itself.
    ///
    /// # Safety
    /// During this call, no other thread may be inside a cudarc call that takes one of the pool's buffers.
    /// Until the wake, no graph that you captured yourself with those buffers may be launched.
    pub unsafe fn sleep_unchecked(&self, keep_in: Option<&Lane<D>>) -> Result<u64, Error> {
        // SAFETY: the caller's promise.
        unsafe { self.sleep_with(keep_in.map(pinned_source), false) }
    }

    /// As [`sleep`](Self::sleep), for an adapter whose host brings its own memory. `keep` is asked for a
    /// number of bytes, at most the reserved ones, and gives their address and their owner. That memory takes the place
    /// of any backup that the pool keeps. A pool that is asleep already refuses it.
    ///
    /// # Safety
    /// The bytes must be host memory, which stays valid and is left alone until the owner is dropped.
    /// The rules of [`sleep_unchecked`](Self::sleep_unchecked) apply too.
    #[doc(hidden)]
    pub unsafe fn sleep_in(
        &self,
        keep: Option<impl FnOnce(u64) -> Result<(u64, Box<dyn Any + Send>), Error>>,
    ) -> Result<u64, Error> {
        let (is_kept, mut keep) = (keep.is_some(), keep);
        let get = |bytes| {
            let (address, owner) = keep.take().expect("one piece has all the bytes")(bytes)?;
            Ok((address..address + bytes, owner))
        };
        // SAFETY: the caller's promise.
        unsafe { self.sleep_with(is_kept.then(|| Source::new(get, true)), false) }
    }

    /// # Safety
    /// Unless the sleep `is_checked`, as for [`sleep_unchecked`](Self::sleep_unchecked).
    unsafe fn sleep_with(&self, source: Option<Source>, is_checked: bool) -> Result<u64, Error> {
        let (mut change, released_bytes) = match Change::of_sleeper(&self.handle)? {
            // SAFETY: the caller's promise.
            None => unsafe { Change::fall_asleep(&self.handle, is_checked) }?,
            Some(change) => {
                let is_lent = change.is_lent() || source.as_ref().is_some_and(Source::is_lent);
                if is_lent || change.resident_bytes()? == 0 {
                    return Err(Error::Asleep);
                }
                (change, 0)
            }
        };
        Ok(released_bytes + change.evict_all(source)?)
    }

    /// Whether it is asleep, falling asleep or waking. A pool whose [`Waking`] is still out counts as awake.
    pub fn is_asleep(&self) -> bool {
        self.handle.check_awake().is_err()
    }
}
