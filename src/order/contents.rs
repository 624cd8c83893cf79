//! Ordering a use after the copies that bring a woken pool's contents back. See `stream/arrivals.rs`.

use std::ops::Range;

use super::ordering::Target;
use crate::block::{BlockId, Flags};
use crate::driver::{Capture, Driver, Scope};
use crate::error::Error;
use crate::pool::Shared;
use crate::stream::ALL_ADDRESSES;

/// The addresses whose copies a use of a block must wait for. Another thread may be resizing a slab, so a block
/// that can grow counts as having all addresses.
pub(super) fn addresses_of<D: Driver>(shared: &Shared<D>, block: BlockId) -> Range<u64> {
    match shared.blocks.uses(block).has(Flags::GROWABLE) {
        true => ALL_ADDRESSES,
        false => shared.blocks.record(block).range(),
    }
}

/// Puts a stream behind the copies to a block, if the pool's last wake has not been finished.
#[inline(always)]
pub(crate) fn await_block<D: Driver>(
    shared: &Shared<D>,
    block: BlockId,
    stream: &D::Stream,
) -> Result<(), Error> {
    match shared.streams.arrivals().is_pending() {
        true => await_contents(shared, &addresses_of(shared, block), stream),
        false => Ok(()),
    }
}

/// Puts a stream behind the copies to these addresses. A capture cannot wait for an event from outside, so for a
/// stream that is capturing the host waits for all the copies.
#[cold]
pub(crate) fn await_contents<D: Driver>(
    shared: &Shared<D>,
    addresses: &Range<u64>,
    stream: &D::Stream,
) -> Result<(), Error> {
    shared.check_not_forked()?;
    let (driver, arrivals, mut target) =
        (&shared.driver, shared.streams.arrivals(), Target::new(stream));
    if target.capture(driver)? != Capture::None {
        return arrivals.finish(&Scope::enter(driver)?, &ALL_ADDRESSES);
    }
    let wait =
        |event: &_| target.call(driver, |scope, stream| Ok(scope.wait_event(stream, event)?));
    arrivals.follow(addresses, wait).map(drop)
}
