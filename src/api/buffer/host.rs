//! A buffer that the host can use.

use std::ptr::{slice_from_raw_parts_mut, with_exposed_provenance_mut};

use super::{Buffer, Extent};
use crate::driver::{Addressable, Cuda, Driver};
use crate::pool::{give_to_host, lend_to_host, wait_for_host};
use crate::{Access, Error};

/// A buffer of pinned, managed or ordinary host memory. It has no `Deref`: the host's access is a
/// call that waits for the GPU's uses. A new one has none.
///
/// ```
/// let pool = cupool::Pool::host().budget(cupool::MIB).build()?;
/// let mut staging = pool.host_lane()?.alloc_host::<f32>(2)?;
/// staging.write()?.copy_from_slice(&[0.5, 2.0]);
/// assert_eq!(staging.read()?, [0.5, 2.0]);
/// # Ok::<(), cupool::Error>(())
/// ```
pub struct HostBuffer<T, D: Driver = Cuda>(Buffer<T, D>);

impl<T, D: Driver> HostBuffer<T, D> {
    /// The buffer's pool is visible to the host.
    pub(super) fn new(buffer: Buffer<T, D>) -> Self {
        Self(buffer)
    }

    pub(super) fn extent(&self) -> Extent<'_, T, D> {
        self.0.extent()
    }

    reading_methods!();
    writing_methods!();

    /// Makes it an ordinary buffer again.
    pub fn into_buffer(self) -> Buffer<T, D> {
        self.0
    }

    /// Blocks until queued writes have finished, and returns its address for the host to read. Be
    /// done with the address before the buffer is used elsewhere, by a graph's launch too.
    pub fn host_address(&self) -> Result<u64, Error> {
        self.wait(Access::Read)
    }

    /// As [`host_address`](Self::host_address), for writing: it waits for all queued uses.
    pub fn host_address_mut(&mut self) -> Result<u64, Error> {
        self.wait(Access::Write)
    }

    /// `read_with` and `write_with` by address, which is all that the simulated device has.
    #[doc(hidden)]
    pub fn lend<R>(&self, access: Access, work: impl FnOnce(u64) -> R) -> Result<R, Error> {
        let extent = self.extent();
        lend_to_host(extent.lane.pool(), extent.block, access, || work(extent.address))
    }

    fn wait(&self, access: Access) -> Result<u64, Error> {
        let extent = self.extent();
        wait_for_host(extent.lane.pool(), extent.block, access).map(|()| extent.address)
    }

    pub(super) fn elements(&self) -> *mut [T] {
        slice_from_raw_parts_mut(
            with_exposed_provenance_mut(self.extent().address as usize),
            self.len(),
        )
    }
}

impl<T: super::Plain, D: Addressable> HostBuffer<T, D> {
    /// Its elements, once queued writes have finished.
    ///
    /// # Errors
    /// If a graph writes it, since a launch needs no borrow: see [`read_with`](Self::read_with).
    pub fn read(&self) -> Result<&[T], Error> {
        give_to_host(self.extent().lane.pool(), self.extent().block, Access::Read)?;
        // SAFETY: the memory is the host's and aligned, any bits are a `T`, no write is queued, and
        // none can be while it is borrowed.
        Ok(unsafe { &*self.elements() })
    }

    /// Its elements, once all queued uses have finished.
    ///
    /// # Errors
    /// If a graph writes it, or a [`Graph`](crate::Graph) reads it: see [`write_with`](Self::write_with).
    pub fn write(&mut self) -> Result<&mut [T], Error> {
        give_to_host(self.extent().lane.pool(), self.extent().block, Access::Write)?;
        // SAFETY: as in `read`, and the borrow keeps out every other use.
        Ok(unsafe { &mut *self.elements() })
    }

    /// As [`read`](Self::read), for the length of a call. Meanwhile a [`Graph`](crate::Graph) that
    /// writes the buffer refuses to launch.
    ///
    /// # Errors
    /// If a graph that the pool does not own writes it.
    pub fn read_with<R>(&self, read: impl FnOnce(&[T]) -> R) -> Result<R, Error> {
        // SAFETY: as in `read`, and no graph writes it during the call.
        self.lend(Access::Read, |_| read(unsafe { &*self.elements() }))
    }

    /// As [`write`](Self::write), for the length of a call. Meanwhile a [`Graph`](crate::Graph) that
    /// uses the buffer refuses to launch.
    ///
    /// # Errors
    /// If a graph that the pool does not own writes it.
    pub fn write_with<R>(&mut self, write: impl FnOnce(&mut [T]) -> R) -> Result<R, Error> {
        // SAFETY: as in `write`, and no graph writes it during the call.
        self.lend(Access::Write, |_| write(unsafe { &mut *self.elements() }))
    }
}

readable!(['a, T, D: Driver] HostBuffer<T, D>);
