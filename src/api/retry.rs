//! Asking the pool for memory, and asking again: after queued work, or after the caller's handler.

use std::time::{Duration, Instant};

use crate::driver::Driver;
use crate::error::{Error, Failure};
use crate::inspect::{explain, name_largest_label};
use crate::meter::Action;
use crate::pool::{Core, Locked, Shared};
use crate::sync::{Counted, pause};

/// Makes an attempt under the pool's lock, and another after each job that it needs. It goes on for up to
/// `limit` while its memory is only pending.
pub(super) fn while_pending<D: Driver, R>(
    shared: &Counted<Shared<D>>,
    limit: Duration,
    mut attempt: impl FnMut(&mut Locked<D>) -> Result<R, Failure>,
) -> Result<R, Error> {
    let (mut started, mut round) = (None, 0);
    loop {
        let result = shared.locked_with_jobs(|pool| match attempt(pool) {
            Err(Failure::Paging) => None,
            result => Some(result.map_err(|failure| explain(shared, pool.state, failure))),
        });
        match result {
            Err(error)
                if error.is_pending()
                    && started.get_or_insert_with(Instant::now).elapsed() < limit =>
            {
                pause(round)
            }
            result => return result.map_err(|error| name_largest_label(shared, error)),
        }
        // An attempt takes the pool's lock, so go over to sleeping soon.
        round += 20;
    }
}

/// As `while_pending`, for `bytes` for a lane, until the handler gives up. It counts a failure.
pub(super) fn persist<D: Driver, R>(
    core: &Core<D>,
    bytes: u64,
    limit: Duration,
    mut attempt: impl FnMut(&mut Locked<D>) -> Result<R, Failure>,
) -> Result<R, Error> {
    let handler = || core.pool().config.handlers.upgrade()?.on_out_of_memory.clone();
    loop {
        match core.while_missing(bytes, || while_pending(core.pool(), limit, &mut attempt)) {
            Err(Error::OutOfMemory(figures))
                if handler().is_some_and(|handler| handler(&figures)) => {}
            Err(
                error @ (Error::OutOfMemory(_)
                | Error::Capacity { .. }
                | Error::NoAddresses { .. }
                | Error::Driver(_)),
            ) => {
                core.counters().count_failure();
                core.log(Action::Failure, 0, bytes);
                return Err(error);
            }
            result => return result,
        }
    }
}
