//! Putting a pool to sleep with all its descendants, and waking them.

use super::backup::pinned_source;
use crate::api::{Lane, Pool};
use crate::driver::Driver;
use crate::error::Error;
use crate::sleep::check_can_sleep;

impl<D: Driver> Pool<D> {
    /// The pool and its descendants, each before its own children.
    fn with_descendants(&self) -> Result<Vec<Self>, Error> {
        let (mut all, mut position) = (vec![self.clone()], 0);
        while let Some(pool) = all.get(position) {
            all.extend(pool.children()?);
            position += 1;
        }
        Ok(all)
    }

    /// As [`sleep`](Self::sleep), for this pool and all its descendants. Those that are asleep already give up any
    /// pages that they still have.
    ///
    /// # Errors
    /// Those of `sleep`. Some of the pools may then be asleep, and you can either call this again or
    /// [wake the family](Self::wake_family).
    pub fn sleep_family(&self, keep_in: Option<&Lane<D>>) -> Result<u64, Error> {
        // SAFETY: the sleep is checked.
        unsafe { self.sleep_family_in(|_| Ok(keep_in.cloned()), true) }
    }

    /// As [`sleep_family`](Self::sleep_family), for a program that keeps cudarc's work away from the pools itself.
    ///
    /// # Safety
    /// As for [`sleep_unchecked`](Self::sleep_unchecked), for each of the pools.
    pub unsafe fn sleep_family_unchecked(&self, keep_in: Option<&Lane<D>>) -> Result<u64, Error> {
        // SAFETY: the caller's promise.
        unsafe { self.sleep_family_in(|_| Ok(keep_in.cloned()), false) }
    }

    /// As [`sleep_family`](Self::sleep_family), for an adapter that gives each member a pinned pool of its own.
    ///
    /// # Safety
    /// Unless the sleep `is_checked`, as for [`sleep_family_unchecked`](Self::sleep_family_unchecked).
    #[doc(hidden)]
    pub unsafe fn sleep_family_in<E: From<Error>>(
        &self,
        mut lane_for: impl FnMut(&Self) -> Result<Option<Lane<D>>, E>,
        is_checked: bool,
    ) -> Result<u64, E> {
        let (pools, mut released_bytes) = (self.with_descendants()?, 0);
        pools.iter().try_for_each(|pool| check_can_sleep(&pool.handle))?;
        // Children go first, since each gives its parent the free memory above its floor.
        for pool in pools.iter().rev() {
            let (was_awake, keep_in) = (!pool.is_asleep(), lane_for(pool)?);
            // SAFETY: the caller's promise.
            let slept = unsafe { pool.sleep_with(keep_in.as_ref().map(pinned_source), is_checked) };
            pool.handle
                .with_state(|it| it.sleep.is_with_family |= was_awake && pool.is_asleep())?;
            released_bytes += match slept {
                Err(Error::Asleep) if pool.is_asleep() => 0,
                slept => slept?,
            };
        }
        Ok(released_bytes)
    }

    /// Wakes this pool, and those of its descendants that [`sleep_family`](Self::sleep_family) has put to sleep.
    /// A child that was asleep before that call stays asleep, since the budget may have no room for it. So do its
    /// descendants, until that child's own `wake_family`.
    ///
    /// # Errors
    /// Those of [`wake`](Self::wake). Some of the pools may then be awake, and a later call wakes the others.
    pub fn wake_family(&self) -> Result<(), Error> {
        self.wake()?;
        for pool in &self.with_descendants()?[1..] {
            let is_parent_awake =
                pool.handle.share()?.is_some_and(|it| it.parent.check_awake().is_ok());
            if is_parent_awake && pool.handle.with_state(|state| state.sleep.is_with_family)? {
                pool.wake()?;
            }
        }
        Ok(())
    }
}
