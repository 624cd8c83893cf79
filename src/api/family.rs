//! A pool's children, and a child's floor and budget.

use std::sync::{Arc, Weak};

use super::retry::{Effort, FAMILY_PATIENCE, error_of, request, while_pending};
use super::{Builder, Pool};
use crate::driver::{Cuda, Driver};
use crate::error::Error;
use crate::family;
use crate::pool::{Handle, Owner, Share, Shared};
use crate::sync::Watch;

impl<D: Driver> Pool<D> {
    /// A pool that shares this one's budget, and never has more than `budget_bytes` of it.
    ///
    /// The child's [floor](Builder::floor), which by default is its whole budget, is set aside when the child is
    /// built. That waits, for up to 10 s, for work on memory that the family must give up. The child of a fixed
    /// or frozen pool is fixed too: it has only its parent's memory, of which the floor is one run.
    ///
    /// It shares this pool's labels, and starts with its recorder, and its handlers for events and for running out.
    ///
    /// ```
    /// use cupool::{MIB, Pool};
    ///
    /// let card = Pool::host().budget(64 * MIB).fixed().build()?;
    /// let llm = card.child("llm", 64 * MIB).floor(16 * MIB).build()?.host_lane()?;
    /// let speech = card.child("speech", 64 * MIB).floor(8 * MIB).build()?.host_lane()?;
    ///
    /// let busy = llm.alloc::<u8>(40 << 20)?;
    /// assert!(speech.alloc::<u8>(40 << 20).is_err());
    /// assert!(speech.alloc::<u8>(8 << 20).is_ok(), "the floor is always there");
    /// drop(busy);
    /// assert!(speech.alloc::<u8>(40 << 20).is_ok(), "free memory follows the load");
    /// # Ok::<(), cupool::Error>(())
    /// ```
    pub fn child(&self, name: &str, budget_bytes: u64) -> Builder<D> {
        Builder::child_of(self).name(name).budget(budget_bytes)
    }

    /// Its children that are alive, the oldest first. Each result keeps one alive, with its share.
    pub fn children(&self) -> Result<Vec<Self>, Error> {
        let watches = self.handle.with_state(|state| state.children.watches())?;
        let pool_of = |handle: Handle<D>| Self {
            owner: handle.config.owner.upgrade().unwrap_or_default(),
            handle,
        };
        Ok(watches.iter().filter_map(Watch::keep).map(pool_of).collect())
    }

    fn share(&self) -> Result<Share<D>, Error> {
        self.handle.share()?.ok_or(Error::Invalid("only a child's floor and budget can change"))
    }

    /// Changes a child's floor, which is rounded down as a budget is. A higher floor is found in the family as
    /// an allocation's memory is, and this waits for up to 10 s for work on that memory.
    ///
    /// # Errors
    /// [`Error::Resize`] above the child's budget, and the parent's [`Error::OutOfMemory`] if the family has too
    /// little. The floor is then as it was.
    pub fn set_floor(&self, bytes: u64) -> Result<(), Error> {
        let (parent, bytes) = (self.share()?.parent, self.handle.config.round_down(bytes));
        request(&parent, &Effort::for_child(&self.handle), |parent| {
            family::set_floor(parent, &self.handle, bytes, 0)
        })
    }

    /// Changes a child's budget, and lowers its floor to that if need be. The child gives back what it has beyond
    /// a lower budget, and this waits for up to 10 s for work on that memory.
    ///
    /// # Errors
    /// [`Error::Resize`] above the budget of the family's root, or below what the child has in use. The budget
    /// and the floor are then as they were.
    pub fn set_budget(&self, bytes: u64) -> Result<(), Error> {
        let (share, config) = (self.share()?, &self.handle.config);
        let (limit, limit_bytes) = ("the budget of its family's root", config.memory.family_bytes);
        if bytes > limit_bytes {
            return Err(Error::Resize { setting: "budget", bytes, limit, limit_bytes });
        } else if config.round_down(bytes) == 0 {
            return Err(Error::BudgetTooSmall {
                budget_bytes: bytes,
                min_bytes: config.share_unit_bytes,
            });
        }
        let floor_bytes = self.handle.floor_bytes();
        let changed = while_pending(FAMILY_PATIENCE, || {
            family::set_budget(&share, &self.handle, config.round_down(bytes))
                .map_err(|failure| error_of(&self.handle, failure))
        });
        if changed.is_err() && self.handle.floor_bytes() < floor_bytes {
            // A failure of the driver, or a full table, has stopped the child part-way through giving its floor back.
            _ = self.set_floor(floor_bytes);
        }
        changed
    }

    /// A handle that does not keep the pool alive, as a handler needs in order to name a pool.
    pub fn downgrade(&self) -> WeakPool<D> {
        WeakPool { owner: Arc::downgrade(&self.owner), pool: self.handle.watch() }
    }
}

/// A way to a [`Pool`] that keeps neither the pool nor its handlers alive. It comes from [`Pool::downgrade`].
pub struct WeakPool<D: Driver = Cuda> {
    owner: Weak<Owner>,
    pool: Watch<Shared<D>>,
}

impl<D: Driver> WeakPool<D> {
    /// The pool, unless its last `Pool` and `Lane` have gone.
    pub fn upgrade(&self) -> Option<Pool<D>> {
        Some(Pool { owner: self.owner.upgrade()?, handle: self.pool.keep()? })
    }
}

impl<D: Driver> Clone for WeakPool<D> {
    fn clone(&self) -> Self {
        Self { owner: self.owner.clone(), pool: self.pool.clone() }
    }
}

impl<D: Driver> std::fmt::Debug for WeakPool<D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WeakPool").finish_non_exhaustive()
    }
}
