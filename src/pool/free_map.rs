//! Making the map of the free memory that a recipient may have. This only looks.

use super::lane_table::LaneTable;
use super::lanes::fence_behind;
use super::reclaim::{collect_all, fences_of, settle};
use super::{Config, Lane, Locked, Role, State};
use crate::block::{ALIGN, Flags};
use crate::driver::{Driver, Scope, StreamRef};
use crate::error::Error;
use crate::lane::{Class, LaneId};
use crate::policy::{Reach, Source};
use crate::stream::{Fence, Progress, StreamId};

/// Who memory is being found for.
#[derive(Clone, Copy, Default)]
pub(super) struct Recipient<'a> {
    pub(super) lane: Option<LaneId>,
    /// The lane's heap that will get it, if one will.
    pub(super) class: Option<Class>,
    /// Work on this stream need not be waited for.
    pub(super) stream: Option<StreamId>,
    /// Where waits can be queued for it. It has none while its stream is capturing.
    pub(super) queue: Option<StreamRef<'a>>,
}

impl<'a> Recipient<'a> {
    /// The driver, or another pool. Either needs all work to have finished.
    pub(super) const OUTSIDER: Self = Self { lane: None, class: None, stream: None, queue: None };

    /// A lane, whose stream another thread may be capturing.
    pub(super) fn of<D: Driver>(scope: &Scope<D>, lane: Lane<'a, D>) -> Result<Self, Error> {
        let (shared, stream) = (lane.core().pool(), lane.stream_id());
        let queue = shared.streams.queue(&shared.driver, stream, lane.stream())?;
        Ok(Self {
            lane: Some(lane.id()),
            class: None,
            stream: shared.config.reuses_in_stream_order().then_some(stream),
            queue: (!scope.is_capturing(queue)?).then_some(queue),
        })
    }

    /// Whether its stream may be made to wait for another.
    pub(super) fn can_wait(&self, config: &Config) -> bool {
        self.queue.is_some() && self.stream.is_some() && config.may_steal
    }

    /// Whether what it takes from `lane` stays in that lane's heaps, and so in its reservation.
    pub(super) fn is_heap_of(&self, lane: LaneId) -> bool {
        self.lane == Some(lane) && self.class.is_some()
    }

    /// Whether it may have memory of a lane, from any heap but the one that it is for.
    pub(super) fn may_take_from(&self, config: &Config, lanes: &LaneTable, lane: LaneId) -> bool {
        // A capture's scratch lane is still the same stream.
        let is_same = |own| {
            own == lane
                || (lanes.role(own) != Some(Role::Open) && lanes.stream(own) == lanes.stream(lane))
        };
        match lanes.role(lane) {
            None | Some(Role::Scratch(_)) => false,
            Some(Role::Closed) => true,
            Some(Role::Open) => config.may_steal || self.lane.is_none_or(is_same),
        }
    }
}

/// Fills the pool's map.
pub(super) fn fill<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    reach: Reach,
) -> Result<(), Error> {
    let recipient = if reach == Reach::Idle { &Recipient::OUTSIDER } else { &recipient };
    if reach != Reach::Near {
        collect_all(pool.shared, pool.state, reach.is_exhaustive());
        settle(pool)?;
    }
    pool.state.map.clear();
    add_unowned(pool, recipient, reach)?;
    for lane in pool.state.lanes.ids() {
        add_lane(pool, recipient, reach, lane)?;
    }
    if reach.is_exhaustive() {
        add_quarantine(pool, recipient, reach)?;
    }
    pool.state.map.finish(|address| pool.state.memory.pages().joins(address));
    Ok(())
}

/// Whether memory behind this fence is within reach.
fn is_usable<D: Driver>(
    pool: &Locked<D>,
    recipient: &Recipient,
    reach: Reach,
    fence: Fence,
) -> Result<bool, Error> {
    Ok(Some(fence.stream) == recipient.stream
        || match pool.shared.streams.progress(pool.scope, fence)? {
            Progress::Finished => true,
            Progress::Queued => reach == Reach::Busy,
            Progress::Unfenceable => false,
        })
}

