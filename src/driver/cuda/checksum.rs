//! Checksums of device memory, computed on the device at the speed of its memory.
//!
//! The kernel in `checksum.ptx` reads a range as words of 16 bytes. It scrambles each word with a key that
//! comes from the seed and the word's address, and adds up the results in two halves of 64 bits. The scrambling
//! maps words one to one, so any change within one word changes the sum for certain. Any other change, such as two
//! words that trade places, goes unnoticed only if both halves come out the same by chance. The function is not
//! cryptographic.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;

use super::Cuda;
use super::api::{Handle, Modules, check, output};
use crate::driver::{Driver, DriverResult, RawStream, Scope, unsupported};

const PTX: &str = concat!(include_str!("checksum.ptx"), "\0");

/// These two are as `checksum.ptx` declares them: the entries of its table, and the threads that sum one range.
const TABLE_ENTRIES: usize = 4096;
const THREADS: u32 = 1024;

/// The kernel's module. It is loaded by the first checksum and then kept, since unloading it waits for the device.
pub(super) struct Module {
    /// A separate `Cuda` for the same context. A clone of the module's owner would make a cycle of references.
    driver: Cuda,
    calls: Modules,
    handle: Handle,
}

impl Drop for Module {
    fn drop(&mut self) {
        if let Ok(_scope) = Scope::enter(&self.driver) {
            // SAFETY: the module is this value's own, and the driver waits for any launch of its kernel.
            unsafe { (self.calls.unload)(self.handle) };
        }
    }
}

/// The caller of each method has entered the context.
impl Module {
    pub(super) fn load(driver: Cuda) -> DriverResult<Self> {
        let Some(calls) = driver.0.api.modules else { return unsupported("a checksum") };
        // SAFETY: the text is PTX and ends in a zero, and the call writes only the local.
        let load = |it: &mut _| unsafe { (calls.load)(it, PTX.as_ptr().cast()) };
        let handle = output(|it| check("cuModuleLoadData", load(it)))?;
        Ok(Self { driver, calls, handle })
    }

    /// The borrow is exclusive, since the module has one table.
    ///
    /// # Safety
    /// As for [`Driver::checksum`].
    pub(super) unsafe fn sum(
        &mut self,
        ranges: &[Range<u64>],
        mut seed: u64,
        sums: &mut [u128],
        stream: RawStream,
    ) -> DriverResult {
        let Self { driver, calls, handle } = &*self;
        // SAFETY: the module is loaded, and each call writes only its local.
        let (kernel, table) = unsafe {
            let function = |it: &mut _| (calls.function)(it, *handle, c"checksum".as_ptr());
            let global = |it: &mut _| (calls.global)(it, &mut 0, *handle, c"table".as_ptr());
            (
                output(|it| check("cuModuleGetFunction", function(it)))?,
                output(|it| check("cuModuleGetGlobal", global(it)))?,
            )
        };
        let mut arguments = [(&raw mut seed).cast::<c_void>()];
        for (ranges, sums) in ranges.chunks(TABLE_ENTRIES).zip(sums.chunks_mut(TABLE_ENTRIES)) {
            for (entry, range) in sums.iter_mut().zip(ranges) {
                *entry = u128::from(range.end - range.start) << 64 | u128::from(range.start);
            }
            let (bytes, blocks) = (size_of_val(sums) as u64, sums.len() as u32);
            let (queue, arguments) = (stream.0 as _, arguments.as_mut_ptr());
            // SAFETY: the caller's promise. The table has room for the batch, and the kernel takes one 64-bit argument.
            unsafe {
                driver.upload(table, sums.as_ptr().cast(), bytes, stream)?;
                let code = (calls.launch)(
                    kernel,
                    blocks,
                    1,
                    1,
                    THREADS,
                    1,
                    1,
                    0,
                    queue,
                    arguments,
                    null_mut(),
                );
                check("cuLaunchKernel", code)?;
                driver.download(sums.as_mut_ptr().cast(), table, bytes, stream)?;
            }
        }
        Ok(())
    }
}
