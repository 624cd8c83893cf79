//! Where a pool's budget comes from, and lending part of it to a child.

use std::any::Any;
use std::ops::Range;

use super::dedicated::free_budget;
use super::free_map::Recipient;
use super::reclaim::reclaim_all;
use super::search::{Found, search};
use super::{Failure, Handle, Locked, State};
use crate::backing::{Memory, Supply};
use crate::driver::Driver;
use crate::error::Error;
use crate::policy::{Cause, Goal, Request};
use crate::stream::Fence;

pub(crate) enum Origin<D: Driver> {
    Driver,
    /// The caller's memory, with whatever keeps it valid.
    Region(Range<u64>, #[allow(dead_code, reason = "it is only dropped")] Box<dyn Any + Send>),
    Parent(Share<D>),
}

impl<D: Driver> Origin<D> {
    /// The memory that the pool is given, unless it asks the driver.
    fn region(&self) -> Option<Range<u64>> {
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

/// Gives a new pool its first `bytes`, from its origin.
pub(crate) fn start<D: Driver>(
    pool: &mut Locked<D>,
    bytes: u64,
    is_fixed: bool,
) -> Result<(), Error> {
    let (context, State { memory, origin, .. }) = (pool.fence_context(), &mut *pool.state);
    memory.start(pool.scope, is_fixed)?;
    let (base, given) = (memory.pages().addresses().start, origin.region());
    let first = match memory.supply() {
        Supply::Nothing => given.inspect(|region| memory.adopt(region.clone(), Fence::PASSED)),
        _ if bytes == 0 => Some(0..0),
        Supply::Pages => memory
            .add_pages(pool.scope, base, bytes, memory.page_bytes())?
            .then_some(base..base + bytes),
        Supply::Segments => memory.add_segment(context, bytes, bytes, None)?,
    };
    let (available_bytes, limit) = (memory.budget().obtainable_bytes(), "what the driver gave");
    first.ok_or(Error::ReservationTooLarge { bytes, available_bytes, limit })?;
    memory.budget_mut().set_frozen(is_fixed);
    Ok(())
}

/// A child's share of its parent's budget. Dropping it gives the share back.
pub(crate) struct Share<D: Driver> {
    parent: Handle<D>,
    number: u64,
    /// The child's budget, or while it sleeps the part that it has not given back.
    bytes: u64,
    /// The parent's own memory, if the parent is fixed. Otherwise the child asks the driver.
    region: Option<Range<u64>>,
    /// What stays with graphs that outlive the child, and the rest of the region.
    kept: Option<(u64, Vec<Range<u64>>)>,
}

impl<D: Driver> Share<D> {
    /// Says that `bytes` will never come back. Of a region, only the `free` runs will.
    pub(super) fn keep(&mut self, bytes: u64, free: Vec<Range<u64>>) {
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

/// Takes back the regions of children that were dropped asleep, if the driver has pages for them now.
/// A pool that lives in its parent's memory cannot, since those pages are under another lock.
pub(super) fn recover_lost<D: Driver>(pool: &mut Locked<D>) {
    let State { children, memory, .. } = &mut *pool.state;
    if pool.shared.config.memory.traits.supply == Supply::Pages && pool.shared.check_awake().is_ok()
    {
        children.lost.retain(|region| {
            let restored = memory.restore(pool.scope, region);
            restored.map(|()| memory.add_unowned(region.clone(), Fence::PASSED, None)).is_err()
        });
    }
}

/// Makes an attempt to set memory aside, and another if a wait for the device may help.
fn set_aside<D: Driver, R>(
    pool: &mut Locked<D>,
    attempt: impl Fn(&mut Locked<D>) -> Result<R, Failure>,
) -> Result<R, Failure> {
    pool.shared.check_awake()?;
    match attempt(pool) {
        Err(failure)
            if failure.is_unfinished() && pool.shared.streams.wait_for_lost(pool.scope)? =>
        {
            attempt(pool)
        }
        result => result,
    }
}

/// Sets `bytes` aside for a child: a run of the pool's memory with `as_region`, or else budget.
pub(crate) fn lend<D: Driver>(
    pool: &mut Locked<D>,
    name: &str,
    bytes: u64,
    as_region: bool,
) -> Result<Origin<D>, Failure> {
    let region = set_aside(pool, |pool| {
        if !as_region {
            return free_budget(pool, bytes).map(|()| None);
        }
        reclaim_all(pool)?;
        match search(pool, Recipient::OUTSIDER, Request::new(Goal::Run, bytes))? {
            Found::Range(range) => Ok(Some(range)),
            Found::Block(_) => unreachable!("only a lane gets a block"),
        }
    })?;
    match &region {
        Some(region) => pool.state.memory.remove_unowned(region),
        None => pool.state.memory.budget_mut().lend(bytes),
    }
    let number = pool.state.children.add(name, bytes, region.clone());
    Ok(Origin::Parent(Share { parent: pool.shared.keep(), number, bytes, region, kept: None }))
}

/// What `read` makes of a pool's share, if it is a child.
fn with_share<D: Driver, R>(
    pool: &Handle<D>,
    read: impl FnOnce(&mut Share<D>, &Memory) -> Option<R>,
) -> Result<Option<R>, Error> {
    pool.with_state(|state| match &mut state.origin {
        Origin::Parent(share) => read(share, &state.memory),
        _ => None,
    })
}

/// Lets a new pool's parent list it.
pub(crate) fn announce<D: Driver>(pool: &Handle<D>) -> Result<(), Error> {
    let found = with_share(pool, |share, _| Some((share.parent.clone(), share.number)))?;
    let Some((parent, number)) = found else { return Ok(()) };
    parent.with_state(|state| state.children.set_pool(number, pool.watch()))
}

/// Gives a sleeping child's parent all the budget that the child is not using, now that `evicted_bytes`
/// of its own pages are away. Those of a child that lives in it stay counted, since that one may wake first.
pub(super) fn return_spare_share<D: Driver>(
    pool: &Handle<D>,
    evicted_bytes: u64,
) -> Result<(), Error> {
    let spare = with_share(pool, |share, memory| {
        let budget = memory.budget();
        let used_bytes = budget.reserved_bytes() - evicted_bytes + budget.lent_bytes();
        let bytes = share.bytes.checked_sub(used_bytes).filter(|_| share.region.is_none())?;
        share.bytes = used_bytes;
        Some((share.parent.clone(), share.number, bytes))
    })?;
    let Some((parent, number, bytes)) = spare else { return Ok(()) };
    parent.with_state(|state| {
        *state.children.bytes_of(number) -= bytes;
        state.memory.budget_mut().take_back(bytes);
    })
}

/// Makes a waking child's share whole. `ask` gets its parent, the bytes that it lacks and its number.
pub(crate) fn regain_share<D: Driver>(
    pool: &Handle<D>,
    ask: impl FnOnce(&Handle<D>, u64, u64) -> Result<(), Error>,
) -> Result<(), Error> {
    let lacking = with_share(pool, |share, _| {
        let bytes = pool.config.budget_bytes - share.bytes;
        (bytes > 0).then(|| (share.parent.clone(), bytes, share.number))
    })?;
    let Some((parent, bytes, number)) = lacking else { return Ok(()) };
    ask(&parent, bytes, number)?;
    with_share(pool, |share, _| {
        share.bytes += bytes;
        Some(())
    })
    .map(drop)
}

/// Sets `bytes` of the budget aside for the child with this number, which had them before it slept.
pub(crate) fn lend_again<D: Driver>(
    pool: &mut Locked<D>,
    number: u64,
    bytes: u64,
) -> Result<(), Failure> {
    set_aside(pool, |pool| match pool.state.memory.budget() {
        // A parent that has been frozen since gives no pages back, and may have the budget still.
        budget if budget.is_frozen() && budget.unspent_bytes_if_thawed() >= bytes => Ok(()),
        budget if budget.is_frozen() => Err(Failure::refused(bytes, Cause::NoRoom)),
        _ => free_budget(pool, bytes),
    })?;
    pool.state.memory.budget_mut().lend(bytes);
    *pool.state.children.bytes_of(number) += bytes;
    Ok(())
}

/// The parent of a pool that lives in its parent's memory.
fn lender<D: Driver>(pool: &Handle<D>) -> Result<Option<Handle<D>>, Error> {
    with_share(pool, |share, _| share.region.as_ref().map(|_| share.parent.clone()))
}

/// The pool whose table has this one's pages: itself, or the ancestor in whose memory it lives.
pub(crate) fn owner_of_pages<D: Driver>(pool: &Handle<D>) -> Result<Handle<D>, Error> {
    lender(pool)?.map_or_else(|| Ok(pool.clone()), |parent| owner_of_pages(&parent))
}

/// Lets a peer use a pool's memory, and first that of each ancestor whose memory the pool lives in.
pub(crate) fn enable_peer<D: Driver>(pool: &Handle<D>, peer: &D) -> Result<(), Error> {
    lender(pool)?.map_or(Ok(()), |parent| enable_peer(&parent, peer))?;
    pool.locked(|pool| pool.state.memory.enable_peer(pool.scope, peer))
}
