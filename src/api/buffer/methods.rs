//! The methods that buffers and views have in common. Each type supplies `extent`, and `extent_mut` if it can be written.
//!
//! They are macros, not a `Deref` target, because `mem::swap` on two such targets would exchange
//! the memory of two owners.

/// Its views live for `$life`.
macro_rules! reading_methods {
    ($life:lifetime) => {
        /// The number of elements.
        pub fn len(&self) -> usize {
            self.extent().len
        }

        /// Whether it has no elements.
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// The size of its elements, as requested.
        pub fn bytes(&self) -> u64 {
            self.extent().bytes()
        }

        /// The stream of the lane that allocated it.
        pub fn stream(&self) -> &std::sync::Arc<D::Stream> {
            self.extent().lane.stream()
        }

        /// A view of all of it.
        pub fn as_view(&self) -> $crate::View<$life, T, D> {
            $crate::View(self.extent())
        }

        /// A view of a range of its elements, if the range lies within it.
        pub fn slice(
            &self,
            range: impl std::ops::RangeBounds<usize>,
        ) -> Result<$crate::View<$life, T, D>, $crate::Error> {
            self.extent().slice(range).map($crate::View)
        }

        /// Its address, for reading on `stream`, which is first put behind earlier writes. Queue
        /// the work before this borrow ends, and ask again for each later use.
        ///
        /// # Errors
        /// If the stream has no lane and is not capturing.
        #[inline(always)]
        pub fn address(&self, stream: &D::Stream) -> Result<u64, $crate::Error> {
            self.extent().address_for(stream, Some($crate::Access::Read))
        }

        /// Says that `stream` uses the buffer, in an order that the caller sees to. The block is
        /// not reused until all that is queued there before the buffer's drop has finished.
        ///
        /// # Errors
        /// If the stream has no lane and is not capturing.
        pub fn declare(&self, stream: &D::Stream) -> Result<(), $crate::Error> {
            self.extent().address_for(stream, None).map(drop)
        }

        /// Whether the writes that have been queued on it have finished. It never blocks, and says no
        /// if another thread is in its way. For a write that has not been marked, it also waits
        /// for what that stream was given before the first call.
        ///
        /// If the storage has other owners or parts and a stream has written it by address, it is
        /// true only while that stream is idle.
        pub fn is_ready(&self) -> Result<bool, $crate::Error> {
            self.extent().is_ready()
        }

        /// Copies it to a slice of the same length, in the order of `stream`, and waits.
        pub fn download(&self, stream: &D::Stream, to: &mut [T]) -> Result<(), $crate::Error>
        where
            T: Copy,
        {
            $crate::api::buffer::extent::same_length(self.len(), to.len())?;
            // SAFETY: the slice is as long as the extent, whose elements are valid.
            unsafe { self.extent().download(stream, to.as_mut_ptr()) }
        }

        /// As [`download`](Self::download), to a new vector.
        pub fn to_vec(&self, stream: &D::Stream) -> Result<Vec<T>, $crate::Error>
        where
            T: Copy,
        {
            let mut values = Vec::new();
            values.try_reserve_exact(self.len()).map_err(|_| {
                $crate::Error::Invalid("the host has no memory for a copy of the buffer")
            })?;
            // SAFETY: the vector has room for the elements, and the copy writes them all.
            unsafe {
                self.extent().download(stream, values.as_mut_ptr())?;
                values.set_len(self.len());
            }
            Ok(values)
        }

        /// Queues a move of managed memory to the device, or with `to_host` to the host. This is
        /// only a hint, and a graph has no node for it, so during a capture it does nothing.
        pub fn prefetch(&self, stream: &D::Stream, to_host: bool) -> Result<(), $crate::Error> {
            let (extent, target) = (self.extent(), &mut $crate::order::Target::new(stream));
            if !extent.lane.pool().config.memory.traits.migrates {
                return Err($crate::Error::Invalid("only managed memory can be prefetched"));
            }
            if extent.is_capturing(target)? {
                return Ok(());
            }
            // SAFETY: the range is this extent's, and managed.
            extent.queue(target, $crate::Access::Read, None, |driver, stream| unsafe {
                driver.prefetch(extent.address, extent.bytes(), to_host, stream)
            })
        }
    };
}

