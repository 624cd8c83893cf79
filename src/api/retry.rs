//! Asking the pool for memory, and asking again: after its family has helped, after queued work, or after
//! the caller's handler.

use std::time::{Duration, Instant};

use crate::backing::Manner;
use crate::driver::Driver;
use crate::error::{Error, Failure, Limit};
use crate::family::Shortage;
use crate::inspect::{explain, name_largest_label};
use crate::meter::Action;
use crate::pool::{Core, Locked, Shared};
use crate::sync::{Counted, pause};

/// How long a child's build, wake or change of size waits for work on the family's freed memory.
pub(super) const FAMILY_PATIENCE: Duration = Duration::from_secs(10);

/// How hard a request tries.
pub(super) struct Effort<'a, D: Driver> {
    /// How long it goes on while its memory is only pending.
    pub(super) patience: Duration,
    pub(super) manner: Manner,
    /// For these two, see [`Shortage`].
    pub(super) beneficiary: Option<&'a Counted<Shared<D>>>,
    pub(super) donor: Option<&'a Counted<Shared<D>>>,
}

impl<'a, D: Driver> Effort<'a, D> {
    pub(super) const ONCE: Self =
        Self { patience: Duration::ZERO, manner: Manner::Usual, beneficiary: None, donor: None };

    /// For a request that a parent makes in order to give a child its floor.
    pub(super) fn for_child(child: &'a Counted<Shared<D>>) -> Self {
        Self { patience: FAMILY_PATIENCE, beneficiary: Some(child), ..Self::ONCE }
    }
}

/// Repeats `attempt` for up to `patience`, while its memory is only pending.
pub(super) fn while_pending<R>(
    patience: Duration,
    mut attempt: impl FnMut() -> Result<R, Error>,
) -> Result<R, Error> {
    let (mut started, mut round) = (None, 0);
    loop {
        match attempt() {
            Err(error)
                if error.is_pending()
                    && started.get_or_insert_with(Instant::now).elapsed() < patience =>
            {
                pause(round)
            }
            result => return result,
        }
        // An attempt takes the pool's lock, so go over to sleeping soon.
        round += 20;
    }
}

/// Makes an error of a failure that came from outside the pool's lock.
pub(super) fn error_of<D: Driver>(shared: &Shared<D>, failure: Failure) -> Error {
    match failure {
        Failure::Error(error) => error,
        _ => shared.with_state(|state| explain(shared, state, failure)).unwrap_or_else(|it| it),
    }
}

/// Makes an attempt under the pool's lock, and another after each job that it needs, and after each time that
/// the pool's family has found it more memory.
pub(super) fn request<D: Driver, R>(
    shared: &Counted<Shared<D>>,
    effort: &Effort<D>,
    mut attempt: impl FnMut(&mut Locked<D>) -> Result<R, Failure>,
) -> Result<R, Error> {
    let with_family = || {
        let mut shortage = Shortage::new(shared, effort.beneficiary, effort.donor, effort.manner);
        loop {
            let mut refusal = None;
            let result = shared.attempt(|pool| {
                pool.state.memory.set_manner(shortage.manner());
                let failure = match attempt(pool) {
                    Err(failure) if !matches!(failure, Failure::Paging) => failure,
                    result => return result,
                };
                if let Failure::Refused(refused) = failure
                    && (pool.state.share().is_some() || pool.state.children.excess_bytes() > 0)
                {
                    refusal = Some(refused);
                }
                // The error's figures are read under the same hold of the lock as the attempt that failed.
                Err(explain(shared, pool.state, failure).into())
            });
            let error = match result {
                Ok(value) => return Ok(value),
                Err(failure) => error_of(shared, failure),
            };
            let has_helped = refusal.map_or(Ok(false), |it| shortage.relieve(it));
            if !has_helped.map_err(|it| error_of(shared, it))? {
                return Err(blame(shared, error, &shortage));
            }
        }
    };
    while_pending(effort.patience, with_family).map_err(|error| name_largest_label(shared, error))
}

/// Corrects the limit in a pool's own error, with what its family has found.
fn blame<D: Driver>(shared: &Shared<D>, mut error: Error, shortage: &Shortage<D>) -> Error {
    if let Error::OutOfMemory(figures) = &mut error {
        let used_bytes =
            figures.requested_bytes.saturating_add(figures.live_bytes + figures.graph_bytes);
        let could_grow = !shared.is_frozen() && used_bytes <= figures.budget_bytes;
        figures.limit = match shortage.limit().filter(|_| figures.limit != Limit::Pending) {
            _ if shortage.manner() == Manner::Ready && could_grow => Limit::NotReady,
            limit => limit.unwrap_or(figures.limit),
        };
    }
    error
}

/// As `request`, for `bytes` for a lane, until the handler gives up. It counts a failure.
pub(super) fn persist<D: Driver, R>(
    core: &Core<D>,
    bytes: u64,
    effort: &Effort<D>,
    mut attempt: impl FnMut(&mut Locked<D>) -> Result<R, Failure>,
) -> Result<R, Error> {
    let handler = || core.pool().config.owner.upgrade()?.handlers.on_out_of_memory.clone();
    loop {
        match core.while_missing(bytes, || request(core.pool(), effort, &mut attempt)) {
            Err(Error::OutOfMemory(figures))
                if figures.limit != Limit::NotReady
                    && handler().is_some_and(|handler| handler(&figures)) => {}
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
