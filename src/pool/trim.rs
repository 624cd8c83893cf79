//! Giving free pages and segments back to the driver.

use std::ops::Range;

use super::Locked;
use super::free_map::{self, Recipient};
use super::reclaim::reclaim_all;
use super::transfer::Transfer;
use crate::backing::Page;
use crate::driver::Driver;
use crate::error::Error;
use crate::policy::{self, Aim, Reach};

/// Releases free pages whose work has finished, the highest first, down to `level` bytes.
pub(crate) fn trim<D: Driver>(pool: &mut Locked<D>, level: u64, aim: Aim) -> Result<(), Error> {
    reclaim_all(pool)?;
    if pool.state.memory.budget().is_frozen() {
        return Ok(());
    }
    free_map::fill(pool, Recipient::OUTSIDER, Reach::Idle)?;
    release_down_to(pool, level, aim)
}

/// As `trim`, from the map that a search has made. Says whether anything went.
pub(super) fn make_room<D: Driver>(pool: &mut Locked<D>, level_bytes: u64) -> Result<bool, Error> {
    let before_bytes = pool.state.memory.budget().reserved_bytes();
    release_down_to(pool, level_bytes, Aim::AtMost)?;
    let budget = pool.state.memory.budget_mut();
    if budget.reserved_bytes() < before_bytes {
        // What the driver refused before says nothing of what it has now.
        budget.set_obtainable(u64::MAX);
    }
    Ok(budget.reserved_bytes() < before_bytes)
}

fn release_down_to<D: Driver>(pool: &mut Locked<D>, level: u64, aim: Aim) -> Result<(), Error> {
    for position in (0..pool.state.map.span_count()).rev() {
        let (memory, span) = (&pool.state.memory, pool.state.map.span(position));
        let (pages, reserved_bytes) =
            (memory.pages().inside(&span), memory.budget().reserved_bytes());
        release(pool, Page::extent(policy::to_release(pages, reserved_bytes, level, aim)), 0)?;
    }
    Ok(())
}

/// Makes new pages this size, and releases the free ones that are larger.
pub(super) fn shrink_pages<D: Driver>(pool: &mut Locked<D>, page_bytes: u64) -> Result<(), Error> {
    pool.state.memory.set_page_bytes(page_bytes);
    free_map::fill(pool, Recipient::OUTSIDER, Reach::Idle)?;
    for position in 0..pool.state.map.span_count() {
        let pages = pool.state.memory.pages().inside(&pool.state.map.span(position));
        let mut large = (0..pages.len()).filter(|&it| pages[it].bytes() > page_bytes);
        if let Some(first) = large.next() {
            release(
                pool,
                Page::extent(&pages[first..=large.next_back().unwrap_or(first)]),
                page_bytes,
            )?;
        }
    }
    Ok(())
}

/// Releases the pages of more than `kept` bytes in a range of the map, if it is still free.
fn release<D: Driver>(pool: &mut Locked<D>, range: Range<u64>, kept: u64) -> Result<(), Error> {
    let context = pool.fence_context();
    if !range.is_empty() && Transfer::new(Recipient::OUTSIDER, false).secure(pool, &range, false)? {
        pool.state.memory.release(context, range, kept)?;
    }
    Ok(())
}
