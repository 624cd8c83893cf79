//! Where a pool's budget comes from.

use std::any::Any;
use std::ops::Range;

use super::Handle;
use crate::backing::Memory;
use crate::driver::Driver;
use crate::error::Error;
use crate::stream::Fence;

pub(crate) enum Origin<D: Driver> {
    Driver,
    /// The caller's memory, with whatever keeps it valid.
    Region(Range<u64>, #[allow(dead_code, reason = "it is only dropped")] Box<dyn Any + Send>),
    Parent(Share<D>),
}

impl<D: Driver> Origin<D> {
    /// The memory that the pool is given, unless it asks the driver.
    pub(crate) fn region(&self) -> Option<Range<u64>> {
        match self {
            Self::Driver => None,
            Self::Region(range, _) => Some(range.clone()),
            Self::Parent(share) => share.region.clone(),
        }
    }

    pub(super) fn parents_peers(&self) -> u64 {
        if let Self::Parent(share) = self { share.parent.peers() } else { 0 }
    }
}

/// A child's share of its parent's budget. Dropping it gives the share back.
pub(crate) struct Share<D: Driver> {
    pub(crate) parent: Handle<D>,
    pub(crate) number: u64,
    /// The child's budget, or while it sleeps the part that it has not given back.
    pub(crate) bytes: u64,
    /// The parent's own memory, if the parent is fixed. Otherwise the child asks the driver.
    pub(crate) region: Option<Range<u64>>,
    /// What stays with graphs that outlive the child, and the rest of the region.
    kept: Option<(u64, Vec<Range<u64>>)>,
}

impl<D: Driver> Share<D> {
    pub(crate) fn new(
        parent: Handle<D>,
        number: u64,
        bytes: u64,
        region: Option<Range<u64>>,
    ) -> Self {
        Self { parent, number, bytes, region, kept: None }
    }

    /// Says that `bytes` will never come back. Of a region, only the `free` runs will.
    pub(crate) fn keep(&mut self, bytes: u64, free: Vec<Range<u64>>) {
        self.kept = Some((bytes.min(self.bytes), free));
    }

    /// Maps pages where the region has none because of a sleep, since a fixed parent gets no others.
    fn restore(&self, region: &Range<u64>) -> Result<(), Error> {
        let owner = owner_of_pages(&self.parent)?;
        if owner.with_state(|state| state.memory.pages().is_present(region))? {
            return Ok(());
        }
        owner.locked(|owner| Ok(owner.state.memory.restore(owner.scope, region)?))
    }
}

impl<D: Driver> Drop for Share<D> {
    fn drop(&mut self) {
        let lost = self.region.clone().filter(|region| self.restore(region).is_err());
        // This fails only in a forked child, where the parent pool is of no more use.
        _ = self.parent.with_state(|state| {
            let (kept_bytes, runs) = match (&self.kept, lost) {
                (Some(_), Some(_)) => (self.bytes, &[][..]),
                (Some((bytes, free)), None) => (*bytes, &free[..]),
                (None, Some(region)) => {
                    state.children.lost.push(region);
                    (0, &[][..])
                }
                (None, None) => (0, self.region.as_slice()),
            };
            state.children.remove(self.number, kept_bytes);
            // The child's teardown has waited for its work.
            runs.iter().for_each(|run| state.memory.add_unowned(run.clone(), Fence::PASSED, None));
            if self.region.is_none() {
                state.memory.budget_mut().take_back(self.bytes - kept_bytes);
            }
        });
    }
}

/// What `read` makes of a pool's share, if it is a child.
pub(crate) fn with_share<D: Driver, R>(
    pool: &Handle<D>,
    read: impl FnOnce(&mut Share<D>, &Memory) -> Option<R>,
) -> Result<Option<R>, Error> {
    pool.with_state(|state| match &mut state.origin {
        Origin::Parent(share) => read(share, &state.memory),
        _ => None,
    })
}

/// The parent of a pool that lives in its parent's memory.
pub(crate) fn lender<D: Driver>(pool: &Handle<D>) -> Result<Option<Handle<D>>, Error> {
    with_share(pool, |share, _| share.region.as_ref().map(|_| share.parent.clone()))
}

/// The pool whose table has this one's pages: itself, or the ancestor in whose memory it lives.
pub(crate) fn owner_of_pages<D: Driver>(pool: &Handle<D>) -> Result<Handle<D>, Error> {
    lender(pool)?.map_or_else(|| Ok(pool.clone()), |parent| owner_of_pages(&parent))
}
