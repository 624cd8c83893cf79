//! Putting one pool to sleep while another wakes.

use super::Waking;
use super::backup::pinned_source;
use super::wake::{refill, regain};
use crate::api::{Lane, Pool};
use crate::driver::{Driver, Scope};
use crate::error::{Error, Failure};
use crate::family::{self, Portion};
use crate::pool::Handle;
use crate::sleep::{Change, Eviction, Source, settle};

/// A switch evicts enough to leave the card's size divided by this free, even if the budget would let more pages
/// linger. Libraries that allocate outside any pool need that room.
const CARD_MARGIN: u64 = 64;

/// Dropping it corrects both pools' shares, even if one of the caller's handlers has panicked.
struct Switch<'a, D: Driver> {
    from: Change<'a, D>,
    to: Change<'a, D>,
}

impl<D: Driver> Drop for Switch<'_, D> {
    fn drop(&mut self) {
        _ = settle(&[&self.to, &self.from]);
    }
}

impl<D: Driver> Switch<'_, D> {
    fn run(&mut self, source: Option<Source>) -> Result<(), Error> {
        let (from, to) = (self.from.pool(), self.to.pool());
        let (budget_bytes, page_bytes) = match to.share()? {
            Some(share) => self.find_needs(&share.parent)?,
            // Only a family can take lingering pages back, so a pool with no parent gives up all of its pages.
            None => (0, u64::MAX),
        };
        let eviction = Eviction::new(&mut self.from, source, page_bytes)?;
        family::hand_over(from, to, budget_bytes)?;
        refill(&mut self.to, Some(eviction), true)?;
        self.from.keep_backup();
        self.to.keep_backup();
        Ok(())
    }

    /// Gets the waking child all the budget that it can have without its sibling's. Returns how much budget the sibling
    /// must then give up, and how much in pages.
    fn find_needs(&self, parent: &Handle<D>) -> Result<(u64, u64), Error> {
        let (from, to) = (self.from.pool(), self.to.pool());
        let (idle_bytes, _) = family::idle_and_lacking_bytes(from)?;
        regain(to, Some((from, idle_bytes + self.from.resident_bytes()?)))?;
        // The parent may be unable to release its free pages just now, and the sibling then gives more.
        for portion in [Portion::Unspent, Portion::Free] {
            if let Err(Failure::Error(error)) =
                parent.attempt(|parent| family::regain_share(parent, to, portion))
            {
                return Err(error);
            }
        }
        let (_, budget_bytes) = family::idle_and_lacking_bytes(to)?;
        let (free_bytes, total_bytes) =
            Scope::enter(&to.driver)?.driver().memory(to.config.memory.traits.backing)?;
        let absent_bytes = to.with_state(|state| state.memory.absent_bytes())?;
        let card_bytes =
            absent_bytes.saturating_sub(free_bytes.saturating_sub(total_bytes / CARD_MARGIN));
        Ok((budget_bytes, budget_bytes.saturating_sub(idle_bytes).max(card_bytes)))
    }
}

impl<D: Driver> Pool<D> {
    /// Puts this pool to sleep and wakes `next`, in about the time of one copy. The pages pass straight from one to
    /// the other, and the copies run both ways at once. `keep_in` is as for [`sleep`](Self::sleep).
    ///
    /// It returns as soon as the copies are queued. Keep the result while you queue the first work, or drop it to
    /// wait for the copies. Both pools [keep their backups](Self::keep_backup) afterwards, so a later switch copies
    /// out only what has changed.
    ///
    /// Of two children of one parent, this pool gives up only as many pages as `next` needs. The others *linger*, so
    /// that the switch back has less to copy. Any shortage in the family takes lingering pages, and so does `sleep`. Of two
    /// pools with no parent, this pool gives up all its pages. If `next` is awake already, the call is a
    /// plain sleep.
    ///
    /// ```
    /// use cupool::{Backing, MIB, Pool, sim::Sim};
    ///
    /// let sim = Sim::new(1 << 30);
    /// let stream = sim.stream();
    /// let card = Pool::builder(sim).budget(64 * MIB).build()?;
    /// let host = card.companion(Backing::Pinned).build()?.lane(&stream)?;
    ///
    /// let first = card.child("first", 64 * MIB).build()?;
    /// let mut weights = first.lane(&stream)?.alloc::<u32>(2)?;
    /// weights.upload(&stream, &[1, 2])?;
    /// first.sleep(Some(&host))?;
    /// let second = card.child("second", 64 * MIB).build()?;
    ///
    /// let waking = second.switch_to(&first, Some(&host))?;
    /// assert_eq!(weights.to_vec(&stream)?, [1, 2]);
    /// waking.finish()?;
    /// assert!(second.is_asleep());
    /// # Ok::<(), cupool::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of `sleep` and [`wake`](Self::wake), and [`Error::Invalid`] unless the two are siblings or both
    /// have no parent. After any error nothing that was to be kept is lost, and `next` is still asleep. This pool may be asleep too, and you can
    /// either wake it or call this again. If the driver has also refused to take back the pages that `next` had got,
    /// they linger. Of two pools with no parent, `sleep` on `next` must then free them before this pool can wake.
    pub fn switch_to(&self, next: &Self, keep_in: Option<&Lane<D>>) -> Result<Waking<D>, Error> {
        // SAFETY: the sleep is checked.
        unsafe { self.switch_with(next, keep_in, true) }
    }

    /// As [`switch_to`](Self::switch_to), for a program that keeps cudarc's work away from this pool itself.
    ///
    /// # Safety
    /// As for [`sleep_unchecked`](Self::sleep_unchecked).
    pub unsafe fn switch_to_unchecked(
        &self,
        next: &Self,
        keep_in: Option<&Lane<D>>,
    ) -> Result<Waking<D>, Error> {
        // SAFETY: the caller's promise.
        unsafe { self.switch_with(next, keep_in, false) }
    }

    /// # Safety
    /// Unless the sleep `is_checked`, as for [`sleep_unchecked`](Self::sleep_unchecked).
    unsafe fn switch_with(
        &self,
        next: &Self,
        keep_in: Option<&Lane<D>>,
        is_checked: bool,
    ) -> Result<Waking<D>, Error> {
        let parent_of = |pool: &Self| pool.handle.share().map(|it| Some(it?.parent.pointer()));
        if self.handle.pointer() == next.handle.pointer() {
            return Err(Error::Invalid("a pool cannot switch to itself"));
        } else if parent_of(self)? != parent_of(next)? {
            return Err(Error::Invalid(
                "a switch needs two children of one parent, or two pools with no parent: use `sleep` and `wake`",
            ));
        }
        let mut from = match Change::of_sleeper(&self.handle)? {
            Some(change) => change,
            // SAFETY: the caller's promise.
            None => unsafe { Change::fall_asleep(&self.handle, is_checked) }?.0,
        };
        let source = keep_in.map(pinned_source);
        // This comes second. Otherwise an opposite switch could put `next` to sleep after it had been found awake.
        match Change::of_sleeper(&next.handle)? {
            None => {
                from.evict_all(source)?;
                from.keep_backup();
            }
            Some(to) => {
                let mut switch = Switch { from, to };
                switch.run(source).inspect_err(|_| _ = Eviction::undo_wake(&mut switch.to))?;
            }
        }
        Ok(Waking(next.handle.clone()))
    }
}
