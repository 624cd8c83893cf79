//! The loop at the heart of every miss: map the free memory, plan, and carry the plan out.

use std::ops::Range;

use super::free_map::{self, Recipient};
use super::lane_table::LaneTable;
use super::reclaim::reclaim_all;
use super::transfer::Transfer;
use super::{Core, Failure, Locked, Role, Shared, State};
use crate::backing::{Page, Supply};
use crate::driver::Driver;
use crate::error::Error;
use crate::policy::{self, Aim, Cause, Plan, Reach, Request, Terms};

/// How many plans may fail, with no other lane to blame, before a search gives up.
const MOST_FAILURES: u32 = 6;

/// What came of a plan.
enum Outcome {
    Found(Range<u64>),
    GoOn(Request),
    /// The map was stale, or the driver gave less than was planned.
    Failed,
    Refused,
}

/// Finds memory for a request. All of the range returned is safe for the recipient's stream, and is
/// either unowned or in its heap already.
pub(super) fn search<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    first: Request,
) -> Result<Range<u64>, Failure> {
    let mut rivals = Rivals::default();
    let found = search_past(pool, recipient, first, &mut rivals);
    if rivals.are_paused {
        pool.shared.cores().iter().for_each(|core| core.set_paused(false));
    }
    found
}

fn search_past<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    first: Request,
    rivals: &mut Rivals,
) -> Result<Range<u64>, Failure> {
    let (mut request, mut failures) = (first, 0);
    loop {
        if request.reach.is_exhaustive() {
            rivals.watch(pool.shared, &pool.state.lanes, &recipient);
        }
        let allocations = allocations(pool.shared);
        free_map::fill(
            pool,
            if request.reach == Reach::Idle { &Recipient::OUTSIDER } else { &recipient },
            request.reach,
        )?;
        let plan = policy::plan(&request, &pool.state.map, &terms(pool, &recipient, &request));
        let is_refused = match carry_out(pool, recipient, &request, plan, allocations)? {
            Outcome::Found(range) => return Ok(range),
            Outcome::GoOn(next) => {
                request = next;
                continue;
            }
            outcome => matches!(outcome, Outcome::Refused),
        };
        // A map sees the lanes one after another, so it can miss memory that was free all along, now
        // in one lane and now in another. A refusal is believed only if no other lane has allocated.
        // Unfinished memory is asked about again and again, which must not hold those lanes up.
        let Terms { budget, supply, .. } = terms(pool, &recipient, &request);
        let cause = policy::cause(request.bytes, &pool.state.map, budget, supply);
        let was_outrun = rivals.have_allocated(pool.shared, &pool.state.lanes, &recipient);
        failures += u32::from(!was_outrun);
        if (is_refused && (!was_outrun || matches!(cause, Cause::Unfinished(_))))
            || failures > MOST_FAILURES
        {
            return Err(Failure::refused(request.bytes, cause));
        }
        if request.reach.is_exhaustive() {
            rivals.pause(pool.shared, &pool.state.lanes, &recipient);
        }
        request = first.after_failure(request.reach);
    }
}

fn terms<'a, D: Driver>(
    pool: &'a Locked<D>,
    recipient: &Recipient,
    request: &Request,
) -> Terms<'a> {
    let (config, memory) = (&pool.shared.config, &pool.state.memory);
    let is_barred = config.memory.traits.is_stream_ordered
        && recipient.class.is_some()
        && recipient.queue.is_none();
    Terms {
        sizes: config.sizes,
        budget: memory.budget(),
        pages: memory.pages(),
        supply: if is_barred { Supply::Nothing } else { memory.supply() },
        new_page_bytes: memory.page_bytes(),
        can_wait: recipient.can_wait(config),
        most_needed_bytes: (!config.has_budget)
            .then(|| pool.state.lanes.most_needed_with(request.bytes)),
    }
}

/// A count that changes whenever any lane allocates.
fn allocations<D: Driver>(shared: &Shared<D>) -> u64 {
    shared.cores().iter().map(Core::handed_out).sum()
}

