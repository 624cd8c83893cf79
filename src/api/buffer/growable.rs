//! A buffer that grows in place.

use super::plain::bytes_of;
use super::{Buffer, Extent};
use crate::Error;
use crate::api::retry::{Effort, persist};
use crate::driver::{Cuda, Driver};
use crate::miss::{self, Miss};

/// A buffer that can grow to a maximum, keeping its address and contents. It comes from
/// [`Lane::alloc_growable`](crate::Lane::alloc_growable).
///
/// ```
/// let pool = cupool::Pool::host().budget(64 * cupool::MIB).build()?;
/// let lane = pool.host_lane()?;
/// let mut cache = lane.alloc_growable::<u32>(2, 1 << 22)?;
/// cache.upload(lane.stream(), &[1, 2])?;
/// cache.grow_to(1 << 20)?;
/// assert_eq!(cache.slice(..2)?.to_vec(lane.stream())?, [1, 2]);
/// # Ok::<(), cupool::Error>(())
/// ```
pub struct Growable<T, D: Driver = Cuda> {
    buffer: Buffer<T, D>,
    max_len: usize,
}

impl<T, D: Driver> Growable<T, D> {
    /// The block is growable, and any bits make a valid `T`.
    pub(crate) fn new(buffer: Buffer<T, D>, max_len: usize) -> Self {
        Self { buffer, max_len }
    }

    pub(super) fn extent(&self) -> Extent<'_, T, D> {
        self.buffer.extent()
    }

    pub(super) fn extent_mut(&mut self) -> Extent<'_, T, D> {
        self.extent()
    }

    reading_methods!('_);
    writing_methods!();

    /// The most elements that it can grow to.
    pub fn max_len(&self) -> usize {
        self.max_len
    }

    /// The size of the pages that it has.
    pub fn allocated_bytes(&self) -> u64 {
        self.buffer.allocated_bytes()
    }

    /// Lengthens it to `len`, unless it is that long already. The new elements have whatever values
    /// the memory held. It takes the pool's lock, and does not wait for the GPU. Like an allocation
    /// it may queue a wait on its lane's stream, so no other thread may begin a capture there.
    ///
    /// # Errors
    /// Past its maximum, or out of memory. It is then unchanged.
    pub fn grow_to(&mut self, len: usize) -> Result<(), Error> {
        if len > self.max_len {
            return Err(Error::Invalid(
                "a growable buffer cannot pass the maximum that it was given",
            ));
        }
        if len > self.len() {
            let bytes = bytes_of(len, size_of::<T>())?;
            self.buffer.block.with_block(|lane, block| {
                persist(lane.core(), bytes, &Effort::ONCE, |pool| {
                    miss::grow(&mut Miss::of(pool), lane, block, bytes)
                })
            })?;
            self.buffer.len = len;
        }
        Ok(())
    }

    /// Ends its growth.
    pub fn into_buffer(self) -> Buffer<T, D> {
        self.buffer
    }
}

readable!(['a, T, D: Driver] Growable<T, D>);
