//! Segments of pinned memory. The caller of each method has entered the context.

pub(super) use platform::memory;

/// The flags of `cuMemHostAlloc` and `cuMemHostRegister` that let every context's kernels use the memory.
const PORTABLE_AND_MAPPED: u32 = 1 | 2;

/// There are two kinds of segment, and a free tells them apart by the address alone:
///
/// | kind | made by | its address |
/// |---|---|---|
/// | registered | a `Mapping`, which records its size, and `cuMemHostRegister` | is a multiple of 2 MiB |
/// | the driver's | `cuMemHostAlloc`, if it is small or cannot be registered | never is |
#[cfg(target_os = "linux")]
mod platform {
    use std::ffi::CStr;

    use super::PORTABLE_AND_MAPPED;
    use crate::driver::cuda::Cuda;
    use crate::driver::cuda::api::{Registration, call, check, output};
    use crate::driver::pinning::{
        Cpus, HUGE_PAGE_BYTES, Mapping, available_bytes, has_room, touch,
    };
    use crate::driver::{DriverError, DriverResult, os};

    /// `cuMemHostAlloc` often returns a multiple of 2 MiB, so a segment starts this far into its allocation.
    const LEAD_BYTES: u64 = 256;

    /// A request up to this size is not checked against the available memory, because the wait for
    /// the device needs one even when the host is full.
    const UNCHECKED_BYTES: usize = 4096;

    const HOST_IS_FULL: DriverError =
        DriverError { call: "pinning host memory", code: DriverError::OUT_OF_MEMORY };

    /// The bytes that could be pinned now, and the host's total.
    pub(crate) fn memory() -> (u64, u64) {
        let (_, total_bytes) = os::memory();
        (available_bytes(total_bytes), total_bytes)
    }

    fn is_registered(address: u64) -> bool {
        address.is_multiple_of(HUGE_PAGE_BYTES as u64)
    }

    impl Cuda {
        pub(in crate::driver::cuda) fn allocate_pinned(&self, bytes: usize) -> DriverResult<u64> {
            if bytes > UNCHECKED_BYTES && !has_room(bytes as u64) {
                return Err(HOST_IS_FULL);
            }
            if bytes >= HUGE_PAGE_BYTES
                && let Some(calls) = self.registration()
                && let Some(mut mapping) = Mapping::new(bytes)
            {
                if !touch(&mut mapping, &self.nearby_cpus(calls), &has_room) {
                    return Err(HOST_IS_FULL);
                }
                let address = mapping.address() as u64;
                // SAFETY: the range is the mapping's, which stays mapped if the call succeeds.
                if unsafe { (calls.register)(address, mapping.bytes(), PORTABLE_AND_MAPPED) } == 0 {
                    return Ok(mapping.into_address() as u64);
                }
            }
            self.allocate_from_driver(bytes)
        }

        /// After an error the segment is still there.
        ///
        /// # Safety
        /// The address came from `allocate_pinned` in this process, and nothing uses the segment.
        pub(in crate::driver::cuda) unsafe fn free_pinned(&self, address: u64) -> DriverResult {
            // SAFETY: the caller's promise. The memory is unmapped only once the driver has let it go.
            unsafe {
                match self.0.api.registration.filter(|_| is_registered(address)) {
                    Some(calls) => check("cuMemHostUnregister", (calls.unregister)(address))
                        .map(|()| drop(Mapping::from_address(address as usize))),
                    None => call!(self, cuMemFreeHost(address - LEAD_BYTES)),
                }
            }
        }

        fn allocate_from_driver(&self, bytes: usize) -> DriverResult<u64> {
            let bytes_with_lead = bytes.saturating_add(LEAD_BYTES as usize);
            // SAFETY: writes only the local.
            let start = output(|start| unsafe {
                call!(self, cuMemHostAlloc(start, bytes_with_lead, PORTABLE_AND_MAPPED))
            })?;
            if !is_registered(start + LEAD_BYTES) {
                return Ok(start + LEAD_BYTES);
            }
            // The segment would pass for a registered one. Holding it makes the driver choose another address.
            let other = self.allocate_from_driver(bytes);
            // SAFETY: the allocation is new, and nothing uses it.
            _ = unsafe { call!(self, cuMemFreeHost(start)) };
            other
        }

        /// The functions, if the device can use registered memory at the host's own addresses.
        fn registration(&self) -> Option<Registration> {
            const CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: u32 = 91;
            const HOST_REGISTER_SUPPORTED: u32 = 99;
            let has = |attribute| {
                // SAFETY: writes only the local.
                output(|it| unsafe {
                    call!(self, cuDeviceGetAttribute(it, attribute, self.device()))
                })
                .is_ok_and(|value| value != 0)
            };
            self.0.api.registration.filter(|_| {
                has(HOST_REGISTER_SUPPORTED) && has(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)
            })
        }

        fn nearby_cpus(&self, calls: Registration) -> Cpus {
            let mut name = [0; 32];
            // SAFETY: writes only the local, whose length it is given. A failure leaves the name empty.
            unsafe { (calls.bus_id)(name.as_mut_ptr(), name.len() as i32, self.device()) };
            let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
            Cpus::near(name.to_str().unwrap_or_default())
        }
    }
}

/// Every segment comes from `cuMemHostAlloc`.
#[cfg(not(target_os = "linux"))]
mod platform {
    use super::PORTABLE_AND_MAPPED;
    use crate::driver::DriverResult;
    use crate::driver::cuda::Cuda;
    use crate::driver::cuda::api::{call, output};
    pub(crate) use crate::driver::os::memory;

    impl Cuda {
        pub(in crate::driver::cuda) fn allocate_pinned(&self, bytes: usize) -> DriverResult<u64> {
            // SAFETY: writes only the local.
            output(|it| unsafe { call!(self, cuMemHostAlloc(it, bytes, PORTABLE_AND_MAPPED)) })
        }

        /// # Safety
        /// The address came from `allocate_pinned`, and nothing uses the segment.
        pub(in crate::driver::cuda) unsafe fn free_pinned(&self, address: u64) -> DriverResult {
            // SAFETY: the caller's promise.
            unsafe { call!(self, cuMemFreeHost(address)) }
        }
    }
}
