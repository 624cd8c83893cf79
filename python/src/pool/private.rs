//! PyTorch's calls on private pools.

use std::sync::Arc;

use cupool_capi::Result;

use super::FrameworkPool;
use crate::blocks::raw;
use crate::checkpoint::{self, Checkpoint};
use crate::device::Device;
use crate::private::{Lender, PrivateId, PrivatePool, Source};
use crate::routes::Filter;
use crate::segments;

impl<D: Device> FrameworkPool<D> {
    /// Adds a use to a private pool. If that makes the pool, its segments will come from `source`,
    /// or with none from where a graph's do.
    pub fn retain_private(&self, id: PrivateId, source: Option<Arc<dyn Source>>) -> Result {
        let callers = source.map(|source| Lender { source, is_budgeted: false });
        segments::retain(&mut *self.lock()?, id, callers.as_ref().or(self.cuda_malloc.as_ref()));
        Ok(())
    }

    /// Ends a use. Once it has none, a private pool loses its free segments at the next trim or shortage.
    pub fn release_private(&self, id: PrivateId) -> Result {
        self.with_private(id, |pool| pool.uses = pool.uses.saturating_sub(1))
    }

    /// How many uses a private pool has.
    pub fn private_uses(&self, id: PrivateId) -> Result<u32> {
        self.with_private(id, |pool| pool.uses)
    }

    fn with_private<T>(
        &self,
        id: PrivateId,
        action: impl FnOnce(&mut PrivatePool<D>) -> T,
    ) -> Result<T> {
        segments::find(&mut *self.lock()?, id).map(action)
    }

    /// Lets other allocations have a private pool's free memory when there is no other, or stops that.
    pub fn set_last_resort(&self, id: PrivateId, is_last_resort: bool) -> Result {
        self.with_private(id, |pool| pool.is_last_resort = is_last_resort)
    }

    /// Has each later block of a private pool take a whole segment.
    pub fn forbid_splits(&self, id: PrivateId) -> Result {
        self.with_private(id, |pool| pool.never_splits = true)
    }

    /// Adds a use to a private pool, and sends it the allocations that `filter` accepts.
    ///
    /// # Safety
    /// `stream` is the caller's current one, and is alive during the call.
    pub unsafe fn begin_route(&self, id: PrivateId, filter: Filter, stream: u64) -> Result {
        let blocks = &mut *self.lock()?;
        // SAFETY: the caller's promise.
        let met = unsafe { blocks.prepare(raw(stream))? };
        segments::retain(blocks, id, self.cuda_malloc.as_ref());
        blocks.routes.begin(id, filter, stream, met.capture());
        Ok(())
    }

    /// Ends a route. Its use stays.
    pub fn end_route(&self, id: PrivateId) -> Result {
        self.lock()?.routes.end(id)
    }

    /// Notes which blocks of a private pool are live.
    pub fn checkpoint(&self, id: PrivateId) -> Result<Checkpoint> {
        checkpoint::take(&mut *self.lock()?, id)
    }
}
