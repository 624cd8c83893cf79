//! Borrowed parts of a buffer.

use std::marker::PhantomData;
use std::ops::RangeBounds;

use super::{Extent, Plain};
use crate::Error;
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

impl<'a, T, D: Driver> View<'a, T, D> {
    #[inline(always)]
    pub(super) fn extent(&self) -> Extent<'a, T, D> {
        self.0
    }

    reading_methods!('a);

    /// A view of the same bytes as elements of type `U`, if they fit it in size and alignment.
    pub fn cast<U: Plain>(self) -> Result<View<'a, U, D>, Error>
    where
        T: Plain,
    {
        self.0.cast().map(View)
    }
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

    #[inline(always)]
    pub(super) fn extent_mut(&mut self) -> Extent<'_, T, D> {
        self.0
    }

    reading_methods!('_);
    writing_methods!();

    /// As [`slice_mut`](Self::slice_mut), for a view that lives as long as this one could have, and so
    /// can be returned from a function.
    pub fn narrow(self, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        self.0.slice(range).map(Self::new)
    }

    /// As [`View::cast`].
    pub fn cast<U: Plain>(self) -> Result<ViewMut<'a, U, D>, Error>
    where
        T: Plain,
    {
        self.0.cast().map(ViewMut::new)
    }
}

impl<'a, T, D: Driver> From<ViewMut<'a, T, D>> for View<'a, T, D> {
    fn from(view: ViewMut<'a, T, D>) -> Self {
        Self(view.0)
    }
}

readable!(['a, 'v, T, D: Driver] View<'v, T, D>);
readable!(['a, 'v, T, D: Driver] ViewMut<'v, T, D>);
