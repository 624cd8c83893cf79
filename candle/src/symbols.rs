//! The driver's functions that this crate defines in its place, and the driver's own.
//!
//! A definition in the binary wins over the driver's when it is linked. Each is hidden, so that it
//! is not exported and no shared library binds to it. Rust has no attribute for that, and so each
//! is a jump in assembly, which link-time optimisation also leaves alone.

use std::ffi::c_void;
use std::sync::OnceLock;

use cudarc::driver::sys::{CUresult, CUstream};

use crate::route;

/// A `CUresult`. A newer driver may give one that the enum lacks.
pub(crate) type Code = u32;

pub(crate) const SUCCESS: Code = CUresult::CUDA_SUCCESS as Code;
const NOT_FOUND: Code = CUresult::CUDA_ERROR_NOT_FOUND as Code;

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp {}"
    };
}
#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        "b {}"
    };
}

/// The address of the driver's function with this name, which ends in a NUL, or zero.
fn find(name: &str) -> usize {
    // SAFETY: both names are strings. The driver is linked, and so is loaded for good.
    unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if driver.is_null() { 0 } else { libc::dlsym(driver, name.as_ptr().cast()).addr() }
    }
}

/// Defines each symbol as its body, and a function of the same name in `driver` that calls the driver's.
macro_rules! define {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {
        #[allow(non_snake_case, reason = "the names are the driver's")]
        pub(crate) mod driver {
            use super::*;

            $(pub(crate) unsafe fn $name($($argument: $kind),*) -> Code {
                static ADDRESS: OnceLock<usize> = OnceLock::new();
                type Function = unsafe extern "C" fn($($kind),*) -> Code;
                let address = *ADDRESS.get_or_init(|| find(concat!(stringify!($name), "\0")));
                // SAFETY: the type is cuda.h's, and the caller keeps the driver's contract.
                unsafe {
                    let function = std::mem::transmute::<usize, Option<Function>>(address);
                    function.map_or(NOT_FOUND, |function| function($($argument),*))
                }
            })*
        }

        $(
            #[allow(non_snake_case, reason = "the name is the driver's")]
            unsafe extern "C" fn $name($($argument: $kind),*) -> Code {
                // SAFETY: the caller keeps the driver's contract, which is all that a body needs.
                let body = std::panic::AssertUnwindSafe(|| unsafe { $body });
                std::panic::catch_unwind(body).unwrap_or(CUresult::CUDA_ERROR_UNKNOWN as Code)
            }

            std::arch::global_asm!(
                ".pushsection .text.cupool_candle, \"ax\", @progbits",
                ".balign 16",
                concat!(".globl ", stringify!($name)),
                concat!(".hidden ", stringify!($name)),
                concat!(".type ", stringify!($name), ", @function"),
                concat!(stringify!($name), ":"),
                jump!(),
                ".popsection",
                sym $name,
            );
        )*
    };
}

define! {
    fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: CUstream) {
        let served = if address.is_null() { None } else { route::allocate(bytes, stream) };
        match served {
            Some(served) => served.map(|found| *address = found).err().unwrap_or(SUCCESS),
            None => driver::cuMemAllocAsync(address, bytes, stream),
        }
    }

    fn cuMemFreeAsync(address: u64, stream: CUstream) {
        route::free(address, Some(stream)).unwrap_or_else(|| driver::cuMemFreeAsync(address, stream))
    }

    fn cuMemFree_v2(address: u64) {
        route::free(address, None).unwrap_or_else(|| driver::cuMemFree_v2(address))
    }

    fn cuStreamCreate(stream: *mut CUstream, flags: u32) {
        route::create_stream(stream, || driver::cuStreamCreate(stream, flags))
    }

    fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: u32, priority: i32) {
        route::create_stream(stream, || driver::cuStreamCreateWithPriority(stream, flags, priority))
    }

    fn cuStreamDestroy_v2(stream: CUstream) {
        route::destroy_stream(stream).unwrap_or_else(|| driver::cuStreamDestroy_v2(stream))
    }

    fn cuStreamBeginCapture_v2(stream: CUstream, mode: u32) {
        route::begin_capture(stream, || driver::cuStreamBeginCapture_v2(stream, mode))
    }

    fn cuStreamEndCapture(stream: CUstream, graph: *mut *mut c_void) {
        route::through_gates(|| driver::cuStreamEndCapture(stream, graph))
    }
}
