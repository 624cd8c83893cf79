//! A buffer that the host can use.

use std::ptr::{slice_from_raw_parts_mut, with_exposed_provenance_mut};
use std::sync::OnceLock;

use super::mirror::Mirror;
use super::{Buffer, Extent, Plain};
use crate::driver::{Addressable, Cuda, Driver};
use crate::order::{give_to_host, lend_to_host, try_give_to_host, wait_for_host};
use crate::{Access, Error};

/// A buffer of pinned, managed or ordinary host memory. It has no `Deref`: the host's access is a
/// call that waits for the GPU's uses. A new one has none.
///
/// A forked child does not inherit pinned memory. There, asking for a slice or an address of a GPU's
/// memory gives [`Error::Forked`], and using one from before the fork is a fault.
///
/// ```
/// let pool = cupool::Pool::host().budget(cupool::MIB).build()?;
/// let mut staging = pool.host_lane()?.alloc_host::<f32>(2)?;
/// staging.write()?.copy_from_slice(&[0.5, 2.0]);
/// assert_eq!(staging.read()?, [0.5, 2.0]);
/// # Ok::<(), cupool::Error>(())
/// ```
pub struct HostBuffer<T, D: Driver = Cuda> {
    buffer: Buffer<T, D>,
    /// On the simulated device, what `read` and `write` lend in place of the memory.
    mirror: OnceLock<Box<Mirror<T>>>,
}

impl<T, D: Driver> HostBuffer<T, D> {
    /// The buffer's pool is visible to the host.
    pub(super) fn new(buffer: Buffer<T, D>) -> Self {
        Self { buffer, mirror: OnceLock::new() }
    }

