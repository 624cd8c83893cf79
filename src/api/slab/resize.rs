//! A slab that grows and shrinks.

use std::marker::PhantomData;
use std::sync::Arc;

use super::chunks::{Chunk, Chunks};
use super::ledger::Owner;
use super::{Resizable, Resizing, Slab, Storage, check_shape};
use crate::api::buffer::bytes_of;
use crate::api::retry::{Effort, error_of, persist};
use crate::driver::{Driver, Scope};
use crate::error::{Cause, Failure};
use crate::miss::{self, Miss};
use crate::order::fence_all_uses;
use crate::policy::chunk_bytes;
use crate::pool::Holdings;
use crate::stream::Fence;
use crate::sync::lock;
use crate::{Error, Lane, Plain};

/// One call of `reserve`, counted in [`Chunks::growers`].
struct Growing<'a>(&'a Resizing);

impl<'a> Growing<'a> {
    fn begin(resizing: &'a Resizing) -> Self {
        lock(&resizing.chunks).growers += 1;
        Self(resizing)
    }
}

impl Drop for Growing<'_> {
    fn drop(&mut self) {
        lock(&self.0.chunks).growers -= 1;
    }
}

impl<T: Plain, D: Driver> Slab<T, D, Resizable> {
    /// A slab with addresses for `max_blocks` blocks of `block_len` elements, and with no memory yet.
    /// [`reserve`](Self::reserve) and [`trim`](Self::trim) change how many blocks it has, under running kernels
    /// and captured graphs. Its address never changes, and neither does the place of a block.
    ///
    /// It gets and gives up memory in *chunks*. A chunk is one ordinary page of the pool, or 32 MiB if the pool
    /// can grow and the maximum is 1 GiB or more. Only a block that the caller holds is sure to have memory, so
    /// such a slab has no view as a whole.
    ///
    /// ```
    /// use cupool::{GIB, MIB, Pool, Slab, sim::Sim};
    ///
    /// let sim = Sim::new(GIB);
    /// let lane = Pool::builder(sim.clone()).build()?.lane(&sim.stream())?;
    /// let cache = Slab::<u8, _, _>::resizable(&lane, 512, 1 << 20)?;
    /// cache.reserve(100)?;
    /// let mut request = cache.take_batch(100).unwrap();
    /// request.truncate(10);
    /// cache.trim(0)?;
    /// assert_eq!((cache.blocks(), cache.free_blocks()), (10, 0));
    /// # Ok::<(), cupool::Error>(())
    /// ```
    ///
    /// # Errors
    /// Unless the pool is on `Backing::Virtual`, or is the child of a fixed pool that is.
    pub fn resizable(lane: &Lane<D>, max_blocks: u32, block_len: usize) -> Result<Self, Error> {
        check_shape(max_blocks as usize, if size_of::<T>() == 0 { 0 } else { block_len })?;
        let len = block_len.saturating_mul(max_blocks as usize);
        let (max_bytes, shared) = (bytes_of(len, size_of::<T>())?, lane.lane().core().pool());
        let chunk_bytes = chunk_bytes(max_bytes, shared.is_frozen(), shared.config.tuning)
            .min(shared.config.memory.family_bytes);
        let buffer = lane.alloc_sparse(len)?;
        let chunks = Chunks::new(max_blocks, max_bytes / u64::from(max_blocks), chunk_bytes);
        let (owner, resizing) = (Owner::withdrawn(max_blocks), Some(Resizing::new(chunks)));
        Ok(Self(Arc::new(Storage::new(buffer, block_len, owner, resizing)), PhantomData))
    }
}

impl<T, D: Driver> Slab<T, D, Resizable> {
    fn resizing(&self) -> &Resizing {
        self.0.resizing.as_ref().expect("the slab is resizable")
    }

    /// The most blocks that it can have. Each block's index is below this.
    pub fn max_blocks(&self) -> u32 {
        self.0.max_blocks()
    }

    /// The memory that it has now.
    pub fn allocated_bytes(&self) -> u64 {
        self.0.buffer.allocated_bytes()
    }

    /// Adds blocks, unless `free_blocks` are free already. New blocks have whatever values the memory held.
    ///
    /// It gets memory as an allocation does, from the pool's family too, and holds the pool's lock for one chunk
    /// at a time. Other threads go on taking and returning blocks. It does not wait for the GPU.
    ///
    /// # Errors
    /// Past its maximum, or out of memory. The blocks that it has added by then stay.
    pub fn reserve(&self, free_blocks: u32) -> Result<(), Error> {
        let extent = self.0.extent();
        extent.lane.pool().check_not_forked()?;
        self.replenish();
        let _growing = Growing::begin(self.resizing());
        let (mut lacking, blocks) = {
            let _no_trim = lock(&self.resizing().chunks);
            (free_blocks.saturating_sub(self.0.owner.free_blocks()), self.blocks())
        };
        if lacking > self.max_blocks() - blocks {
            return Err(Error::Invalid(
                "a resizable slab cannot pass the maximum that it was given",
            ));
        }
        let bytes_of = |blocks: u32| u64::from(blocks) * self.0.block_bytes();
        let all_bytes = bytes_of(blocks + lacking);
        while lacking > 0 {
            let added = persist(extent.lane.core(), bytes_of(lacking), &Effort::ONCE, |pool| {
                if all_bytes > pool.shared.budget_bytes() {
                    return Err(Failure::refused(all_bytes, Cause::Oversized));
                }
                self.add_chunk(&mut Miss::begin(pool)?)
            })?;
            lacking = added.map_or(0, |added| lacking.saturating_sub(added));
            if added == Some(0) {
                // A trim may have the chunks. This waits for it, now that the pool's lock is released.
                drop(lock(&self.resizing().chunks));
            }
        }
        Ok(())
    }

