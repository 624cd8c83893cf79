//! cudarc's traits, through which its copies, memset and cuBLAS take our buffers.
//!
//! Its hook cannot fail. When a use cannot be made safe, the hook panics with the cause.

use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, HostSlice, SyncOnDrop};

use super::{Buffer, Extent, Growable, HostBuffer, Plain, SharedBuffer, View, ViewMut};
use crate::sleep::note_cudarc_call;
use crate::{Access, Cuda, DriverError, Error};

#[inline(always)]
fn hook<'a, T>(
    extent: Extent<T, Cuda>,
    stream: &'a CudaStream,
    access: Access,
) -> (u64, SyncOnDrop<'a>) {
    match note_cudarc_call(extent.lane.core().pool())
        .and_then(|()| extent.order_once(stream, access))
    {
        Ok(false) => (extent.address, SyncOnDrop::Sync(None)),
        Ok(true) => (extent.address, wait_afterwards(stream)),
        Err(error) => refuse(error),
    }
}

/// cudarc skips this wait if an earlier call of its own has left an error in the context.
#[cold]
fn wait_afterwards(stream: &CudaStream) -> SyncOnDrop<'_> {
    if let Err(error) = stream.context().check_err() {
        refuse(DriverError { call: "an earlier call of cudarc's", code: error.0 as u32 }.into());
    }
    SyncOnDrop::Sync(Some(stream))
}

#[cold]
fn refuse(error: Error) -> ! {
    panic!("cupool cannot give cudarc this buffer's address: {error}")
}

macro_rules! device_slices {
    ($($type:ty),*) => {$(
        impl<T> DeviceSlice<T> for $type {
            fn len(&self) -> usize {
                self.extent().len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.extent().lane.stream()
            }
        }

        impl<T> DevicePtr<T> for $type {
            #[inline(always)]
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                hook(self.extent(), stream, Access::Read)
            }
        }
    )*};
}

macro_rules! mutable_device_slices {
    ($($type:ty),*) => {$(
        impl<T> DevicePtrMut<T> for $type {
            #[inline(always)]
            fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                hook(self.extent_mut(), stream, Access::Write)
            }
        }
    )*};
}

device_slices!(Buffer<T>, SharedBuffer<T>, Growable<T>, HostBuffer<T>, View<'_, T>, ViewMut<'_, T>);
mutable_device_slices!(Buffer<T>, SharedBuffer<T>, Growable<T>, HostBuffer<T>, ViewMut<'_, T>);

impl<T: Plain> HostSlice<T> for HostBuffer<T> {
    fn len(&self) -> usize {
        self.extent().len
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        let (_, guard) = hook(self.extent(), stream, Access::Read);
        // SAFETY: the memory is the host's, and the caller uses it only in the stream's order.
        (unsafe { &*self.elements() }, guard)
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        let (_, guard) = hook(self.extent(), stream, Access::Write);
        // SAFETY: as above, and the borrow is exclusive.
        (unsafe { &mut *self.elements() }, guard)
    }
}
