//! The ways to set candle up, and how much memory each holds.

use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_core::Device;
use cupool_candle::cupool::cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};
use cupool_candle::cupool::{self, Pool, Recorder};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Setup {
    /// candle as it is shipped
    Shipped,
    /// With no event tracking, and a driver's pool that keeps its memory
    Tuned,
    /// The same, on a created stream
    TunedStream,
    /// As shipped, with the one call to cupool
    CupoolOnly,
    /// cupool on a created stream, with no event tracking
    Cupool,
}

impl Setup {
    pub fn start(self, recorder: Option<Arc<Recorder>>) -> Result<(Device, Memory)> {
        let (context, is_pooled) =
            (cupool::context(0)?, matches!(self, Self::CupoolOnly | Self::Cupool));
        ensure!(is_pooled || recorder.is_none(), "only cupool's set-ups can record");
        let builder =
            recorder.into_iter().fold(Pool::device(&context), |it, recorder| it.recorder(recorder));
        let pool = is_pooled.then(|| cupool_candle::install(builder)).transpose()?;

        let device = match self {
            Self::TunedStream | Self::Cupool => Device::new_cuda_with_stream(0)?,
            _ => Device::new_cuda(0)?,
        };
        if !matches!(self, Self::Shipped | Self::CupoolOnly) {
            // SAFETY: every tensor stays on this device's one stream.
            unsafe { device.as_cuda_device()?.disable_event_tracking() };
        }

        let mut drivers = std::ptr::null_mut();
        // SAFETY: it writes only the local.
        unsafe { sys::cuDeviceGetMemPool(&mut drivers, context.cu_device()).result()? };
        let memory = Memory { device: device.clone(), drivers, pool };
        if matches!(self, Self::Tuned | Self::TunedStream) {
            memory.set(Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX)?;
        }
        Ok((device, memory))
    }
}

/// The driver's pool, and cupool's if there is one.
pub struct Memory {
    device: Device,
    drivers: sys::CUmemoryPool,
    pub pool: Option<Pool>,
}

impl Memory {
    fn set(&self, attribute: Attribute, mut value: u64) -> Result<()> {
        // SAFETY: the device's pool lasts, and each attribute that is set here is a `u64`.
        Ok(unsafe { sys::cuMemPoolSetAttribute(self.drivers, attribute, (&raw mut value).cast()) }
            .result()?)
    }

    /// Gives back what only the making of the weights needed, and starts the peak again.
    pub fn forget_loading(&self) -> Result<()> {
        self.device.synchronize()?;
        if let Some(pool) = &self.pool {
            pool.trim()?;
            pool.reset_peaks();
        }
        // SAFETY: the device's pool lasts.
        unsafe { sys::cuMemPoolTrimTo(self.drivers, 0).result()? };
        self.set(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0)
    }

    pub fn peak_reserved_bytes(&self) -> Result<u64> {
        let (attribute, mut bytes) = (Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0u64);
        // SAFETY: the device's pool lasts, and the attribute is a `u64`.
        unsafe { sys::cuMemPoolGetAttribute(self.drivers, attribute, (&raw mut bytes).cast()) }
            .result()?;
        Ok(bytes + self.pool.as_ref().map_or(0, |pool| pool.stats().peak_reserved_bytes))
    }
}
