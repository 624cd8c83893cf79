//! Once a stream is registered, allocating, freeing and failing leave the host allocator alone.

use cupool_capi::ffi::*;
use cupool_testkit::capi::{CPool, MIB, OK, c, host_config};
use cupool_testkit::host_heap::{Counting, host_allocations};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn no_call_on_a_registered_stream_allocates() {
    let streams = [0, 2, 0x1000];
    let pool = CPool::new(&host_config(256 * MIB)).unwrap();
    for stream in streams {
        assert_eq!(c!(cupool_register_stream(pool, stream as _, 0)), OK);
    }
    let (mut live, mut message) = (vec![0; 50_000], [0; 512]);
    let count = host_allocations(|| {
        for stream in streams {
            live.fill_with(|| pool.malloc(3000, stream).unwrap());
            assert_eq!(pool.malloc(200 * MIB, stream), Err(Status::CupoolErrorOutOfMemory));
            assert!(c!(cupool_last_error(pool, message.as_mut_ptr(), message.len())) > 0);
            for &address in &live {
                assert_eq!(c!(cupool_record_stream(pool, address as _, streams[2] as _)), OK);
                assert_eq!(c!(cupool_free_on_stream(pool, address as _, streams[0] as _)), OK);
                assert_eq!(pool.free(address), Status::CupoolErrorUnknownAddress);
            }
            assert_eq!(pool.free(pool.malloc(256 * MIB, stream).unwrap()), OK);
            assert_eq!(c!(cupool_trim(pool, 0)), OK);
            assert_eq!(pool.stats().requested_bytes, 0);
        }
    });
    assert_eq!(count, 0);
}
