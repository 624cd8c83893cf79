//! Reclaiming without the pool's lock.

use crate::driver::{Driver, Scope};
use crate::lane::Batch;
use crate::pool::Lane;

/// What a lane does for itself, with no pool's lock: it fences its newest freed blocks, and frees
/// those whose work has finished. It does bounded work and waits for nobody. What it must skip, or
/// fails at, is left for a later call or a miss.
pub(crate) fn reclaim_own<D: Driver>(lane: Lane<D>) -> Batch {
    let (shared, mut batch) = (lane.core().pool(), Batch::default());
    let try_heaps = || lane.try_heaps().filter(|heaps| !lane.is_being_served(heaps));
    let Some(mut heaps) = try_heaps().filter(|_| shared.check_not_forked().is_ok()) else {
        return batch;
    };
    let awaited = lane.fence(&mut heaps, &shared.streams, &mut batch);
    drop(heaps);
    if !shared.streams.unfinished(awaited.streams, awaited.tick).is_empty() {
        _ = Scope::enter(&shared.driver).and_then(|scope| shared.streams.try_poll(&scope, awaited));
    }
    if let Some(mut heaps) = try_heaps() {
        // A block may go from a list that a search has yet to read to one that it has read.
        heaps.quarantine_mut().count_own_round();
        lane.free_finished(&mut heaps, &shared.streams);
        lane.resume(heaps);
    }
    batch
}
