//! Opening and closing a lane, and letting go of a stream.

use std::sync::Arc;

use crate::driver::{Driver, Place, RawStream, StreamRef};
use crate::error::Error;
use crate::lane::{LaneId, PoolOfLanes};
use crate::pool::{Core, Locked, Open, Role, Shared};
use crate::reclaim::Reclaimer;
use crate::sync::{Counted, Table};

pub(crate) fn open_lane<D: Driver>(
    pool: &mut Locked<D>,
    stream: &Arc<D::Stream>,
) -> Result<Open<D>, Error> {
    let (shared, capacity) = (pool.shared, pool.shared.config.capacities.lanes);
    if shared.cores().is_empty() {
        pool.state.reserve_for_lanes(&shared.config)?;
    }
    let (mut holdings, mut reclaimer) = Reclaimer::of(pool);
    let handle = StreamRef::local(&shared.driver, stream)?.raw();
    if holdings.lanes.open_lanes().count() >= capacity as usize {
        return Err(Error::Capacity { setting: "lanes", capacity });
    }
    reclaimer.tidy_up(&mut holdings)?;
    let id = shared.streams.open(holdings.scope, stream)?;
    let core = shared.core(holdings.find_or_occupy(Role::Closed, stream, id)?);
    shared.restart_peaks(core);
    // Dropping this takes the pool's lock, so nothing that can fail may follow.
    let open = Open::new(core).expect("only a lane with that role is open");
    holdings.lanes.open(core.id());
    core.set_loading(shared.streams.arrivals().is_pending());
    // The per-thread stream's handle names another queue on each thread.
    core.set_home(
        Some(handle)
            .filter(|&it| it != RawStream::PER_THREAD && shared.config.reuses_in_stream_order()),
    );
    if shared.needs_slow_path() {
        core.enter_slow_path();
    }
    Ok(open)
}

/// Records the last fence of a stream that its owner is about to destroy.
pub(crate) fn forget_stream<D: Driver>(
    pool: &mut Locked<D>,
    stream: &D::Stream,
) -> Result<(), Error> {
    let (shared, (handle, place)) = (pool.shared, pool.shared.driver.locate(stream));
    let found =
        shared.streams.find(handle).filter(|_| place == Place::Here && handle != RawStream::LEGACY);
    let Some(stream) = found else { return Ok(()) };
    if !shared.streams.retire(pool.scope, stream, true)? {
        return Err(Error::Capturing);
    }
    pool.state.lanes.on_stream(stream).for_each(|lane| shared.core(lane).set_home(None));
    Ok(())
}

impl<D: Driver> PoolOfLanes<D> for Shared<D> {
    fn lanes(&self) -> &Table<Core<D>> {
        &self.cores
    }

    #[inline]
    fn is_forked(&self) -> bool {
        self.check_not_forked().is_err()
    }

    fn lane_closed(this: &Counted<Self>, lane: LaneId) {
        // This step needs no driver, so it cannot fail. What the next cannot do, a later miss does.
        _ = this.with_state(|state| state.lanes.close(lane));
        _ = this.locked(|pool| {
            let (mut holdings, mut reclaimer) = Reclaimer::of(pool);
            reclaimer.tidy_up(&mut holdings)
        });
    }
}
