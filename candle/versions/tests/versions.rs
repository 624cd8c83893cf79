//! One binary with three versions of cudarc: an engine's two, and cupool's own, which here loads the
//! driver at run time.

use cupool_candle::cupool::{self, MIB, Pool};

const BUDGET: u64 = 64 * MIB;
const BYTES: usize = 40 << 20;

/// candle 0.8's cudarc looks the driver's functions up at run time, whatever its features.
fn looked_up(pool: &Pool) {
    use cudarc13::driver::{CudaDevice, result};
    for device in [CudaDevice::new(0).unwrap(), CudaDevice::new_with_stream(0).unwrap()] {
        let slice = device.alloc_zeros::<u8>(BYTES).unwrap();
        assert_eq!(pool.stats().requested_bytes, BYTES as u64);
        assert_eq!(result::mem_get_info().unwrap(), (BUDGET as usize - BYTES, BUDGET as usize));
        assert!(device.alloc_zeros::<u8>(BYTES).is_err());
        assert_eq!(device.dtoh_sync_copy(&slice.slice(..2)).unwrap(), [0, 0]);
    }
}

/// candle 0.9's is linked to them.
fn linked(pool: &Pool) {
    let context = cudarc16::driver::CudaContext::new(0).unwrap();
    for stream in [context.default_stream(), context.new_stream().unwrap()] {
        let _slice = stream.alloc_zeros::<u8>(BYTES).unwrap();
        assert_eq!(pool.stats().requested_bytes, BYTES as u64);
    }
}

#[test]
#[ignore = "needs a driver: run candle/check"]
fn older_versions_of_cudarc_allocate_from_the_pool() {
    // An engine may have looked the functions up, and allocated, before the pool is installed.
    let earlier = cudarc13::driver::CudaDevice::new(0).unwrap().alloc_zeros::<u8>(100).unwrap();
    let context = cupool::context(0).unwrap();
    let pool = cupool_candle::install(Pool::device(&context).budget(BUDGET)).unwrap();
    looked_up(&pool);
    linked(&pool);
    drop(earlier);
    assert_eq!((pool.stats().allocations, pool.stats().frees), (4, 4));
    context.synchronize().unwrap();
}
