//! A borrowed run of a block's elements. Every buffer and view type does its work through this.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use super::{Plain, has_invalid_patterns};
use crate::block::{Access, BlockId, End, Intent};
use crate::driver::{Capture, Driver, DriverResult, RawStream};
use crate::error::Error;
use crate::order::{self, Target, Use};
use crate::pool::Lane;
use crate::sync::{MutexGuard, lock};

pub(crate) struct Extent<'a, T, D: Driver> {
    pub(crate) lane: Lane<'a, D>,
    pub(crate) address: u64,
    pub(super) len: usize,
    pub(crate) block: BlockId,
    /// False if the borrow does not keep other writers out, as for a part or a shared block.
    is_whole: bool,
    element: PhantomData<&'a T>,
}

impl<T, D: Driver> Clone for Extent<'_, T, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, D: Driver> Copy for Extent<'_, T, D> {}

impl<'a, T, D: Driver> Extent<'a, T, D> {
    #[inline(always)]
    pub(super) fn whole(lane: Lane<'a, D>, block: BlockId, address: u64, len: usize) -> Self {
        Self { lane, address, len, block, is_whole: true, element: PhantomData }
    }

    /// The same elements, for a borrow that does not keep other writers out.
    pub(crate) fn shared(self) -> Self {
        Self { is_whole: false, ..self }
    }

