//! What a miss can still do once an attempt has failed. Each remedy costs too much to try beforehand.

use std::mem::take;

use super::context::{Miss, Search};
use crate::backing::Supply;
use crate::driver::Driver;
use crate::error::{Cause, Error, Failure, Refusal, Table};
use crate::gather::Recipient;
use crate::lane::Heaps;
use crate::policy::{Reach, Request};
use crate::pool::Holdings;
use crate::stream::Progress;

/// The remedies that a search has left.
#[derive(Clone, Copy)]
pub(super) struct Remedies {
    /// Unmap the idle views, for their addresses and their entries.
    retire_views: bool,
    /// Take back the spare records of all lanes.
    gather_records: bool,
    /// Wait for the whole device, where no event can tell that work has finished.
    wait_for_device: bool,
}

impl Remedies {
    pub(super) const ALL: Self =
        Self { retire_views: true, gather_records: true, wait_for_device: true };
    /// For a request that has another way to be served.
    pub(super) const NO_WAIT: Self = Self { wait_for_device: false, ..Self::ALL };
    /// For an optional request, whose failure costs the caller nothing.
    pub(super) const NONE: Self =
        Self { retire_views: false, gather_records: false, wait_for_device: false };

    /// Applies the first remedy that suits the failure, and readies the search for another attempt.
    /// With no such remedy, the result is the failure to report.
    pub(super) fn apply<'a, D: Driver>(
        &mut self,
        miss: &mut Miss<'a, D>,
        search: &mut Search<'a, D>,
        mut failure: Failure,
    ) -> Result<(), Failure> {
        let (shared, request) = (miss.holdings.shared, search.request);
        let lacks_a_view = matches!(
            failure,
            Failure::Full(Table::Views) | Failure::Error(Error::NoAddresses { .. })
        );
        if lacks_a_view {
            let (context, memory) = (miss.holdings.fence_context(), &mut *miss.holdings.memory);
            if memory.views().has_spare() && take(&mut self.retire_views) {
                memory.views_mut().retire_idle(0);
                return Ok(memory.release_due(context, usize::MAX)?);
            } else if request.spares_growth && !request.reach.is_exhaustive() {
                // The view was only a way to avoid growth, and the budget has room.
                search.request = Request { spares_growth: false, ..request };
                return Ok(());
            } else if memory.views().retired_count() > 0 {
                failure = Failure::refused(request.bytes, Cause::Unfinished(request.bytes));
            }
        }
        // The remedies below are slow, so any paused lanes go on first.
        search.rivals.resume();
        let is_cured = match failure {
            Failure::Full(Table::Blocks) => take(&mut self.gather_records),
            Failure::Refused(Refusal { cause: Cause::Unfinished(_), .. }) => {
                take(&mut self.wait_for_device)
                    && !miss.holdings.memory.is_ready_only()
                    && wait_for_device(&mut miss.holdings, search)?
            }
            _ => false,
        };
        if !is_cured {
            return Err(failure);
        }
        miss.reclaimer.reclaim_all(&mut miss.holdings)?;
        if let Failure::Full(_) = failure {
            shared.cores().iter().for_each(|core| core.edit(Heaps::return_spares));
        }
        (search.request, search.failed_plans) = (search.first, 0);
        Ok(())
    }
}

/// Waits for the whole device, if the memory is behind a stream that can have no event. That is the
/// asker's own stream while it is being captured, or a stream that was destroyed with no last event.
/// Says whether it has waited.
fn wait_for_device<D: Driver>(
    holdings: &mut Holdings<D>,
    search: &Search<D>,
) -> Result<bool, Error> {
    let ((scope, streams), Recipient { lane, stream, queue, .. }) =
        (holdings.fence_context(), search.asker);
    let is_stream_ordered = holdings.shared.config.memory.traits.is_stream_ordered;
    // A stream may usually reuse its own freed memory while work on it is queued, and then needs no wait.
    // It may not if the host can touch the memory, or if the memory must go back to the driver.
    let needs_it_idle = stream.is_none()
        || search.first.reach == Reach::Idle
        || (holdings.memory.supply() == Supply::Segments && !is_stream_ordered);
    let capturing =
        lane.filter(|_| needs_it_idle && queue.is_none()).map(|it| holdings.lanes.stream(it));
    let Some(own) = capturing else { return streams.wait_for_lost(scope) };
    if streams.progress(scope, streams.fence(own))? != Progress::Unfenceable {
        return streams.wait_for_lost(scope);
    }
    // The capture cannot end while its caller waits for memory. A heap's free blocks get a new fence
    // at each look, which this wait would not cover, so they become unowned first and keep one fence.
    for position in holdings.lanes.positions() {
        let lane = holdings.lanes.ordinary()[position];
        if holdings.lanes.stream(lane) == own && holdings.lanes.reservation_bytes(lane) == 0 {
            holdings.strip(lane);
        }
    }
    streams.wait_for_device(scope).map(|()| true)
}
