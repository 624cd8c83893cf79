//! Waking a pool.

use std::ops::Range;

use crate::api::Pool;
use crate::api::retry::{Effort, FAMILY_PATIENCE, request};
use crate::driver::Driver;
use crate::error::Error;
use crate::family::{self, Portion};
use crate::order::await_contents;
use crate::pool::Handle;
use crate::sleep::{Change, Eviction, Load, finish_wake, settle};

/// A wake whose copies may still be running. Dropping it blocks until they have finished.
///
/// The pool is awake meanwhile. Work on a buffer waits on the GPU for that buffer's contents alone, so a model's
/// first layers run while its last ones load. The launch of a [`Graph`](crate::Graph), and a use of a growable buffer or
/// a resizable slab, waits for all the contents.
///
/// The pool cannot see work on an address that was taken before the sleep. Take the address again, or call
/// [`order`](Self::order), before you queue such work.
pub struct Waking<D: Driver = crate::Cuda>(pub(super) Handle<D>);

impl<D: Driver> Waking<D> {
    /// Makes `stream` wait on the GPU for the contents at these addresses.
    pub fn order(&self, addresses: Range<u64>, stream: &D::Stream) -> Result<(), Error> {
        await_contents(&self.0, &addresses, stream)
    }

    /// Blocks until all the contents are back, as a drop does, and reports an error of the driver.
    pub fn finish(self) -> Result<(), Error> {
        finish_wake(&self.0)
    }
}

impl<D: Driver> Drop for Waking<D> {
    fn drop(&mut self) {
        _ = finish_wake(&self.0);
    }
}

impl<D: Driver> std::fmt::Debug for Waking<D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Waking").field(&self.0.config.name).finish()
    }
}

/// Dropping it corrects the share of a pool that is still asleep, even if one of the caller's handlers has panicked.
struct Wake<'a, D: Driver>(Change<'a, D>);

impl<D: Driver> Drop for Wake<'_, D> {
    fn drop(&mut self) {
        _ = settle(&[&self.0]);
    }
}

/// Gets a waking child its share back, with the help of its whole family. In a switch, `donor` is the sibling that
/// is falling asleep, and the number of bytes that this sibling can hand over later.
pub(super) fn regain<D: Driver>(
    pool: &Handle<D>,
    donor: Option<(&Handle<D>, u64)>,
) -> Result<(), Error> {
    let (donor, left_bytes) = donor.map_or((None, 0), |(pool, bytes)| (Some(&**pool), bytes));
    pool.share()?.map_or(Ok(()), |share| {
        request(&share.parent, &Effort { donor, ..Effort::for_child(pool) }, |parent| {
            family::regain_share(parent, pool, Portion::AllBut(left_bytes))
        })
    })
}

/// Maps and fills the pages of a pool that has its share. In a switch, `eviction` makes room for each step.
pub(super) fn refill<D: Driver>(
    change: &mut Change<D>,
    mut eviction: Option<Eviction<D>>,
    may_return_early: bool,
) -> Result<(), Error> {
    let (pool, donor) = (change.pool(), eviction.as_ref().map(|it| &**it.pool()));
    let effort = Effort { patience: FAMILY_PATIENCE, donor, ..Effort::ONCE };
    let (mut load, steps) = Load::new(change, may_return_early)?;
    for step in &steps {
        eviction.as_mut().map_or(Ok(()), |it| it.supply(pool, step))?;
        request(pool, &effort, |pool| Load::restore(pool.scope, &mut pool.state.memory, step))?;
        load.queue(step)?;
    }
    eviction.as_mut().map_or(Ok(()), Eviction::release_rest)?;
    load.end()
}

impl<D: Driver> Pool<D> {
    /// Maps new pages at a sleeping pool's addresses, and fills them. It blocks until that is done. A pool that is
    /// awake stays so.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`] if the device or the family has no room, and [`Error::Asleep`] if
    /// the pool's parent is. After any error the pool is still asleep, has lost nothing, and can be woken later.
    pub fn wake(&self) -> Result<(), Error> {
        self.wake_with(false).and_then(|()| finish_wake(&self.handle))
    }

    /// As [`wake`](Self::wake), but returns as soon as the copies are queued. Keep the result while you queue the
    /// first work. In a checking mode, or while a graph that you captured yourself uses the pool, this blocks
    /// as `wake` does.
    pub fn begin_wake(&self) -> Result<Waking<D>, Error> {
        self.wake_with(true).map(|()| Waking(self.handle.clone()))
    }

    fn wake_with(&self, may_return_early: bool) -> Result<(), Error> {
        let Some(mut wake) = Change::of_sleeper(&self.handle)?.map(Wake) else { return Ok(()) };
        regain(&self.handle, None)
            .and_then(|()| refill(&mut wake.0, None, may_return_early))
            .inspect_err(|_| _ = Eviction::undo_wake(&mut wake.0))
    }
}