    /// Makes one more chunk live, unless all are. Returns the number of blocks that this has put into service,
    /// which is zero if another thread has the chunks.
    fn add_chunk(&self, miss: &mut Miss<D>) -> Result<Option<u32>, Failure> {
        let Some(mut chunks) = self.resizing().try_chunks() else { return Ok(Some(0)) };
        let extent = self.0.extent();
        let Some(chunk) = chunks.next_to_add() else { return Ok(None) };
        if chunks.states[chunk] == Chunk::Absent {
            miss::map_chunk(miss, extent.lane, extent.block, chunks.range(extent.address, chunk))?;
        }
        chunks.states[chunk] = Chunk::Live;
        // SAFETY: no block on a chunk is in service until that chunk is live.
        let added = unsafe { self.0.owner.admit(chunks.blocks_on(chunk)) };
        self.resizing().blocks.bump(added.into());
        Ok(Some(added))
    }

    /// Gives the pool the chunks in which every block is free, as far as `spare_blocks` stay free. Returns the bytes
    /// that the pool has got. It also sorts the free blocks, so that the lowest are taken first and the high chunks empty.
    ///
    /// It does not wait for the GPU. A chunk that queued work may still touch loses its blocks at once, and its memory
    /// in a later call. Under a stream that is never idle, call this regularly.
    ///
    /// The free blocks are off their list for the sort, which calls no driver. A [`take`](Self::take) on another
    /// thread then spins. If the sort takes some tens of milliseconds, the `take` gives up and finds no block.
    pub fn trim(&self, spare_blocks: u32) -> Result<u64, Error> {
        let shared = self.0.pool();
        shared.check_not_forked().and(shared.check_awake())?;
        self.replenish();
        self.withdraw(spare_blocks)?;
        let mut given_bytes = 0;
        while let Some(bytes) = self.unmap_one()? {
            given_bytes += bytes;
        }
        Ok(given_bytes)
    }

    /// Takes free chunks out of service, and puts a fence behind all work that may touch them.
    fn withdraw(&self, spare_blocks: u32) -> Result<(), Error> {
        let (extent, resizing, owner) = (self.0.extent(), self.resizing(), &self.0.owner);
        let _no_copy = lock(&resizing.copying);
        let chunks = &mut *lock(&resizing.chunks);
        resizing.while_sorting(|| {
            let free_blocks = owner.withdraw_free(|block| chunks.put_in_hand(block));
            let gone = chunks.drain(free_blocks.saturating_sub(spare_blocks));
            resizing.blocks.subtract(gone.into());
            // SAFETY: the blocks in hand are those that have just been withdrawn.
            unsafe { owner.admit(chunks.in_hand()) };
        });
        chunks.empty_hand();
        if chunks.states.contains(&Chunk::Draining(None)) {
            // A block is returned only when its work is queued, so this fence is behind all of that work.
            let fence = fence_all_uses(extent.lane, extent.block)?;
            let unfenced = chunks.states.iter_mut().filter(|it| **it == Chunk::Draining(None));
            unfenced.for_each(|chunk| *chunk = Chunk::Draining(fence));
        }
        let (shared, mut asked) = (extent.lane.pool(), Fence::PASSED);
        for chunk in &chunks.states {
            if let Chunk::Draining(Some(fence)) = *chunk
                && std::mem::replace(&mut asked, fence) != fence
            {
                shared.streams.progress(&Scope::enter(&shared.driver)?, fence)?;
            }
        }
        Ok(())
    }

    /// Unmaps one draining chunk whose fence has passed, and returns its size. That is zero if another thread has the chunks.
    fn unmap_one(&self) -> Result<Option<u64>, Error> {
        let (extent, chunks) = (self.0.extent(), &self.resizing().chunks);
        let shared = extent.lane.core().pool();
        let find = |chunks: &Chunks| {
            chunks.states.iter().enumerate().rev().find_map(|(chunk, state)| match *state {
                Chunk::Draining(Some(fence)) if shared.streams.has_passed(fence) => {
                    Some((chunk, fence))
                }
                _ => None,
            })
        };
        if find(&lock(chunks)).is_none() {
            return Ok(None);
        }
        let unmapped = shared.attempt(|pool| {
            pool.shared.check_awake()?;
            let Some(mut chunks) = self.resizing().try_chunks() else { return Ok(Some(0)) };
            let holdings = &mut Holdings::with_graphs(pool).0;
            let Some((chunk, fence)) = find(&chunks) else { return Ok(None) };
            let range = chunks.range(extent.address, chunk);
            miss::release_chunk(holdings, extent.lane, extent.block, &range)?;
            chunks.states[chunk] = Chunk::Absent;
            holdings.memory.unmap_chunk(holdings.fence_context(), &range, fence)?;
            Ok(Some(range.end - range.start))
        });
        unmapped.map_err(|failure| error_of(shared, failure))
    }
}
