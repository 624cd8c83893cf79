//! A child gives its parent what it does not use above its floor.

use std::ops::Range;

use super::sleepers::take_lingering;
use super::tie::{Member, Tie, with_both};
use crate::backing::{Manner, Page, bytes_in, outside};
use crate::driver::{Driver, Scope};
use crate::error::{Error, Failure};
use crate::gather::survey_unowned;
use crate::miss::{self, Miss};
use crate::policy::{Aim, Reach};
use crate::pool::{Event, Holdings, Rank, State};
use crate::reclaim::Reclaimer;

/// How much trouble a child goes to.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    pub(super) manner: Manner,
    /// Whether memory with work queued on it is of use.
    pub(super) takes_busy: bool,
    /// So many bytes may be released to the driver, of the pages that cannot pass to the parent.
    pub(super) release_bytes: u64,
}

/// All that a pool can give, whatever that costs.
pub(super) const EVERYTHING: Demand =
    Demand { manner: Manner::Usual, takes_busy: false, release_bytes: u64::MAX };

/// What a child has given, and what it could give once queued work has finished.
#[derive(Clone, Copy, Default)]
pub(super) struct Haul {
    pub(super) bytes: u64,
    pub(super) pending_bytes: u64,
}

/// Takes back a child's free memory and unspent credit, as far as they are above its floor.
pub(super) fn recall<D: Driver>(
    parent: &Member<D>,
    child: &Member<D>,
    demand: Demand,
) -> Result<Haul, Failure> {
    let started = child.start_timing();
    let floor_run = with_both(parent, child, |tie| Ok(tie.entry().floor_run.clone()))?;
    let in_grandchildren = gather_outside(child, demand, &floor_run)?;
    let repay = |tie: &mut Tie<D>| {
        let reach = if demand.takes_busy { Reach::Busy } else { Reach::Idle };
        tie.child.state.memory.set_manner(demand.manner);
        let (excess_bytes, floor_run) = (tie.entry().excess_bytes(), tie.entry().floor_run.clone());
        let bytes =
            if tie.is_open() { give_back(tie, excess_bytes, &floor_run, reach)? } else { 0 };
        let left_bytes = if tie.is_open() { excess_bytes - bytes } else { 0 };
        let pending_bytes = left_bytes.min(unfinished_bytes(tie, &floor_run) + in_grandchildren);
        Ok((Haul { bytes, pending_bytes }, left_bytes))
    };
    let (mut haul, left_bytes) = with_both(parent, child, repay)?;
    let release_bytes = left_bytes.min(demand.release_bytes.saturating_sub(haul.bytes));
    if release_bytes > 0 && release(child, release_bytes)? > 0 {
        let (more, _) = with_both(parent, child, repay)?;
        haul = Haul { bytes: haul.bytes + more.bytes, ..more };
    }
    child.report((haul.bytes > 0).then_some(Event::Repaid { bytes: haul.bytes }), started);
    Ok(haul)
}

/// Gives up a child's free memory above its floor, for good. A wake needs the whole share that the child
/// fell asleep with, and the family may have only the floor to give. Returns the bytes that the driver got.
pub(crate) fn shed_excess<D: Driver>(parent: &Member<D>, pool: &Member<D>) -> Result<u64, Failure> {
    pool.streams.wait_for_device(&Scope::enter(&pool.driver)?)?;
    gather(pool, EVERYTHING)?;
    // Releasing comes first, so that a growing parent gets credit, and the card gets the pages.
    let released_bytes = release(pool, u64::MAX)?;
    recall(parent, pool, EVERYTHING).map(|_| released_bytes)
}

/// Makes a pool's free memory unowned, with all that its own children can spare. Returns what is pending in those.
pub(super) fn gather<D: Driver>(pool: &Member<D>, demand: Demand) -> Result<u64, Failure> {
    gather_outside(pool, demand, &(0..0))
}

/// As `gather`. The lanes keep the memory that could not go to the parent anyway, so that they stay warm.
fn gather_outside<D: Driver>(
    pool: &Member<D>,
    demand: Demand,
    floor_run: &Range<u64>,
) -> Result<u64, Failure> {
    let (mut rank, mut pending_bytes) = (Rank::FIRST, 0);
    if pool.check_awake().is_err() {
        return Ok(0);
    }
    while let Some((turn, child)) = pool.debtor_from(rank)? {
        if demand.release_bytes > 0 {
            take_lingering(pool, &child, demand.release_bytes)?;
        }
        pending_bytes += recall(pool, &child, demand)?.pending_bytes;
        rank = turn.next();
    }
    pool.attempt(|pool| {
        pool.state.memory.set_manner(demand.manner);
        if pool.shared.config.memory.is_inside {
            let (mut holdings, mut reclaimer) = Reclaimer::of(pool);
            reclaimer.reclaim_all(&mut holdings)?;
            holdings.disown_surplus_outside(floor_run);
        } else if miss::may_have_free_pages(&mut Miss::of(pool))? {
            Holdings::with_graphs(pool).0.disown_surplus();
        }
        Ok(pending_bytes)
    })
}

