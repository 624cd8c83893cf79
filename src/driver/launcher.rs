//! Launching a kernel, on the drivers that have any.

use std::ffi::c_void;
use std::ptr::{from_ref, with_exposed_provenance, with_exposed_provenance_mut};

use cudarc::driver::LaunchConfig;

use super::{Driver, DriverResult};

/// The most arguments of one launch.
pub(crate) const MAX_ARGUMENTS: usize = 128;

/// One argument of a kernel: a range of memory, or a value.
#[derive(Debug)]
pub struct Argument {
    /// The memory's address, or that of the borrowed value.
    address: u64,
    bytes: u64,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Value,
    Read,
    Written,
}

impl Argument {
    /// The value must stay borrowed for as long as the result is used.
    pub(crate) fn of_value<T>(value: &T) -> Self {
        let address = from_ref(value).expose_provenance() as u64;
        Self { address, bytes: size_of::<T>() as u64, kind: Kind::Value }
    }

    pub(crate) fn of_memory(address: u64, bytes: u64, is_written: bool) -> Self {
        Self { address, bytes, kind: if is_written { Kind::Written } else { Kind::Read } }
    }

    pub(crate) fn duplicate(&self) -> Self {
        Self { ..*self }
    }

    /// Its addresses, if it is memory.
    pub fn memory(&self) -> Option<std::ops::Range<u64>> {
        (self.kind != Kind::Value).then_some(self.address..self.address + self.bytes)
    }

    /// Whether it is memory that the kernel may write.
    pub fn is_written(&self) -> bool {
        self.kind == Kind::Written
    }

    /// Its value, if it is one of that size. That it is a `T` is a promise of whoever launches the kernel.
    pub fn value<T: Copy>(&self) -> Option<T> {
        let fits = self.kind == Kind::Value && self.bytes == size_of::<T>() as u64;
        // SAFETY: only a launch lends an argument, while its value is borrowed and under that promise.
        fits.then(|| unsafe {
            with_exposed_provenance::<T>(self.address as usize).read_unaligned()
        })
    }

    /// What `cuLaunchKernel` takes for it.
    pub(super) fn parameter(&self) -> *mut c_void {
        match self.kind {
            Kind::Value => with_exposed_provenance_mut(self.address as usize),
            _ => from_ref(&self.address).cast_mut().cast(),
        }
    }
}

/// A driver that runs kernels.
///
/// # Safety
/// A launch must only queue work on its stream.
pub unsafe trait Launcher: Driver {
    /// A kernel that is ready to be launched.
    type Kernel;

    /// `cuLaunchKernel`, or `cuLaunchCooperativeKernel`, in the stream's context. Needs no `enter`.
    ///
    /// # Safety
    /// The arguments must be the kernel's, and it must use its memory only as they allow.
    unsafe fn launch(
        stream: &Self::Stream,
        kernel: &Self::Kernel,
        config: LaunchConfig,
        is_cooperative: bool,
        arguments: &[Argument],
    ) -> DriverResult;
}
