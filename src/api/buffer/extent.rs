//! A borrowed run of a block's elements. Every buffer and view type does its work through this.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use super::has_invalid_patterns;
use crate::block::{Access, BlockId, Intent};
use crate::driver::{Capture, Driver, DriverResult, RawStream};
use crate::error::Error;
use crate::pool::{self, Lane, Target};

pub(crate) struct Extent<'a, T, D: Driver> {
    pub(crate) lane: Lane<'a, D>,
    pub(crate) address: u64,
    pub(super) len: usize,
    pub(crate) block: BlockId,
    /// False once the block has been split for writing: another part may be in use.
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

    pub(super) fn untyped(self) -> Extent<'a, (), D> {
        Extent { is_whole: self.is_whole, ..Extent::whole(self.lane, self.block, self.address, 0) }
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
    fn intent(&self, access: Option<Access>, can_synchronize: bool) -> Intent {
        Intent { access, is_whole: self.is_whole, can_synchronize }
    }

    /// Orders `stream` for a use. Says whether it must be synchronised once the work is queued.
    #[inline(always)]
    pub(super) fn order_once(&self, stream: &D::Stream, access: Access) -> Result<bool, Error> {
        pool::order_once(self.lane, self.block, stream, self.intent(Some(access), true))
    }

    /// As `order_once`, for an operation that may take several buffers.
    #[inline]
    pub(super) fn order(&self, target: &mut Target<D>, access: Access) -> Result<bool, Error> {
        pool::order(self.lane, self.block, target, self.intent(Some(access), true))
    }

    #[inline(always)]
    pub(crate) fn address_for(
        &self,
        stream: &D::Stream,
        access: Option<Access>,
    ) -> Result<u64, Error> {
        pool::order_once(self.lane, self.block, stream, self.intent(access, false))
            .map(|_| self.address)
    }

    /// Orders a stream, and queues `work` on it in its own context, unless there are no bytes.
    pub(super) fn queue(
        &self,
        target: &mut Target<D>,
        access: Access,
        must_synchronize: bool,
        work: impl FnOnce(&D, RawStream) -> DriverResult,
    ) -> Result<(), Error> {
        if self.bytes() == 0 {
            return Ok(());
        }
        if self.lane.driver().forked() {
            return Err(Error::Forked);
        }
        let must_synchronize = self.order(target, access)? || must_synchronize;
        target.call(self.lane.driver(), |scope, stream| {
            work(scope.driver(), stream.raw())?;
            if must_synchronize { Ok(scope.synchronize_stream(stream)?) } else { Ok(()) }
        })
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
        self.queue(&mut Target::new(stream), Access::Write, false, |driver, stream| unsafe {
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
            self.queue(&mut target, Access::Read, false, |driver, stream| {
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

pub(super) fn same_length(source: usize, destination: usize) -> Result<(), Error> {
    if source == destination { Ok(()) } else { Err(Error::LengthMismatch { source, destination }) }
}