/// Turns up to `bytes` of a pool's free pages into unspent credit. Returns how many.
pub(super) fn release<D: Driver>(pool: &Member<D>, bytes: u64) -> Result<u64, Failure> {
    pool.attempt(|pool| {
        let level_bytes = pool.state.memory.budget().reserved_bytes().saturating_sub(bytes);
        miss::trim(&mut Miss::of(pool), level_bytes, Aim::AtMost)
    })
}

/// Gives the parent up to `most_bytes`: the unowned leases within reach and outside `floor_run`, and then credit.
/// Returns how much went.
pub(super) fn give_back<D: Driver>(
    tie: &mut Tie<D>,
    most_bytes: u64,
    floor_run: &Range<u64>,
    reach: Reach,
) -> Result<u64, Failure> {
    let (mut left_bytes, is_inside) = (most_bytes, tie.is_inside());
    tie.parent.state.memory.forget_released(&mut tie.child.state.memory);
    for position in (0..list_leases(tie, reach)?).rev() {
        for mut part in outside(tie.child.state.map.span(position), floor_run) {
            while let Some(lease) =
                { tie.child.state.memory.borrowed_parts(part.clone()).next_back() }
            {
                let range = lease.end - left_bytes.min(bytes_in(&lease))..lease.end;
                let whole = Page::extent(tie.child.state.memory.pages().inside(&range));
                let range = if is_inside { range } else { whole };
                match (!range.is_empty()).then(|| tie.end_lease(&range)) {
                    Some(Ok(true)) => left_bytes -= bytes_in(&range),
                    // A full table only keeps this range with the child.
                    None | Some(Ok(false) | Err(Failure::Full(_))) => {}
                    Some(Err(failure)) => return Err(failure),
                }
                part.end = lease.start;
            }
        }
    }
    let unit_bytes = tie.child.state.memory.budget().unit_bytes();
    let credit_bytes = tie.unspent_bytes().min(left_bytes - left_bytes % unit_bytes);
    tie.end_credit(credit_bytes);
    Ok(most_bytes - left_bytes + credit_bytes)
}

/// Puts the child's unowned memory on its map, and returns the number of spans that could hold leases.
fn list_leases<D: Driver>(tie: &mut Tie<D>, reach: Reach) -> Result<usize, Error> {
    let passes_memory = tie.passes_memory();
    let (holdings, map) = &mut Holdings::with_map(&mut tie.child);
    survey_unowned(holdings, map, reach)?;
    Ok(if passes_memory { map.span_count() } else { 0 })
}

/// What a child could give back at once if it had no floor.
pub(super) fn idle_bytes<D: Driver>(tie: &mut Tie<D>) -> Result<u64, Error> {
    let spans = if tie.is_inside() { list_leases(tie, Reach::Idle)? } else { 0 };
    let state = &*tie.child.state;
    let leases = (0..spans).flat_map(|it| state.memory.borrowed_parts(state.map.span(it)));
    Ok(tie.unspent_bytes() + leases.map(|lease| bytes_in(&lease)).sum::<u64>())
}

/// A child's freed memory, outside `floor_run`, on which work is not known to have finished.
fn unfinished_bytes<D: Driver>(tie: &Tie<D>, floor_run: &Range<u64>) -> u64 {
    let (shared, state) = (tie.child.shared, &*tie.child.state);
    let runs = state.memory.unowned().runs().iter();
    let busy = runs.filter(|run| !shared.streams.has_passed(run.fence));
    let busy = busy.flat_map(|run| outside(run.start..run.end, floor_run));
    let in_quarantine = |&lane| shared.core(lane).heaps().quarantine().queued_bytes();
    busy.map(|part| bytes_in(&part)).chain(state.lanes.ordinary().iter().map(in_quarantine)).sum()
}

/// The most that a child could gain by waiting for work on its freed memory. A growing child gives back only whole
/// pages, so there one busy byte pins its whole page.
pub(super) fn pinned_bytes<D: Driver>(tie: &Tie<D>) -> u64 {
    let (shared, State { memory, lanes, .. }) = (tie.child.shared, &*tie.child.state);
    if tie.is_inside() {
        return unfinished_bytes(tie, &(0..0));
    }
    // A block in a view lies outside the pages, and may end part-way through one.
    let in_pages = |range: Range<u64>| match memory.pages().overlapping(&range) {
        [] => bytes_in(&range) + shared.config.memory.largest_page_bytes,
        pages => bytes_in(&Page::extent(pages)),
    };
    let in_quarantine = |&lane| {
        let (records, heaps) = (shared.core(lane).records(), shared.core(lane).heaps());
        let queue = |bit| heaps.quarantine().queue(records, bit, None);
        let queued = heaps.quarantine().awaited().streams.bits().flat_map(queue);
        queued.map(|it| in_pages(records.get(it).range())).sum::<u64>()
    };
    let busy = memory.unowned().runs().iter().filter(|run| !shared.streams.has_passed(run.fence));
    busy.map(|run| in_pages(run.start..run.end))
        .chain(lanes.ordinary().iter().map(in_quarantine))
        .sum()
}
