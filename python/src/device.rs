//! What a framework's rules need of a driver, beyond what a pool does.

use cupool::cudarc::driver::sys;
use cupool::driver::{Capture, DriverResult, RawStream, entered};
#[cfg(feature = "sim")]
use cupool::sim::Sim;
use cupool::{Cuda, DriverError, Host};
use cupool_capi::{BorrowStream, Result, open_device};

/// A driver that can serve a framework.
pub trait Device: BorrowStream {
    /// Runs `calls` where a default stream's handle means what it does to the caller: in the thread's
    /// own context if that is of this device, as a green context is, and otherwise in this one.
    fn as_caller<T>(&self, calls: impl FnOnce(&Self) -> DriverResult<T>) -> DriverResult<T> {
        entered(self, || calls(self))
    }

    /// The device's ordinal.
    fn number(&self) -> usize {
        0
    }

    /// The ordinals of the other devices that the process has used.
    fn others_in_use(&self) -> DriverResult<Vec<usize>> {
        Ok(Vec::new())
    }

    /// The ordinal of a stream's device, if the driver tells it. A default stream's handle does not say.
    ///
    /// # Safety
    /// The stream is alive.
    unsafe fn number_of(&self, _stream: RawStream) -> Option<usize> {
        None
    }

    /// The driver of another device. Opening it makes a context there, if the process has none.
    fn other(&self, _ordinal: usize) -> DriverResult<Self> {
        Err(NO_SUCH_DEVICE)
    }
}

const NO_SUCH_DEVICE: DriverError = DriverError { call: "opening another device", code: 101 };

impl Device for Host {}

impl Device for Cuda {
    #[inline]
    fn as_caller<T>(&self, calls: impl FnOnce(&Self) -> DriverResult<T>) -> DriverResult<T> {
        let (ours, mut context, mut device) = (self.context(), std::ptr::null_mut(), -1);
        // SAFETY: the calls write only the locals, and after a failure leave them as they are.
        unsafe {
            sys::cuCtxGetCurrent(&mut context);
            if context == ours.cu_ctx() {
                return calls(self);
            }
            sys::cuCtxGetDevice(&mut device);
        }
        if device == ours.cu_device() { calls(self) } else { entered(self, || calls(self)) }
    }

    fn number(&self) -> usize {
        self.context().ordinal()
    }

    fn others_in_use(&self) -> DriverResult<Vec<usize>> {
        let (mut count, mut others) = (0, Vec::new());
        // SAFETY: it writes only the local.
        check("cuDeviceGetCount", unsafe { sys::cuDeviceGetCount(&mut count) })?;
        for device in (0..count).filter(|&device| device != self.context().cu_device()) {
            let (mut flags, mut is_active) = (0, 0);
            // SAFETY: it writes only the locals.
            let code =
                unsafe { sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active) };
            check("cuDevicePrimaryCtxGetState", code)?;
            others.extend((is_active != 0).then_some(device as usize));
        }
        Ok(others)
    }

    unsafe fn number_of(&self, stream: RawStream) -> Option<usize> {
        let (mut context, mut device) = (std::ptr::null_mut(), -1);
        if stream.0 <= RawStream::PER_THREAD.0 {
            return None;
        }
        // SAFETY: the stream is alive, and so its context is. The calls write only the locals, and the
        // pop undoes the push.
        unsafe {
            sys::cuStreamGetCtx(stream.0 as _, &mut context).result().ok()?;
            sys::cuCtxPushCurrent_v2(context).result().ok()?;
            sys::cuCtxGetDevice(&mut device);
            sys::cuCtxPopCurrent_v2(&mut context);
        }
        usize::try_from(device).ok()
    }

    fn other(&self, ordinal: usize) -> DriverResult<Self> {
        open_device(ordinal).map_err(|_| NO_SUCH_DEVICE)
    }
}

#[cfg(feature = "sim")]
impl Device for Sim {
    fn as_caller<T>(&self, calls: impl FnOnce(&Self) -> DriverResult<T>) -> DriverResult<T> {
        match self.current().filter(|current| current.ordinal() == self.ordinal()) {
            Some(current) => calls(&current),
            None => entered(self, || calls(self)),
        }
    }

    fn number(&self) -> usize {
        self.ordinal()
    }

    fn others_in_use(&self) -> DriverResult<Vec<usize>> {
        Ok(self.other_devices().iter().map(Self::ordinal).collect())
    }

    unsafe fn number_of(&self, stream: RawStream) -> Option<usize> {
        self.device_of(stream)
    }

    fn other(&self, ordinal: usize) -> DriverResult<Self> {
        self.other_devices().into_iter().find(|it| it.ordinal() == ordinal).ok_or(NO_SUCH_DEVICE)
    }
}

pub(crate) fn check(call: &'static str, code: sys::CUresult) -> DriverResult {
    if code == sys::CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    Err(DriverError { call, code: code as u32 })
}

/// What a stream is doing, at the moment when its owner names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    /// It runs its work, and has this id. Unlike a handle, an id is never given to another stream.
    Eager(u64),
    /// Its work goes into the capture with this id. CUDA does not tell its own id meanwhile.
    Capturing(u64),
    /// CUDA does not say which stream it is, as after a failed capture.
    Unknown,
}

/// # Safety
/// The caller has just been given the stream by its owner, so it is alive.
#[inline]
pub(crate) unsafe fn activity_of<D: Device>(device: &D, stream: RawStream) -> Result<Activity> {
    // SAFETY: the caller's promise. A stream is asked for its id only outside a capture.
    let asked = device.as_caller(|driver| unsafe {
        Ok(match driver.capture(stream)? {
            Capture::None => driver.stream_id(stream).map_or(Activity::Unknown, Activity::Eager),
            Capture::Active(id) => Activity::Capturing(id),
            Capture::Blocked => Activity::Unknown,
        })
    });
    Ok(asked.map_err(cupool::Error::from)?)
}