fn add_unowned<D: Driver>(
    pool: &mut Locked<D>,
    recipient: &Recipient,
    reach: Reach,
) -> Result<(), Error> {
    pool.state.memory.poll(pool.scope, &pool.shared.streams, recipient.stream)?;
    for position in 0..pool.state.memory.unowned().runs().len() {
        let (run, first) =
            (pool.state.memory.unowned().runs()[position], pool.state.map.pieces().len());
        pool.state.map.add(run.start..run.end, Source::Unowned);
        // The fences have just been asked about, so only a wait can bring the rest within reach.
        let needs_wait = run.fence != Fence::PASSED && Some(run.fence.stream) != recipient.stream;
        if needs_wait && !(reach == Reach::Busy && is_usable(pool, recipient, reach, run.fence)?) {
            pool.state.map.withdraw_from(first);
        }
    }
    Ok(())
}

fn add_lane<D: Driver>(
    pool: &mut Locked<D>,
    recipient: &Recipient,
    reach: Reach,
    lane: LaneId,
) -> Result<(), Error> {
    let (config, core) = (&pool.shared.config, pool.shared.core(lane));
    let State { lanes, map, memory, .. } = &mut *pool.state;
    let is_same_lane = recipient.lane == Some(lane);
    let may_take = reach != Reach::Near && recipient.may_take_from(config, lanes, lane);
    let heaps = match () {
        () if !is_same_lane && !may_take => None,
        () if is_same_lane || reach.is_exhaustive() => Some(core.heaps()),
        () => core.try_heaps(),
    };
    let Some(heaps) = heaps else { return Ok(()) };
    let mut spare_bytes =
        if recipient.is_heap_of(lane) { u64::MAX } else { lanes.spare_bytes(lane) };
    if reach == Reach::Surplus && !is_same_lane {
        spare_bytes = spare_bytes.saturating_sub(lanes.history(lane).kept_bytes());
    }
    let stays_apart = is_same_lane
        && reach.keeps_heaps_apart(heaps.heap(Class::Small).owned_bytes(), memory.budget());
    let (least_bytes, first) = (reach.least_bytes(config.sizes), map.pieces().len());
    for class in Class::BOTH {
        let blocks = heaps.heap(class).free_blocks(least_bytes);
        if is_same_lane && recipient.class == Some(class) {
            blocks.for_each(|(block, range)| map.add(range, Source::Own(block)));
        } else if may_take && !stays_apart {
            for (block, range) in blocks {
                let bytes = (range.end - range.start).min(spare_bytes / ALIGN * ALIGN);
                if bytes >= least_bytes {
                    map.add(
                        range.end - bytes..range.end,
                        Source::Heap { lane, class, block, is_same_lane },
                    );
                    spare_bytes -= bytes;
                }
            }
        }
    }
    drop(heaps);
    if !is_same_lane && map.pieces().len() > first {
        let fence = fence_behind(pool.shared, lanes.stream(lane));
        if !is_usable(pool, recipient, reach, fence)? {
            pool.state.map.withdraw_from(first);
        }
    }
    Ok(())
}

fn add_quarantine<D: Driver>(
    pool: &mut Locked<D>,
    recipient: &Recipient,
    reach: Reach,
) -> Result<(), Error> {
    let shared = pool.shared;
    for position in pool.state.quarantine.positions() {
        let (entry, lanes) = (pool.state.quarantine.at(position), &pool.state.lanes);
        let uses = shared.blocks.uses(entry.block);
        if uses.has_graphs() || !recipient.may_take_from(&shared.config, lanes, entry.lane) {
            continue;
        }
        // Such blocks of a lane with a reservation go only to that lane: together they could eat into it.
        let is_reserved =
            !recipient.is_heap_of(entry.lane) && lanes.reservation_bytes(entry.lane) > 0;
        let mut is_within_reach =
            reach == Reach::Busy && !uses.has(Flags::DEDICATED) && !is_reserved;
        for fence in fences_of(shared, entry) {
            is_within_reach = is_within_reach && is_usable(pool, recipient, reach, fence)?;
        }
        let first = pool.state.map.pieces().len();
        pool.state
            .map
            .add(shared.blocks.record(entry.block).range(), Source::Quarantine(entry.block));
        if !is_within_reach {
            pool.state.map.withdraw_from(first);
        }
    }
    Ok(())
}