/// Carries out a plan, whose map was begun at this count of `allocations`.
fn carry_out<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    request: &Request,
    plan: Plan,
    allocations_before: u64,
) -> Result<Outcome, Error> {
    let (device, mut transfer) =
        (pool.device(), Transfer::new(recipient, request.reach == Reach::Busy));
    if request.reach == Reach::Surplus && !matches!(plan, Plan::Take(_)) {
        pool.state.lanes.note_needed(request.bytes);
    }
    let is_steal = request.reach == Reach::Surplus
        && matches!(plan, Plan::Take(_) | Plan::Map { moved_bytes: 1.., .. });
    let found = match plan {
        Plan::Take(range) => transfer.secure(pool, &range, true)?.then_some(range),
        Plan::Map { anchor, moved_bytes, fresh_bytes } => {
            let State { map, memory, .. } = &mut *pool.state;
            policy::choose_donors(request, map, memory.pages(), &anchor, moved_bytes);
            if !secure_donors(pool, &mut transfer)? || !transfer.secure(pool, &anchor, true)? {
                return Ok(Outcome::Failed);
            }
            let State { map, memory, .. } = &mut *pool.state;
            let mapped =
                memory.map(device, anchor.end, (map.donors(), fresh_bytes), recipient.stream)?;
            mapped.map(|mapped| anchor.start..mapped.end)
        }
        Plan::Segment { bytes, least_bytes } => {
            let segment = pool.state.memory.add_segment(
                device,
                (bytes, least_bytes),
                recipient.queue.zip(recipient.stream),
            )?;
            segment.map(|segment| policy::first_share(request, segment, pool.shared.config.sizes))
        }
        Plan::Release { level_bytes } => {
            let before_bytes = pool.state.memory.budget().reserved_bytes();
            release_down_to(pool, level_bytes, Aim::AtMost)?;
            let budget = pool.state.memory.budget_mut();
            if budget.reserved_bytes() == before_bytes {
                return Ok(Outcome::Failed);
            }
            // What the driver refused before says nothing of what it has now.
            budget.set_obtainable(u64::MAX);
            return Ok(Outcome::GoOn(*request));
        }
        Plan::Shrink { page_bytes, then } => {
            return shrink_pages(pool, page_bytes).map(|()| Outcome::GoOn(then));
        }
        Plan::Look(then) => return Ok(Outcome::GoOn(then)),
        Plan::StartOver => None,
        Plan::Refuse => return Ok(Outcome::Refused),
    };
    if let Some((range, lane)) =
        found.as_ref().zip(recipient.lane).filter(|_| transfer.has_stolen())
    {
        let State { lanes, memory, .. } = &mut *pool.state;
        if is_steal {
            let gained = memory
                .unowned()
                .within(range)
                .iter()
                .map(|run| run.end.min(range.end) - run.start.max(range.start));
            let (heap_bytes, is_contended) = (
                lanes.heap_bytes(lane) + gained.sum::<u64>(),
                allocations(pool.shared) != allocations_before,
            );
            lanes.history(lane).note_steal(heap_bytes, memory.budget(), is_contended);
        }
        if transfer.has_stolen_elsewhere() {
            pool.shared.core(lane).counters().0.count_steal();
        }
    }
    Ok(found.map_or(Outcome::Failed, Outcome::Found))
}

