//! The driver's functions that this crate defines in its place, and the driver's own.
//!
//! A definition in the binary wins over the driver's when it is linked. Each is hidden, so that it
//! is not exported and no shared library binds to it. Rust has no attribute for that, and so each
//! is a jump in assembly, which link-time optimisation also leaves alone.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{CUmemoryPool, CUresult, CUstream};

use crate::release::{current_device, with_room};
use crate::{available, capture, graph_memory, lookup, release, route};

/// A `CUresult`. A newer driver may give one that the enum lacks.
pub(crate) type Code = u32;

pub(crate) const SUCCESS: Code = CUresult::CUDA_SUCCESS as Code;
pub(crate) const OUT_OF_MEMORY: Code = CUresult::CUDA_ERROR_OUT_OF_MEMORY as Code;
const NOT_FOUND: Code = CUresult::CUDA_ERROR_NOT_FOUND as Code;

/// Defines the symbol of this name as a jump to the function of this name.
macro_rules! hidden_symbol {
    ($name:ident) => {
        #[cfg(target_arch = "x86_64")]
        hidden_symbol!($name, "jmp {}");
        #[cfg(target_arch = "aarch64")]
        hidden_symbol!($name, "b {}");
    };
    ($name:ident, $jump:literal) => {
        std::arch::global_asm!(
            ".pushsection .text.cupool_candle, \"ax\", @progbits",
            ".balign 16",
            concat!(".globl ", stringify!($name)),
            concat!(".hidden ", stringify!($name)),
            concat!(".type ", stringify!($name), ", @function"),
            concat!(stringify!($name), ":"),
            $jump,
            ".popsection",
            sym $name,
        );
    };
}
pub(crate) use hidden_symbol;

/// The address of the driver's function with this name, which ends in a NUL, or zero.
fn find(name: &str) -> usize {
    CStr::from_bytes_with_nul(name.as_bytes()).map_or(0, |name| lookup::drivers_own(name).addr())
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

            hidden_symbol!($name);
        )*

        /// This crate's function with the name of one of the driver's.
        pub(crate) fn definition(name: &CStr) -> Option<*mut c_void> {
            match name.to_str().ok()? {
                $(stringify!($name) => Some($name as *mut c_void),)*
                _ => None,
            }
        }
    };
}

/// The start of `CUmemAllocationProp`, whose fields cudarc's versions spell differently.
#[repr(C)]
pub(crate) struct PageProperties {
    kind: u32,
    handle_types: u32,
    location_kind: u32,
    location: i32,
}

impl PageProperties {
    fn device(&self) -> Option<i32> {
        const ON_A_DEVICE: u32 = 1;
        (self.location_kind == ON_A_DEVICE).then_some(self.location)
    }
}

define! {
    fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: CUstream) {
        let mut served = if address.is_null() { None } else { route::allocate(bytes, stream) };
        if served == Some(Err(OUT_OF_MEMORY)) && graph_memory::release_idle() {
            served = route::allocate(bytes, stream);
        }
        match served {
            Some(served) => served.map(|found| *address = found).err().unwrap_or(SUCCESS),
            None => with_room(current_device, Some(bytes), || driver::cuMemAllocAsync(address, bytes, stream)),
        }
    }

    fn cuMemFreeAsync(address: u64, stream: CUstream) {
        route::free(address, Some(stream)).unwrap_or_else(|| driver::cuMemFreeAsync(address, stream))
    }

    fn cuMemFree_v2(address: u64) {
        route::free(address, None).unwrap_or_else(|| driver::cuMemFree_v2(address))
    }

    fn cuMemGetInfo_v2(free: *mut u64, total: *mut u64) {
        // The driver lets either pointer be null.
        let (mut card_free, mut card_total) = (0, 0);
        let code = driver::cuMemGetInfo_v2(&mut card_free, &mut card_total);
        if code != SUCCESS {
            return code;
        }
        available::report(card_free, card_total).map_or_else(route::fail, |(free_bytes, total_bytes)| {
            free.as_mut().into_iter().for_each(|free| *free = free_bytes);
            total.as_mut().into_iter().for_each(|total| *total = total_bytes);
            SUCCESS
        })
    }

    fn cuMemPoolTrimTo(pool: CUmemoryPool, kept_bytes: u64) {
        release::trim(pool, kept_bytes).map_or_else(route::fail, |()| driver::cuMemPoolTrimTo(pool, kept_bytes))
    }

    fn cuMemAlloc_v2(address: *mut u64, bytes: usize) {
        with_room(current_device, Some(bytes), || driver::cuMemAlloc_v2(address, bytes))
    }

    fn cuMemAllocPitch_v2(address: *mut u64, pitch: *mut usize, width: usize, height: usize, element_bytes: u32) {
        // Rows are padded by an amount that only the driver knows.
        with_room(current_device, None, || driver::cuMemAllocPitch_v2(address, pitch, width, height, element_bytes))
    }

    fn cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, pool: CUmemoryPool, stream: CUstream) {
        with_room(current_device, Some(bytes), || driver::cuMemAllocFromPoolAsync(address, bytes, pool, stream))
    }

    fn cuMemCreate(page: *mut u64, bytes: usize, properties: *const PageProperties, flags: u64) {
        let device = || properties.as_ref()?.device();
        with_room(device, Some(bytes), || driver::cuMemCreate(page, bytes, properties, flags))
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
        capture::begin(stream, || driver::cuStreamBeginCapture_v2(stream, mode))
    }

    fn cuStreamEndCapture(stream: CUstream, graph: *mut *mut c_void) {
        capture::end(stream, || driver::cuStreamEndCapture(stream, graph))
    }

    fn cuGraphInstantiateWithFlags(executable: *mut *mut c_void, graph: *mut c_void, flags: u64) {
        let flags = capture::instantiation_flags(flags);
        with_room(current_device, None, || driver::cuGraphInstantiateWithFlags(executable, graph, flags))
    }

    fn cuGraphUpload(executable: *mut c_void, stream: CUstream) {
        graph_memory::map(|| driver::cuGraphUpload(executable, stream))
    }

    fn cuGraphLaunch(executable: *mut c_void, stream: CUstream) {
        graph_memory::map(|| driver::cuGraphLaunch(executable, stream))
    }
}
