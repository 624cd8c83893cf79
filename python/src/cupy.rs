//! The functions of CuPy's `CFunctionAllocator`. None of them unwinds.
//!
//! CuPy calls them with Python's lock held, which a host callback may need. So they serve only what
//! needs no wait, and cupool/cupy.py makes any other request without that lock.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::{Arc, OnceLock};

use cupool_capi::ffi::contain;
use cupool_capi::{Error, Result};

use crate::adapter::MAX_DEVICES;
use crate::ffi::{AnyPool, Reply, reply, with_pool};

/// One allocator's pools. Each live block holds a reference to it, as the Python object does.
struct Pools {
    /// CuPy's own function, which gives a device's current stream.
    current_stream: extern "C" fn(c_int) -> isize,
    /// `PyEval_SaveThread` and `PyEval_RestoreThread`.
    unlock_python: extern "C" fn() -> *mut c_void,
    lock_python: extern "C" fn(*mut c_void),
    devices: [OnceLock<Arc<AnyPool>>; MAX_DEVICES],
}

impl Pools {
    #[inline]
    fn pool(&self, device: c_int) -> Result<&AnyPool> {
        let pool = self.devices.get(device as usize).and_then(OnceLock::get);
        pool.map(|pool| &**pool).ok_or(Error::Invalid("the allocator has no pool on this device"))
    }
}

/// Makes an allocator with one reference, which `cupool_cupy_release` gives up.
#[unsafe(no_mangle)]
extern "C" fn cupool_cupy_create(
    current_stream: extern "C" fn(c_int) -> isize,
    unlock_python: extern "C" fn() -> *mut c_void,
    lock_python: extern "C" fn(*mut c_void),
) -> *const Pools {
    let devices = [const { OnceLock::new() }; MAX_DEVICES];
    Arc::into_raw(Arc::new(Pools { current_stream, unlock_python, lock_python, devices }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_cupy_release(pools: *const Pools) -> Option<Box<Reply>> {
    reply(|| {
        // SAFETY: the caller gives up a reference that `Arc::into_raw` made.
        drop(unsafe { Arc::from_raw(pools) });
        Ok(())
    })
}

/// Allocates from `pool`, which becomes the device's pool if it has none. It may wait.
#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_cupy_alloc(
    pools: *const Pools,
    pool: *const AnyPool,
    device: c_int,
    address: &mut u64,
    bytes: usize,
    stream: u64,
) -> Option<Box<Reply>> {
    // SAFETY: the caller holds a reference to each, which `Arc::into_raw` made, and its stream.
    reply(|| unsafe {
        let devices = &(*pools).devices;
        let slot =
            devices.get(device as usize).ok_or(Error::Invalid("no device has this index"))?;
        if slot.get().is_none() {
            // This may be PyTorch's pool, which is open only to the peers that PyTorch has named.
            with_pool!(&*pool, |it| it.open_to_all_peers())?;
        }
        let pool = slot.get_or_init(|| {
            Arc::increment_strong_count(pool);
            Arc::from_raw(pool)
        });
        *address = with_pool!(&**pool, |it| it.alloc(bytes, stream))?;
        Arc::increment_strong_count(pools);
        Ok(())
    })
}

/// Gives zero if it would have to wait.
#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_cupy_try_alloc(
    pools: *const Pools,
    bytes: usize,
    device: c_int,
) -> u64 {
    // SAFETY: the Python object holds a reference that `Arc::into_raw` made, and CuPy its current stream.
    let attempt = || unsafe {
        let pool = (*pools).pool(device).ok()?;
        let stream = ((*pools).current_stream)(device) as u64;
        with_pool!(pool, |it| it.try_alloc(bytes, stream))
            .inspect(|_| Arc::increment_strong_count(pools))
    };
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(attempt)).ok().flatten().unwrap_or(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_cupy_free(pools: *const Pools, address: u64, device: c_int) {
    let freed = contain(|| {
        // SAFETY: the block gives up the reference that it was given.
        let pools = unsafe { Arc::from_raw(pools) };
        let freed = with_pool!(pools.pool(device)?, |it| it.free(address));
        // The end of a pool waits for the device.
        if let Some(Pools { unlock_python, lock_python, devices, .. }) = Arc::into_inner(pools) {
            let thread = unlock_python();
            _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(devices)));
            lock_python(thread);
        }
        freed
    });
    if let Err(error) = freed {
        _ = writeln!(std::io::stderr(), "cupool: {error}");
    }
}
