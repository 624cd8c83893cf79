//! Where a pool's budget comes from, and lending part of it to a child.

use std::any::Any;
use std::ops::Range;

use super::dedicated::free_budget;
use super::free_map::Recipient;
use super::reclaim::reclaim_all;
use super::search::{Found, search};
use super::{Failure, Handle, Locked, State};
use crate::backing::Supply;
use crate::driver::Driver;
use crate::error::Error;
use crate::policy::{Goal, Request};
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

#[derive(Default)]
pub(crate) struct Children {
    /// Each one's number, name and budget.
    list: Vec<(u64, String, u64)>,
    last_number: u64,
}

impl Children {
    /// Each one's name and budget.
    pub(crate) fn all(&self) -> impl Iterator<Item = (&str, u64)> {
        self.list.iter().map(|(_, name, bytes)| (name.as_str(), *bytes))
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.all().map(|(_, bytes)| bytes).sum()
    }

    fn add(&mut self, name: &str, bytes: u64) -> u64 {
        self.last_number += 1;
        self.list.push((self.last_number, name.into(), bytes));
        self.last_number
    }

    /// Forgets a child that has gone, unless it has left `kept_bytes` to its graphs.
    fn remove(&mut self, number: u64, kept_bytes: u64) {
        self.list
            .iter_mut()
            .filter(|child| child.0 == number)
            .for_each(|child| child.2 = kept_bytes);
        self.list.retain(|child| child.2 > 0);
    }
}

/// A child's share of its parent's budget. Dropping it gives the share back.
pub(crate) struct Share<D: Driver> {
    parent: Handle<D>,
    number: u64,
    bytes: u64,
    /// The parent's own memory, if the parent is fixed. Otherwise the child asks the driver.
    region: Option<Range<u64>>,
    /// What stays with graphs that outlive the child, and the rest of the region.
    kept: Option<(u64, Vec<Range<u64>>)>,
}

impl<D: Driver> Share<D> {
    /// Says that `bytes` will never come back. Of a region, only the `free` runs will.
    pub(super) fn keep(&mut self, bytes: u64, free: Vec<Range<u64>>) {
        self.kept = Some((bytes, free));
    }
}

impl<D: Driver> Drop for Share<D> {
    fn drop(&mut self) {
        // This fails only in a forked child, where the parent pool is of no more use.
        _ = self.parent.with_state(|state| {
            let (kept_bytes, runs) = match &self.kept {
                Some((bytes, free)) => (*bytes, &free[..]),
                None => (0, self.region.as_slice()),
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

/// Sets `bytes` aside for a child: a run of the pool's memory with `as_region`, or else budget.
pub(crate) fn lend<D: Driver>(
    pool: &mut Locked<D>,
    name: &str,
    bytes: u64,
    as_region: bool,
) -> Result<Origin<D>, Failure> {
    let set_aside = |pool: &mut Locked<D>| {
        if !as_region {
            return free_budget(pool, bytes).map(|()| None);
        }
        reclaim_all(pool)?;
        match search(pool, Recipient::OUTSIDER, Request::new(Goal::Run, bytes))? {
            Found::Range(range) => Ok(Some(range)),
            Found::Block(_) => unreachable!("only a lane gets a block"),
        }
    };
    let region = match set_aside(pool) {
        Err(failure)
            if failure.is_unfinished() && pool.shared.streams.wait_for_lost(pool.scope)? =>
        {
            set_aside(pool)
        }
        region => region,
    }?;
    match &region {
        Some(region) => pool.state.memory.remove_unowned(region),
        None => pool.state.memory.budget_mut().lend(bytes),
    }
    let number = pool.state.children.add(name, bytes);
    Ok(Origin::Parent(Share { parent: pool.shared.keep(), number, bytes, region, kept: None }))
}

/// Lets a peer use a pool's memory, and first that of each ancestor whose memory the pool lives in.
pub(crate) fn enable_peer<D: Driver>(pool: &Handle<D>, peer: &D) -> Result<(), Error> {
    let lender = pool.with_state(|state| match &state.origin {
        Origin::Parent(share) if share.region.is_some() => Some(share.parent.clone()),
        _ => None,
    })?;
    lender.map_or(Ok(()), |parent| enable_peer(&parent, peer))?;
    pool.locked(|pool| pool.state.memory.enable_peer(pool.scope, peer))
}
