//! Sharing a buffer with another process.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

use super::{Buffer, Plain};
use crate::block::Flags;
use crate::driver::Scope;
use crate::{Cuda, Error};

/// What another process needs to open a buffer: CUDA's handle, then the size, little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpcHandle(pub [u8; 72]);

impl<T> Buffer<T> {
    /// A handle for [`Imported::open`]. The pool does not see the other process's work, so keep the
    /// buffer until that process has closed it.
    ///
    /// # Errors
    /// Unless the buffer came from [`Lane::alloc_exportable`](crate::Lane::alloc_exportable).
    pub fn export(&self) -> Result<IpcHandle, Error> {
        let lane = self.block.lane();
        if !lane.pool().blocks.uses(self.block.id()).has(Flags::EXPORTABLE) {
            return Err(Error::Invalid(
                "only a buffer from `Lane::alloc_exportable`, and not an empty one, can be exported: any other's handle would show its neighbours",
            ));
        }
        let mut bytes = [0; 72];
        bytes[..64].copy_from_slice(&lane.driver().export(self.block.address())?);
        bytes[64..].copy_from_slice(&self.bytes().to_le_bytes());
        Ok(IpcHandle(bytes))
    }
}

/// Another process's buffer, for cudarc's copies and cuBLAS. No pool tracks it, so each such use
/// ends by synchronising its stream.
#[derive(Debug)]
pub struct Imported<T> {
    address: u64,
    len: usize,
    stream: Arc<CudaStream>,
    driver: Cuda,
    element: PhantomData<T>,
}

impl<T: Plain> Imported<T> {
    /// Opens a handle in the context of `stream`.
    ///
    /// # Safety
    /// The exporter must keep its buffer until this value is dropped, and the two processes must
    /// order their uses of it.
    pub unsafe fn open(stream: &Arc<CudaStream>, handle: &IpcHandle) -> Result<Self, Error> {
        let driver = Cuda::new(stream.context())?;
        let bytes = u64::from_le_bytes(std::array::from_fn(|byte| handle.0[64 + byte]));
        let (address, mapped_bytes) = driver.import(std::array::from_fn(|byte| handle.0[byte]))?;
        let len = bytes as usize / size_of::<T>().max(1);
        let imported = Self { address, len, stream: stream.clone(), driver, element: PhantomData };
        if bytes > mapped_bytes {
            return Err(Error::Invalid("the handle is damaged: its size is more than its memory"));
        }
        Ok(imported)
    }

    /// Its address in this process. Work that is queued with it must finish before the drop.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl<T> Drop for Imported<T> {
    fn drop(&mut self) {
        if let Ok(_scope) = Scope::enter(&self.driver) {
            // SAFETY: `open` mapped it, and every use has been waited for.
            _ = unsafe { self.driver.close_import(self.address) };
        }
    }
}

impl<T> DeviceSlice<T> for Imported<T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl<T> DevicePtr<T> for Imported<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::sync_stream(stream))
    }
}

impl<T> DevicePtrMut<T> for Imported<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::sync_stream(stream))
    }
}
