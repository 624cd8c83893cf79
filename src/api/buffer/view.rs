//! Borrowed parts of a buffer.

use std::marker::PhantomData;

use super::Extent;
use crate::driver::{Cuda, Driver};

/// A part of a buffer, for reading.
///
/// It cannot outlive the buffer:
///
/// ```compile_fail,E0505
/// # let pool = cupool::Pool::host().build().unwrap();
/// let buffer = pool.host_lane().unwrap().alloc::<u8>(8).unwrap();
/// let view = buffer.as_view();
/// drop(buffer);
/// view.len();
/// ```
pub struct View<'a, T, D: Driver = Cuda>(pub(crate) Extent<'a, T, D>);

/// A part of a buffer, for reading and writing.
///
/// Two that overlap cannot exist at once:
///
/// ```compile_fail,E0499
/// # let pool = cupool::Pool::host().build().unwrap();
/// let mut buffer = pool.host_lane().unwrap().alloc::<u8>(8).unwrap();
/// let first = buffer.slice_mut(..4).unwrap();
/// let second = buffer.slice_mut(2..).unwrap();
/// first.len();
/// ```
pub struct ViewMut<'a, T, D: Driver = Cuda>(Extent<'a, T, D>, PhantomData<&'a mut T>);

impl<T, D: Driver> Clone for View<'_, T, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, D: Driver> Copy for View<'_, T, D> {}

impl<T, D: Driver> View<'_, T, D> {
    #[inline(always)]
    pub(super) fn extent(&self) -> Extent<'_, T, D> {
        self.0
    }

    reading_methods!();
}

impl<'a, T, D: Driver> ViewMut<'a, T, D> {
    /// The caller has the right to write these elements for `'a`.
    pub(crate) fn new(extent: Extent<'a, T, D>) -> Self {
        Self(extent, PhantomData)
    }

    #[inline(always)]
    pub(super) fn extent(&self) -> Extent<'_, T, D> {
        self.0
    }

    pub(super) fn into_extent(self) -> Extent<'a, T, D> {
        self.0
    }

    reading_methods!();
    writing_methods!();
}

readable!(['a, 'v, T, D: Driver] View<'v, T, D>);
readable!(['a, 'v, T, D: Driver] ViewMut<'v, T, D>);
