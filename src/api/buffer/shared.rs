//! A range of a buffer that has several owners.

use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use super::{Buffer, Extent, Plain};
use crate::Error;
use crate::driver::{Cuda, Driver};
use crate::pool::HeldBlock;

/// An owned range of a buffer whose storage is shared, as a tensor's is. It comes from
/// [`Buffer::share`], and the block is freed with the last clone or range.
///
/// Any handle can write in place, so to write through a shared reference, clone it. Uses on different
/// streams are ordered as they are for one buffer, whichever handles make them and whatever their
/// ranges. Two uses that two threads make at the same moment are in no order.
///
/// ```
/// let pool = cupool::Pool::host().budget(cupool::MIB).build()?;
/// let lane = pool.host_lane()?;
/// let storage = lane.alloc_zeros::<u16>(4)?.share();
/// let mut row = storage.narrow(2..)?;
/// row.upload(lane.stream(), &[7, 8])?;
/// assert_eq!(storage.to_vec(lane.stream())?, [0, 0, 7, 8]);
/// drop(storage);
/// assert_eq!(row.cast::<u8>()?.len(), 4);
/// # Ok::<(), cupool::Error>(())
/// ```
pub struct SharedBuffer<T, D: Driver = Cuda> {
    block: Arc<HeldBlock<D>>,
    address: u64,
    len: usize,
    /// It is `Plain`, so two writes that race leave valid values.
    element: PhantomData<T>,
}

impl<T: Plain, D: Driver> Buffer<T, D> {
    /// Makes it storage that can have several owners. This makes one host allocation.
    pub fn share(self) -> SharedBuffer<T, D> {
        let Self { block, len, element } = self.with_uses_ended();
        SharedBuffer { address: block.address(), block: Arc::new(block), len, element }
    }
}

impl<T, D: Driver> SharedBuffer<T, D> {
    #[inline(always)]
    fn as_only_owner(&self) -> Extent<'_, T, D> {
        Extent::whole(self.block.lane(), self.block.id(), self.address, self.len)
    }

    #[inline(always)]
    pub(super) fn extent(&self) -> Extent<'_, T, D> {
        self.as_only_owner().shared()
    }

    #[inline]
    pub(super) fn extent_mut(&mut self) -> Extent<'_, T, D> {
        if Arc::get_mut(&mut self.block).is_some() { self.as_only_owner() } else { self.extent() }
    }

    reading_methods!('_);
    writing_methods!();

    fn with<U>(&self, Extent { address, len, .. }: Extent<U, D>) -> SharedBuffer<U, D> {
        SharedBuffer { block: self.block.clone(), address, len, element: PhantomData }
    }

    /// Another owner, of a range of these elements, if the range lies within them.
    pub fn narrow(&self, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        self.extent().slice(range).map(|part| self.with(part))
    }

    /// Another owner of these bytes, as elements of type `U`, if they fit it in size and alignment.
    pub fn cast<U: Plain>(&self) -> Result<SharedBuffer<U, D>, Error>
    where
        T: Plain,
    {
        self.extent().cast().map(|bytes| self.with(bytes))
    }
}

impl<T, D: Driver> Clone for SharedBuffer<T, D> {
    fn clone(&self) -> Self {
        self.with(self.extent())
    }
}

readable!(['a, T, D: Driver] SharedBuffer<T, D>);