    pub(super) fn extent(&self) -> Extent<'_, T, D> {
        self.mirror.get().inspect(|mirror| mirror.flush());
        self.buffer.extent()
    }

    pub(super) fn extent_mut(&mut self) -> Extent<'_, T, D> {
        self.drop_mirror();
        self.buffer.extent()
    }

    /// Stores what the host has written, and forgets the copy, which a write would outdate.
    fn drop_mirror(&mut self) {
        self.mirror.take().inspect(|mirror| mirror.flush());
    }

    reading_methods!('_);
    writing_methods!();

    /// Makes it an ordinary buffer again.
    pub fn into_buffer(mut self) -> Buffer<T, D> {
        self.drop_mirror();
        self.buffer
    }

    /// As [`Buffer::cast`].
    #[allow(clippy::result_large_err, reason = "the buffer comes back beside the error")]
    pub fn cast<U: Plain>(self) -> Result<HostBuffer<U, D>, (Self, Error)>
    where
        T: Plain,
    {
        let cast = self.into_buffer().cast();
        cast.map(HostBuffer::new).map_err(|(buffer, error)| (Self::new(buffer), error))
    }

    /// Blocks until queued writes have finished, and returns its address for the host to read. Be
    /// done with the address before the buffer is used elsewhere, by a graph's launch too.
    pub fn host_address(&self) -> Result<u64, Error> {
        self.wait(Access::Read)
    }

    /// As [`host_address`](Self::host_address), for writing: it waits for all queued uses.
    pub fn host_address_mut(&mut self) -> Result<u64, Error> {
        self.drop_mirror();
        self.wait(Access::Write)
    }

    /// `read_with` and `write_with` by address.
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

impl<T: Plain, D: Addressable> HostBuffer<T, D> {
    /// A copy of its elements, if the driver's addresses are not real.
    fn load(&self, access: Access) -> Option<Mirror<T>> {
        let extent = self.extent();
        Some(Mirror::load(extent.lane.driver().host_copies()?, extent, access == Access::Write))
    }

    /// # Safety
    /// No write is queued, and none can be while it is borrowed.
    unsafe fn as_slice(&self) -> &[T] {
        match self.load(Access::Read) {
            Some(mirror) => mirror.keep_in(&self.mirror),
            // SAFETY: the caller's promise. The memory is the host's and aligned, and any bits are a `T`.
            None => unsafe { &*self.elements() },
        }
    }

    /// # Safety
    /// No use is queued, and no write can be while it is borrowed.
    unsafe fn as_mut_slice(&mut self) -> Result<&mut [T], Error> {
        let Some(mirror) = self.load(Access::Write) else {
            // SAFETY: as in `as_slice`, and the borrow keeps out every other use.
            return Ok(unsafe { &mut *self.elements() });
        };
        let extent = self.extent();
        if !extent.lane.pool().blocks.uses(extent.block).replayers().is_empty() {
            return Err(Error::Invalid(
                "on the simulated device, a graph that the pool does not own would miss this write: use `write_with`",
            ));
        }
        self.mirror = OnceLock::from(Box::new(mirror));
        Ok(&mut self.mirror.get_mut().expect("it has just been set").elements)
    }

    /// Its elements, once queued writes have finished.
    ///
    /// # Errors
    /// If a graph writes it, since a launch needs no borrow: see [`read_with`](Self::read_with).
    pub fn read(&self) -> Result<&[T], Error> {
        give_to_host(self.extent().lane.pool(), self.extent().block, Access::Read)?;
        // SAFETY: that has waited for the writes, and has refused if a graph could make more.
        Ok(unsafe { self.as_slice() })
    }

    /// As [`read`](Self::read), and never blocks.
    ///
    /// # Errors
    /// [`Error::WouldBlock`] unless it [`is_ready`](Self::is_ready). Also if a graph that the pool does
    /// not own has written it, until [`read`](Self::read) has found that graph gone.
    pub fn try_read(&self) -> Result<&[T], Error> {
        try_give_to_host(self.extent().lane, self.extent().block, Access::Read)?;
        // SAFETY: as in `read`.
        Ok(unsafe { self.as_slice() })
    }

    /// Its elements, once all queued uses have finished.
    ///
    /// # Errors
    /// If a graph writes it, or a [`Graph`](crate::Graph) reads it: see [`write_with`](Self::write_with).
    pub fn write(&mut self) -> Result<&mut [T], Error> {
        give_to_host(self.extent().lane.pool(), self.extent().block, Access::Write)?;
        // SAFETY: as in `read`, for all uses.
        unsafe { self.as_mut_slice() }
    }

    /// As [`write`](Self::write), and never blocks.
    ///
    /// # Errors
    /// [`Error::WouldBlock`] where `write` would wait.
    pub fn try_write(&mut self) -> Result<&mut [T], Error> {
        try_give_to_host(self.extent().lane, self.extent().block, Access::Write)?;
        // SAFETY: as in `write`.
        unsafe { self.as_mut_slice() }
    }

    /// As [`read`](Self::read), for the length of a call. Meanwhile a [`Graph`](crate::Graph) that
    /// writes the buffer refuses to launch.
    ///
    /// # Errors
    /// If a graph that the pool does not own writes it.
    pub fn read_with<R>(&self, read: impl FnOnce(&[T]) -> R) -> Result<R, Error> {
        self.lend(Access::Read, |_| match self.load(Access::Read) {
            Some(mirror) => read(&mirror.elements),
            // SAFETY: as in `read`, and no graph writes it during the call.
            None => read(unsafe { &*self.elements() }),
        })
    }

    /// As [`write`](Self::write), for the length of a call. Meanwhile a [`Graph`](crate::Graph) that
    /// uses the buffer refuses to launch.
    ///
    /// # Errors
    /// If a graph that the pool does not own writes it.
    pub fn write_with<R>(&mut self, write: impl FnOnce(&mut [T]) -> R) -> Result<R, Error> {
        self.drop_mirror();
        self.lend(Access::Write, |_| {
            let Some(mut mirror) = self.load(Access::Write) else {
                // SAFETY: as in `write`, and no graph writes it during the call.
                return write(unsafe { &mut *self.elements() });
            };
            let result = write(&mut mirror.elements);
            mirror.flush();
            result
        })
    }
}

readable!(['a, T, D: Driver] HostBuffer<T, D>);