macro_rules! writing_methods {
    () => {
        /// A mutable view of all of it.
        pub fn as_view_mut(&mut self) -> $crate::ViewMut<'_, T, D> {
            $crate::ViewMut::new(self.extent_mut())
        }

        /// A mutable view of a range of its elements, if the range lies within it.
        pub fn slice_mut(
            &mut self,
            range: impl std::ops::RangeBounds<usize>,
        ) -> Result<$crate::ViewMut<'_, T, D>, $crate::Error> {
            self.extent_mut().slice(range).map($crate::ViewMut::new)
        }

        /// Mutable views of the elements before `middle` and of the rest. They may go to different
        /// streams, which the pool then orders as if they were one buffer.
        pub fn split_at_mut(
            &mut self,
            middle: usize,
        ) -> Result<($crate::ViewMut<'_, T, D>, $crate::ViewMut<'_, T, D>), $crate::Error> {
            let extent = self.extent_mut().shared();
            Ok((
                $crate::ViewMut::new(extent.slice(..middle)?),
                $crate::ViewMut::new(extent.slice(middle..)?),
            ))
        }

        /// As [`address`](Self::address), for writing: `stream` is put behind all earlier uses.
        #[inline(always)]
        pub fn address_mut(&mut self, stream: &D::Stream) -> Result<u64, $crate::Error> {
            self.extent_mut().address_for(stream, Some($crate::Access::Write))
        }

        /// Says that its uses on `stream` are all queued, and records an event there. Later waits for
        /// those uses, by other streams or the host, then cover nothing that the stream is given afterwards.
        ///
        /// While the storage has other owners or parts, a use by address cannot be ended so, since
        /// another thread may have yet to queue its work. During a capture this does nothing.
        pub fn mark(&mut self, stream: &D::Stream) -> Result<(), $crate::Error> {
            self.extent_mut().mark(&mut $crate::order::Target::new(stream))
        }

        /// Queues a fill with zeros.
        pub fn zero(&mut self, stream: &D::Stream) -> Result<(), $crate::Error>
        where
            T: cudarc::driver::ValidAsZeroBits,
        {
            // SAFETY: the borrow is exclusive, and zeros make a valid `T`.
            unsafe { self.extent_mut().fill(stream, 0) }
        }

        /// Queues a fill of every byte with `value`.
        pub fn fill(&mut self, stream: &D::Stream, value: u8) -> Result<(), $crate::Error>
        where
            T: $crate::Plain,
        {
            // SAFETY: the borrow is exclusive, and any bytes make a valid `T`.
            unsafe { self.extent_mut().fill(stream, value) }
        }

        /// Queues a copy from a slice of the same length, which is free again on return.
        pub fn upload(&mut self, stream: &D::Stream, from: &[T]) -> Result<(), $crate::Error>
        where
            T: Copy,
        {
            let extent = self.extent_mut();
            $crate::api::buffer::extent::same_length(from.len(), extent.len)?;
            let target = &mut $crate::order::Target::new(stream);
            extent.refuse_capture(target)?;
            // SAFETY: the borrow is exclusive, and both ranges have this size.
            extent.queue(target, $crate::Access::Write, None, |driver, stream| unsafe {
                driver.upload(extent.address, from.as_ptr().cast(), extent.bytes(), stream)
            })
        }

        /// Queues a copy from a buffer or view of the same length, of this pool or another. A copy to or
        /// from pinned or managed memory [marks](Self::mark) itself.
        pub fn copy_from<'s>(
            &mut self,
            stream: &D::Stream,
            from: impl Into<$crate::View<'s, T, D>>,
        ) -> Result<(), $crate::Error>
        where
            T: 's,
        {
            let (to, from) = (self.extent_mut(), from.into().0);
            $crate::api::buffer::extent::same_length(from.len, to.len)?;
            if to.overlaps(&from) {
                return Err($crate::Error::Invalid("the two sides of a copy overlap"));
            }
            // SAFETY: both ranges have this size, they are apart, and both are ordered.
            let copy = |driver: &D, stream| unsafe {
                driver.copy(to.address, from.address, to.bytes(), stream)
            };
            to.queue(
                &mut $crate::order::Target::new(stream),
                $crate::Access::Write,
                Some(from),
                copy,
            )
        }
    };
}

/// Lets a reference stand for a view, and prints the type without its contents.
macro_rules! readable {
    ([$lifetime:lifetime, $($parameters:tt)*] $type:ty) => {
        impl<$lifetime, $($parameters)*> From<&$lifetime $type> for $crate::View<$lifetime, T, D> {
            fn from(source: &$lifetime $type) -> Self {
                source.as_view()
            }
        }

        impl<$($parameters)*> std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "[{}; {}] at {:#x}", std::any::type_name::<T>(), self.len(), self.extent().address)
            }
        }
    };
}
