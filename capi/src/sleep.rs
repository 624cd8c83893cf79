//! Sleeping, waking and switching, for the C interface and for adapters.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cupool::{Backing, Builder, Driver, Lane, Pool, Waking};

use crate::{Error, Result};

/// Where a pool's contents go when it falls asleep.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Keep {
    /// Nowhere. They read as zeros after the wake.
    Nothing,
    /// To a backup that the pool pins itself, and keeps from one sleep to the next.
    Backup,
    /// To the caller's memory at these addresses.
    In(Range<u64>),
}

impl From<Option<Range<u64>>> for Keep {
    fn from(memory: Option<Range<u64>>) -> Self {
        memory.map_or(Self::Nothing, Self::In)
    }
}

/// Puts one pool to sleep and wakes it, and holds its wake while the copies of that are queued. Every
/// method must be given the same pool.
pub struct Sleeper<D: Driver> {
    waking: Option<Waking<D>>,
    pin: fn(&Pool<D>) -> Result<Lane<D>>,
}

impl<D: Driver> Sleeper<D> {
    /// `pin` gives the pool a [`pinned_lane`].
    pub fn new(pin: fn(&Pool<D>) -> Result<Lane<D>>) -> Self {
        Self { waking: None, pin }
    }

    /// The wake that has begun and has not been finished, if any.
    #[inline]
    pub fn waking(&self) -> Option<&Waking<D>> {
        self.waking.as_ref()
    }

    /// Blocks until the copies of that wake are done.
    pub fn finish(&mut self) -> Result {
        Ok(self.waking.take().map_or(Ok(()), Waking::finish)?)
    }

    /// As [`Pool::keep_backup`].
    pub fn keep_backup(&mut self, pool: &Pool<D>) -> Result {
        check_can_sleep(pool).and_then(|()| self.finish())?;
        Ok(pool.keep_backup(&(self.pin)(pool)?)?)
    }

    /// As [`Pool::drop_backup`].
    pub fn drop_backup(&mut self, pool: &Pool<D>) -> Result {
        self.finish().and_then(|()| Ok(pool.drop_backup()?))
    }

    /// As [`Pool::sleep`]. If the caller's memory is too small the error is [`Error::KeepTooSmall`], and the
    /// pool stays awake.
    ///
    /// # Safety
    /// The rules of [`Pool::sleep_unchecked`] apply. The caller's memory is the host's. If this call puts the
    /// pool to sleep, as it may even if it fails, that memory stays valid and is left alone until a wake has
    /// finished or can no longer be asked for.
    pub unsafe fn sleep(&mut self, pool: &Pool<D>, keep: Keep) -> Result<u64> {
        let lane = self.prepare(pool, keep == Keep::Backup)?;
        let Keep::In(keep) = keep else {
            if let Some(lane) = lane.as_ref().filter(|_| !pool.is_asleep()) {
                pool.keep_backup(lane)?;
            }
            // SAFETY: the caller's promise.
            return Ok(unsafe { pool.sleep_unchecked(lane.as_ref()) }?);
        };
        let (mut shortfall, given_bytes) = (None, keep.end.saturating_sub(keep.start));
        let lend = |needed_bytes| {
            if needed_bytes > given_bytes {
                shortfall = Some(Error::KeepTooSmall { needed_bytes, given_bytes });
                return Err(cupool::Error::Invalid("`keep` is too small"));
            }
            Ok((keep.start, Box::new(()) as _))
        };
        // SAFETY: the caller's promise, and no more bytes are lent than it covers.
        let slept = unsafe { pool.sleep_in(Some(lend)) };
        slept.map_err(|error| shortfall.unwrap_or(error.into()))
    }

    /// As [`Pool::sleep_family`]. The caller has finished the other members' wakes.
    ///
    /// # Safety
    /// As for [`Pool::sleep_family_unchecked`].
    pub unsafe fn sleep_family(&mut self, pool: &Pool<D>, is_kept: bool) -> Result<u64> {
        self.prepare(pool, false)?;
        // SAFETY: the caller's promise.
        unsafe { pool.sleep_family_in(|it| is_kept.then(|| (self.pin)(it)).transpose(), false) }
    }

    /// As [`Pool::begin_wake`].
    pub fn begin_wake(&mut self, pool: &Pool<D>) -> Result {
        if pool.is_asleep() {
            self.waking = Some(pool.begin_wake()?);
        }
        Ok(())
    }

    /// As [`Pool::switch_to`]. The next pool's sleeper gets the wake.
    ///
    /// # Safety
    /// As for [`Pool::switch_to_unchecked`].
    pub unsafe fn begin_switch(
        &mut self,
        pool: &Pool<D>,
        (sleeper, next): (&mut Self, &Pool<D>),
        is_kept: bool,
    ) -> Result {
        check_can_sleep(next).and_then(|()| sleeper.finish())?;
        let lane = self.prepare(pool, is_kept)?;
        // SAFETY: the caller's promise.
        sleeper.waking = Some(unsafe { pool.switch_to_unchecked(next, lane.as_ref()) }?);
        Ok(())
    }

    /// What comes before any sleep. It gives a lane for the contents, if they are to be pinned.
    fn prepare(&mut self, pool: &Pool<D>, needs_lane: bool) -> Result<Option<Lane<D>>> {
        check_can_sleep(pool).and_then(|()| self.finish())?;
        needs_lane.then(|| (self.pin)(pool)).transpose()
    }
}

/// The lane of a new pinned pool, for one call's backups. Only they keep that pool alive after the call, so
/// its memory goes back to the system when they go.
pub fn pinned_lane<D: Driver>(builder: Builder<D>, stream: &Arc<D::Stream>) -> Result<Lane<D>> {
    let builder = builder.backing(Backing::Pinned).name("backup");
    Ok(builder.blocks(1 << 14).lanes(1).graphs(1).build()?.lane(stream)?)
}

/// Locks one mutex of each pool of a switch. The lower address comes first, so two threads can switch in
/// opposite directions.
pub fn lock_both<'a, T>(own: &'a Mutex<T>, next: &'a Mutex<T>) -> Result<[MutexGuard<'a, T>; 2]> {
    match std::ptr::from_ref(own).cmp(&std::ptr::from_ref(next)) {
        std::cmp::Ordering::Equal => Err(Error::Invalid("a pool cannot switch to itself")),
        std::cmp::Ordering::Less => Ok([lock(own), lock(next)]),
        std::cmp::Ordering::Greater => {
            let next = lock(next);
            Ok([lock(own), next])
        }
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn check_can_sleep<D: Driver>(pool: &Pool<D>) -> Result {
    if pool.backing() != Backing::Virtual || pool.driver().capabilities().synchronous {
        return Err(Error::Invalid(
            "only device memory in pages can sleep: not plain, managed, pinned or host memory, nor a pool that cannot grow and whose size is no multiple of 2 MiB",
        ));
    }
    Ok(())
}