/// Secures the map's donors, a run of neighbours at a time.
fn secure_donors<D: Driver>(pool: &mut Locked<D>, transfer: &mut Transfer) -> Result<bool, Error> {
    let mut position = 0;
    let touch = |one: &Page, next: &Page| one.range().end == next.range().start;
    while let Some(run) = pool.state.map.donors()[position..].chunk_by(touch).next() {
        position += run.len();
        if !transfer.secure(pool, &extent(run), false)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// From the start of the first of these pages to the end of the last.
fn extent(pages: &[Page]) -> Range<u64> {
    pages
        .first()
        .zip(pages.last())
        .map_or(0..0, |(first, last)| first.range().start..last.range().end)
}

/// Releases free pages whose work has finished, the highest first, down to `level_bytes`.
pub(crate) fn trim<D: Driver>(
    pool: &mut Locked<D>,
    level_bytes: u64,
    aim: Aim,
) -> Result<(), Error> {
    reclaim_all(pool)?;
    if pool.state.memory.budget().is_frozen() {
        return Ok(());
    }
    free_map::fill(pool, &Recipient::OUTSIDER, Reach::Idle)?;
    release_down_to(pool, level_bytes, aim)
}

fn release_down_to<D: Driver>(
    pool: &mut Locked<D>,
    level_bytes: u64,
    aim: Aim,
) -> Result<(), Error> {
    for position in (0..pool.state.map.span_count()).rev() {
        let memory = &pool.state.memory;
        let pages = memory.pages().inside(&pool.state.map.span(position));
        release(
            pool,
            extent(policy::to_release(pages, memory.budget().reserved_bytes(), level_bytes, aim)),
            0,
        )?;
    }
    Ok(())
}

/// Makes new pages this size, and releases the free ones that are larger.
fn shrink_pages<D: Driver>(pool: &mut Locked<D>, page_bytes: u64) -> Result<(), Error> {
    pool.state.memory.set_page_bytes(page_bytes);
    free_map::fill(pool, &Recipient::OUTSIDER, Reach::Idle)?;
    for position in 0..pool.state.map.span_count() {
        let pages = pool.state.memory.pages().inside(&pool.state.map.span(position));
        let is_large = |page: &Page| page.bytes() > page_bytes;
        if let Some((first, last)) =
            pages.iter().position(is_large).zip(pages.iter().rposition(is_large))
        {
            release(pool, extent(&pages[first..=last]), page_bytes)?;
        }
    }
    Ok(())
}

/// Releases the pages of more than `kept_bytes` in a range of the map, if it is still free.
fn release<D: Driver>(
    pool: &mut Locked<D>,
    range: Range<u64>,
    kept_bytes: u64,
) -> Result<(), Error> {
    let device = pool.device();
    if !range.is_empty() && Transfer::new(Recipient::OUTSIDER, false).secure(pool, &range, false)? {
        pool.state.memory.release(device, range, kept_bytes)?;
    }
    Ok(())
}

/// The open lanes that can allocate memory from under a search.
#[derive(Default)]
struct Rivals {
    /// Their allocations in all, when the search began to look everywhere.
    allocations: Option<u64>,
    are_paused: bool,
}

impl Rivals {
    fn cores<'a, D: Driver>(
        shared: &'a Shared<D>,
        lanes: &'a LaneTable,
        recipient: &'a Recipient,
    ) -> impl Iterator<Item = &'a Core<D>> {
        let is_rival = |&lane: &_| {
            !recipient.is_heap_of(lane)
                && recipient.may_take_from(&shared.config, lanes, lane)
                && lanes.spare_bytes(lane) > 0
        };
        lanes.with_role(|role| role == Role::Open).filter(is_rival).map(|lane| shared.core(lane))
    }

    /// Each count is read under its claim, so that a map sees every free that came before.
    fn count<D: Driver>(shared: &Shared<D>, lanes: &LaneTable, recipient: &Recipient) -> u64 {
        Self::cores(shared, lanes, recipient).map(|core| (core.heaps(), core.handed_out()).1).sum()
    }

    fn watch<D: Driver>(&mut self, shared: &Shared<D>, lanes: &LaneTable, recipient: &Recipient) {
        self.allocations.get_or_insert_with(|| Self::count(shared, lanes, recipient));
    }

    /// Ends a watch.
    fn have_allocated<D: Driver>(
        &mut self,
        shared: &Shared<D>,
        lanes: &LaneTable,
        recipient: &Recipient,
    ) -> bool {
        self.allocations
            .take()
            .is_some_and(|before| before != Self::count(shared, lanes, recipient))
    }

    /// Each rival finishes at most two allocations once it is paused, so a search ends.
    fn pause<D: Driver>(&mut self, shared: &Shared<D>, lanes: &LaneTable, recipient: &Recipient) {
        self.are_paused = true;
        Self::cores(shared, lanes, recipient).for_each(|core| core.set_paused(true));
    }
}
