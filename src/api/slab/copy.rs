//! Copying blocks, within a slab or between two.

use std::ops::Range;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::{Batch, Slab, Storage};
use crate::driver::{Driver, MAX_BATCH, RangeCopy};
use crate::order::Target;
use crate::sync::lock;
use crate::{Access, Error, Plain};

impl<T: Plain, D: Driver, Kind> Slab<T, D, Kind> {
    /// Queues a copy into each block of `to`, in order, from the block of `source` that `from` names.
    /// `source` may be this slab, as for copy-on-write, or another with blocks of the same length.
    ///
    /// This is a use of both slabs as a whole, so later ones on other streams wait for it. To copy
    /// beside those, as a swap should, use [`Loan::copy_from`](super::Loan::copy_from).
    ///
    /// ```
    /// use cupool::{MIB, Pool, Slab};
    ///
    /// let lane = Pool::host().budget(MIB).build()?.host_lane()?;
    /// let mut slab = Slab::<u8, _>::new(&lane, 2, 2)?;
    /// slab.as_view_mut().upload(lane.stream(), &[1, 2, 0, 0])?;
    /// let (prefix, mut own) = (slab.take().unwrap().share(), slab.take_batch(1).unwrap());
    /// slab.copy_blocks(lane.stream(), &mut own, &slab, [prefix.index()])?;
    /// assert_eq!(slab.as_view().to_vec(lane.stream())?, [1, 2, 1, 2]);
    /// # Ok::<(), cupool::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the two sides differ in number or length, if `to` is of another slab, or if `from` names a
    /// block that does not exist or is in `to`. Also if the stream is capturing: a replay would write
    /// the blocks after their return. Nothing is then queued.
    pub fn copy_blocks<Other>(
        &self,
        stream: &D::Stream,
        to: &mut Batch,
        source: &Slab<T, D, Other>,
        from: impl IntoIterator<Item = u32, IntoIter: Clone>,
    ) -> Result<(), Error> {
        let (from, to) = (from.into_iter(), self.0.check_owns(to).map(|()| to)?);
        self.0.check_copy(to, &source.0, from.clone().count())?;
        if from.clone().any(|index| index >= source.0.max_blocks()) {
            return Err(Error::Invalid("a block to copy from lies outside its slab"));
        }
        from.clone().try_for_each(|index| source.0.check_in_service(index..index + 1))?;
        if Arc::ptr_eq(&self.0, &source.0) && to.has_any(from.clone()) {
            return Err(Error::Invalid("a block cannot be copied from and to in one call"));
        }
        // The caller's iterator may use the pool, so it runs between the batches, while nothing is held.
        self.0.for_each_batch(to, &source.0, from, |copies| {
            let target = &mut Target::new(stream);
            if self.0.extent().is_capturing(target)? {
                return Err(Error::Capturing);
            }
            let _no_trim = source.0.resizing.as_ref().map(|it| lock(&it.copying));
            let index_of =
                |address| ((address - source.0.extent().address) / self.0.block_bytes()) as u32;
            for RangeCopy { from, bytes, .. } in copies {
                source.0.check_in_service(index_of(*from)..index_of(from + bytes))?;
            }
            // SAFETY: the stream has been ordered for both slabs, and each range is within its slab and has memory.
            let copy = |driver: &D, stream| unsafe { driver.copy_batch(copies, stream) };
            self.0.extent().queue(target, Access::Write, Some(source.0.extent()), copy)
        })
    }
}

impl<T, D: Driver> Storage<T, D> {
    fn check_in_service(&self, mut blocks: Range<u32>) -> Result<(), Error> {
        let Some(resizing) = &self.resizing else { return Ok(()) };
        self.pool().check_not_forked()?;
        let chunks = lock(&resizing.chunks);
        let reason = "a block to copy from is free, and its slab has no memory for it";
        blocks.all(|block| chunks.is_in_service(block)).then_some(()).ok_or(Error::Invalid(reason))
    }

    pub(super) fn check_copy(&self, to: &Batch, source: &Self, count: usize) -> Result<(), Error> {
        if source.block_len != self.block_len {
            Err(Error::Invalid("the two slabs have blocks of different lengths"))
        } else if count != to.len() {
            Err(Error::LengthMismatch { source: count, destination: to.len() })
        } else {
            Ok(())
        }
    }

    /// Hands `queue` the copies in batches, with one copy for blocks that follow one another on both
    /// sides. If `check_copy` has passed and `to` is of this slab, each range is within its slab.
    pub(super) fn for_each_batch(
        &self,
        to: &Batch,
        source: &Self,
        from: impl Iterator<Item = u32>,
        mut queue: impl FnMut(&[RangeCopy]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let bytes = self.block_bytes();
        let address = |slab: &Self, index| slab.extent().address + u64::from(index) * bytes;
        let mut copies = ArrayVec::<RangeCopy, MAX_BATCH>::new();
        // The caller's iterator could give other blocks than its clone did.
        for (to, from) in to.indices().zip(from).filter(|&(_, from)| from < source.max_blocks()) {
            let (to, from) = (address(self, to), address(source, from));
            match copies.last_mut() {
                Some(last) if (last.to + last.bytes, last.from + last.bytes) == (to, from) => {
                    last.bytes += bytes
                }
                _ => {
                    if copies.is_full() {
                        queue(&copies)?;
                        copies.clear();
                    }
                    copies.push(RangeCopy { to, from, bytes });
                }
            }
        }
        if copies.is_empty() { Ok(()) } else { queue(&copies) }
    }
}
