//! Checksums of device memory, computed on the device at the speed of its memory.
//!
//! The kernel in `checksum.ptx` reads a range as words of 16 bytes. It scrambles each word with a key that
//! comes from the seed and the word's address, and adds up the results in two halves of 64 bits. The scrambling
//! maps words one to one, so any change within one word changes the sum for certain. Any other change, such as two
//! words that trade places, goes unnoticed only if both halves come out the same by chance. The function is not
//! cryptographic.

use std::ffi::{CStr, c_void};
use std::ops::Range;

use super::Cuda;
use super::api::{Handle, Modules, check, output};
use crate::driver::{Driver, DriverResult, RawStream, unsupported};

const PTX: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("checksum.ptx"), "\0").as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("the text has a zero in it"),
    };

/// These two are as `checksum.ptx` declares them: the entries of its table, and the threads that sum one range.
const TABLE_ENTRIES: usize = 4096;
const THREADS: u32 = 1024;

/// The caller of each method has entered the context.
impl Cuda {
    /// Loads the kernel for this one call. The driver keeps the compiled code, so a later load takes 0.2 ms, and a
    /// sleeping process does not pay for the module with 2 MiB of the card.
    ///
    /// # Safety
    /// As for [`Driver::checksum`].
    pub(super) unsafe fn sum_ranges(
        &self,
        ranges: &[Range<u64>],
        seed: u64,
        sums: &mut [u128],
        stream: RawStream,
    ) -> DriverResult {
        let Some(api) = &self.0.api.modules else { return unsupported("a checksum") };
        // SAFETY: the text is PTX, and the module is this call's own. Unloading it waits for its kernel.
        unsafe {
            let module = output(|it| check("cuModuleLoadData", (api.load)(it, PTX.as_ptr())))?;
            let mut batches = ranges.chunks(TABLE_ENTRIES).zip(sums.chunks_mut(TABLE_ENTRIES));
            let summed = batches.try_for_each(|it| self.sum_batch((api, module), it, seed, stream));
            _ = (api.unload)(module);
            summed
        }
    }

    /// # Safety
    /// As for [`Driver::checksum`]. The module is `PTX`, and its table has room for the ranges.
    unsafe fn sum_batch(
        &self,
        (api, module): (&Modules, Handle),
        (ranges, sums): (&[Range<u64>], &mut [u128]),
        mut seed: u64,
        stream: RawStream,
    ) -> DriverResult {
        for (entry, range) in sums.iter_mut().zip(ranges) {
            *entry = u128::from(range.end - range.start) << 64 | u128::from(range.start);
        }
        let (bytes, mut arguments) = (size_of_val(sums) as u64, [(&raw mut seed).cast::<c_void>()]);
        // SAFETY: the caller's promise. The kernel takes one 64-bit argument, and each call writes only its local.
        unsafe {
            let kernel = output(|it| {
                check("cuModuleGetFunction", (api.function)(it, module, c"checksum".as_ptr()))
            })?;
            let table = output(|it| {
                check("cuModuleGetGlobal", (api.global)(it, &mut 0, module, c"table".as_ptr()))
            })?;
            self.upload(table, sums.as_ptr().cast(), bytes, stream)?;
            let (blocks, queue, none) = (sums.len() as u32, stream.0 as _, std::ptr::null_mut());
            let code = (api.launch)(
                kernel,
                blocks,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                queue,
                arguments.as_mut_ptr(),
                none,
            );
            check("cuLaunchKernel", code)?;
            self.download(sums.as_mut_ptr().cast(), table, bytes, stream)
        }
    }
}