    fn retyped<U>(self, len: usize) -> Extent<'a, U, D> {
        Extent {
            is_whole: self.is_whole,
            ..Extent::whole(self.lane, self.block, self.address, len)
        }
    }

    pub(super) fn untyped(self) -> Extent<'a, u8, D> {
        self.retyped(self.bytes() as usize)
    }

    /// Both types are plain, so what is written as one can be read as the other.
    pub(super) fn cast<U: Plain>(self) -> Result<Extent<'a, U, D>, Error>
    where
        T: Plain,
    {
        let (bytes, size) = (self.bytes(), size_of::<U>() as u64);
        if size == 0 || !bytes.is_multiple_of(size) {
            Err(Error::Invalid("a cast needs bytes for a whole number of the new elements"))
        } else if !self.address.is_multiple_of(align_of::<U>() as u64) {
            Err(Error::Invalid("a cast needs an address that is aligned for the new elements"))
        } else {
            Ok(self.retyped((bytes / size) as usize))
        }
    }

    /// Whether the two have a byte in common, as two owners of one block may.
    pub(super) fn overlaps(&self, other: &Extent<T, D>) -> bool {
        (std::ptr::from_ref(self.lane.core()), self.block) == (other.lane.core(), other.block)
            && self.address.max(other.address)
                < (self.address + self.bytes()).min(other.address + other.bytes())
    }

    pub(super) fn bytes(&self) -> u64 {
        self.len as u64 * size_of::<T>() as u64
    }

    pub(super) fn slice(self, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        let start = match range.start_bound() {
            Bound::Included(&start) => Some(start),
            Bound::Excluded(start) => start.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(end) => end.checked_add(1),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => Some(self.len),
        };
        let inside = start.zip(end).filter(|&(start, end)| start <= end && end <= self.len);
        let (start, end) =
            inside.ok_or(Error::Invalid("the range does not lie within the buffer"))?;
        Ok(Self {
            address: self.address + start as u64 * size_of::<T>() as u64,
            len: end - start,
            ..self
        })
    }

    #[inline(always)]
    fn intent(&self, access: Option<Access>, end: End) -> Intent {
        Intent { access, is_whole: self.is_whole, end }
    }

    /// Orders `stream` for a use. Says whether it must be synchronised once the work is queued.
    #[inline(always)]
    pub(super) fn order_once(&self, stream: &D::Stream, access: Access) -> Result<bool, Error> {
        order::order_once(
            self.lane,
            self.block,
            stream,
            self.intent(Some(access), End::Synchronized),
        )
    }

    /// Orders the target for work that the pool queues itself.
    #[inline]
    pub(super) fn begin_use(
        &self,
        target: &mut Target<D>,
        access: Access,
    ) -> Result<Use<'a, D>, Error> {
        Use::begin(self.lane, self.block, target, access, self.is_whole)
    }

    /// The caller has the right to write these elements.
    pub(super) fn mark(&self, target: &mut Target<D>) -> Result<(), Error> {
        order::mark(self.lane, self.block, target, self.is_whole)
    }

    pub(super) fn is_ready(&self) -> Result<bool, Error> {
        order::is_ready(self.lane, self.block, Access::Read, self.is_whole)
    }

    #[inline(always)]
    pub(crate) fn address_for(
        &self,
        stream: &D::Stream,
        access: Option<Access>,
    ) -> Result<u64, Error> {
        order::order_once(self.lane, self.block, stream, self.intent(access, End::Unseen))
            .map(|_| self.address)
    }

    /// Orders a stream, for reading `source` too, and queues `work` on it in its own context, unless
    /// there are no bytes.
    pub(crate) fn queue(
        &self,
        target: &mut Target<D>,
        access: Access,
        source: Option<Extent<T, D>>,
        work: impl FnOnce(&D, RawStream) -> DriverResult,
    ) -> Result<(), Error> {
        let pools = || [Some(*self), source].into_iter().flatten().map(|it| it.lane.core().pool());
        if self.bytes() == 0 {
            return Ok(());
        }
        if self.lane.driver().forked() {
            return Err(Error::Forked);
        }
        let read = source.map(|source| source.begin_use(target, Access::Read)).transpose()?;
        let own = self.begin_use(target, access)?;
        let turns = take_turns(*self, source)?;
        target.call(self.lane.driver(), |scope, stream| {
            let queued = work(scope.driver(), stream.raw()).map_err(Error::from);
            drop(turns);
            read.into_iter()
                .chain([own])
                .fold(queued, |result, it| result.and(it.end(target, Some(scope))))
        })?;
        if let Some(source) = source
            && pools().any(|pool| pool.config.memory.traits.is_host_memory)
        {
            // A mark that fails only makes a later wait longer.
            _ = self.mark(target);
            if source.lane.records().get(source.block).is_tracked() {
                _ = source.shared().mark(target);
            }
        }
        Ok(())
    }

    /// Whether work queued on the stream now would not simply run.
    pub(crate) fn is_capturing(&self, target: &mut Target<D>) -> Result<bool, Error> {
        Ok(target.capture(self.lane.driver())? != Capture::None)
    }

    /// Fails if the stream is capturing: a replay would use host memory long after its borrow ended.
    pub(super) fn refuse_capture(&self, target: &mut Target<D>) -> Result<(), Error> {
        if self.is_capturing(target)? {
            return Err(Error::Invalid(
                "a capture cannot copy to or from a borrowed slice: copy with a buffer of a pinned pool",
            ));
        }
        Ok(())
    }

    /// # Safety
    /// The caller has the right to write these elements, and any bytes of `value` make a valid `T`.
    pub(super) unsafe fn fill(&self, stream: &D::Stream, value: u8) -> Result<(), Error> {
        // SAFETY: the range is this extent's, and the stream has been ordered for writing it.
        self.queue(&mut Target::new(stream), Access::Write, None, |driver, stream| unsafe {
            driver.fill(self.address, self.bytes(), value, stream)
        })
    }

    /// # Safety
    /// `to` is valid for writing `self.len` elements.
    pub(super) unsafe fn download(&self, stream: &D::Stream, to: *mut T) -> Result<(), Error> {
        let mut target = Target::new(stream);
        self.refuse_capture(&mut target)?;
        // SAFETY: each caller below passes room for the elements, and the range is this extent's.
        let mut copy_to = |to: *mut u8| unsafe {
            self.queue(&mut target, Access::Read, None, |driver, stream| {
                driver.download(to, self.address, self.bytes(), stream)
            })
        };
        if !has_invalid_patterns::<T>() || !self.lane.driver().has_unchecked_writers() {
            return copy_to(to.cast());
        }
        let mut bytes = vec![0; self.bytes() as usize];
        copy_to(bytes.as_mut_ptr())?;
        // Of such types, only `bool` has patterns that are known here.
        let is_bool =
            std::any::type_name::<T>().trim_start_matches('[').split(';').next() == Some("bool");
        if !is_bool || bytes.iter().any(|&byte| byte > 1) {
            return Err(Error::Invalid(
                "a simulated kernel can write any bytes, and these are not known to be valid values of the buffer's type",
            ));
        }
        // SAFETY: the caller's promise, and the bytes are valid elements.
        unsafe { to.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }
}

/// On host memory a copy runs on the caller's thread, so two on one shared block would be a data race.
/// This takes the locks that keep them apart, in order of address.
pub(crate) fn take_turns<'a, T, D: Driver>(
    one: Extent<'a, T, D>,
    other: Option<Extent<'a, T, D>>,
) -> Result<[Option<MutexGuard<'a, ()>>; 2], Error> {
    let lock_of =
        |it: Extent<'a, T, D>| it.lane.core().pool().host_work.as_ref().filter(|_| !it.is_whole);
    let mut locks = [lock_of(one), other.and_then(lock_of)];
    locks.sort_by_key(|it| it.map(std::ptr::from_ref));
    if locks[0].map(std::ptr::from_ref) == locks[1].map(std::ptr::from_ref) {
        locks[0] = None;
    }
    for extent in [Some(one), other].into_iter().flatten().filter(|&it| lock_of(it).is_some()) {
        extent.lane.pool().check_not_forked()?;
    }
    Ok(locks.map(|it| it.map(lock)))
}

pub(super) fn same_length(source: usize, destination: usize) -> Result<(), Error> {
    if source == destination { Ok(()) } else { Err(Error::LengthMismatch { source, destination }) }
}
