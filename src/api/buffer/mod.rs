//! Typed, owned handles to a pool's memory.
//!
//! Getting an address means naming the stream that will use it. That is how the pool learns of
//! other streams and of graph capture.

#[macro_use]
mod methods;

mod cuda;
mod extent;
mod growable;
mod host;
mod ipc;
mod launch;
mod mirror;
mod plain;
mod shared;
mod view;

use std::marker::PhantomData;

pub(crate) use self::extent::{Extent, take_turns};
pub use self::growable::Growable;
pub use self::host::HostBuffer;
pub use self::ipc::{Imported, IpcHandle};
pub use self::launch::{KernelArg, Launch};
pub use self::plain::Plain;
pub(crate) use self::plain::{bytes_of, has_invalid_patterns};
pub use self::shared::SharedBuffer;
pub use self::view::{View, ViewMut};
use crate::block::Access;
use crate::driver::{Cuda, Driver};
use crate::error::Error;
use crate::lane::RawHeld;
use crate::meter::Label;
use crate::order::close_conflicts;
use crate::pool::{HeldBlock, Shared};

pub(super) fn check_host_visible<D: Driver>(shared: &Shared<D>) -> Result<(), Error> {
    let reason = "the host cannot reach device memory: copy it, or use a pinned or managed pool";
    if shared.config.is_host_visible { Ok(()) } else { Err(Error::Invalid(reason)) }
}

/// Elements of type `T` in a pool's memory.
///
/// It can be sent to any thread, and may outlive its lane and its `Pool`. Dropping it is lock-free
/// and calls no driver, unless it is the last thing that keeps the pool alive. Its block is reused
/// only in an order that is safe for every stream and graph that took its address.
///
/// On a GPU it works with cudarc's copies, memset and cuBLAS, and with kernels through [`Launch`].
///
/// ```
/// let pool = cupool::Pool::host().budget(cupool::MIB).build()?;
/// let lane = pool.host_lane()?;
/// let mut x = lane.alloc_zeros::<u16>(4)?;
/// let (mut low, mut high) = x.split_at_mut(1)?;
/// high.upload(lane.stream(), &[7, 8, 9])?;
/// low.copy_from(lane.stream(), high.slice(2..)?)?;
/// assert_eq!(x.to_vec(lane.stream())?, [9, 7, 8, 9]);
/// # Ok::<(), cupool::Error>(())
/// ```
pub struct Buffer<T, D: Driver = Cuda> {
    block: HeldBlock<D>,
    len: usize,
    element: PhantomData<T>,
}

/// A buffer that has been given up by [`Buffer::into_raw`]. It stays allocated until it is taken back.
pub struct RawBuffer<D: Driver = Cuda> {
    block: RawHeld<D, Shared<D>>,
    len: usize,
}

impl<D: Driver> RawBuffer<D> {
    /// The buffer's address.
    pub fn address(&self) -> u64 {
        self.block.address()
    }
}

impl<D: Driver> Clone for RawBuffer<D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D: Driver> Copy for RawBuffer<D> {}

impl<D: Driver> std::fmt::Debug for RawBuffer<D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RawBuffer({} at {:#x})", self.len, self.address())
    }
}

impl<T, D: Driver> Buffer<T, D> {
    #[inline(always)]
    pub(crate) fn new(block: HeldBlock<D>, len: usize) -> Self {
        Self { block, len, element: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn extent(&self) -> Extent<'_, T, D> {
        Extent::whole(self.block.lane(), self.block.id(), self.block.address(), self.len)
    }

    #[inline(always)]
    fn extent_mut(&mut self) -> Extent<'_, T, D> {
        self.extent()
    }

    /// For a buffer that is about to be shared. The pool can then no longer tell that an earlier use is queued.
    pub(crate) fn with_uses_ended(self) -> Self {
        let (lane, block) = (self.block.lane(), self.block.id());
        if lane.records().get(block).is_tracked() {
            close_conflicts(lane.pool(), block, Access::Write);
        }
        self
    }

    reading_methods!('_);
    writing_methods!();

    /// Makes it a buffer of the same bytes, as elements of type `U`.
    ///
    /// # Errors
    /// Hands the buffer back unless its bytes fit `U` in size and alignment.
    #[allow(clippy::result_large_err, reason = "the buffer comes back beside the error")]
    pub fn cast<U: Plain>(self) -> Result<Buffer<U, D>, (Self, Error)>
    where
        T: Plain,
    {
        match self.extent().cast::<U>().map(|extent| extent.len) {
            Ok(len) => Ok(Buffer::new(self.block, len)),
            Err(error) => Err((self, error)),
        }
    }

    /// The size of its block, which rounding and guard zones make larger than it.
    pub fn allocated_bytes(&self) -> u64 {
        self.block.lane().records().get(self.block.id()).bytes()
    }

    /// Labels it, in dumps and errors.
    pub fn set_label(&mut self, label: Label) {
        self.block.lane().records().get(self.block.id()).set_label(label.0);
    }

    /// Makes it a buffer that the host can read and write.
    ///
    /// # Errors
    /// Hands the buffer back if it is device memory.
    #[allow(clippy::result_large_err, reason = "the buffer comes back beside the error")]
    pub fn into_host(self) -> Result<HostBuffer<T, D>, (Self, Error)> {
        match check_host_visible(self.block.lane().pool()) {
            Ok(()) => Ok(HostBuffer::new(self)),
            Err(error) => Err((self, error)),
        }
    }

    /// Gives it up without freeing it. The pool does not see what is then done with the address, so
    /// name each stream first, with [`address_mut`](Self::address_mut) or [`declare`](Self::declare).
    pub fn into_raw(self) -> RawBuffer<D> {
        RawBuffer { block: self.block.into_raw(), len: self.len }
    }

    /// Takes back a buffer that was given up.
    ///
    /// # Safety
    /// `raw` came from a buffer of this element type, and is taken back only once.
    pub unsafe fn from_raw(raw: RawBuffer<D>) -> Self {
        // SAFETY: the caller's promise.
        Self::new(unsafe { HeldBlock::from_raw(raw.block) }, raw.len)
    }

    /// As [`into_raw`](Self::into_raw), for a caller that can keep only the address, which
    /// [`Pool::from_address`](crate::Pool::from_address) takes back. An empty buffer is dropped, and gives zero.
    pub fn into_address(self) -> u64 {
        self.block.into_address()
    }
}

readable!(['a, T, D: Driver] Buffer<T, D>);
