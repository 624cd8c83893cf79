//! A pool driven through the C functions, for the tests and the fuzz target.

pub mod script;

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use cupool_capi::ffi::*;

/// 2^20 bytes, as the C interface counts them.
pub const MIB: usize = 1 << 20;
/// The status of a call that succeeded.
pub const OK: Status = Status::CupoolOk;

/// The settings of a pool of host memory, which needs no GPU.
pub fn host_config(budget_bytes: usize) -> Config {
    Config { memory: CUPOOL_MEMORY_HOST, budget_bytes, ..Config::default() }
}

/// One reference to a pool. Its methods take streams as numbers, which the tests keep alive.
pub struct CPool(pub *mut PoolHandle);

// SAFETY: any thread may use a pool.
unsafe impl Sync for CPool {}

/// Calls a C function whose first argument is the pool.
#[macro_export]
macro_rules! c {
    ($function:ident($pool:expr $(, $argument:expr)*)) => {{
        let pool = $pool.handle();
        #[allow(clippy::macro_metavars_in_unsafe, reason = "only tests call it")]
        // SAFETY: the pool is live, and the tests pass live streams and valid pointers.
        unsafe { $function(pool $(, $argument)*) }
    }};
}
pub use c;

impl CPool {
    /// Calls `cupool_create`, and returns its status and its message if it fails.
    pub fn new(config: &Config) -> Result<Self, (Status, String)> {
        let (mut pool, mut why) = (MaybeUninit::uninit(), [1; 1024]);
        // SAFETY: the pointers are to locals, and the call always writes the handle and the message.
        unsafe {
            let status = cupool_create(Some(&mut pool), Some(config), why.as_mut_ptr(), why.len());
            assert_eq!(pool.assume_init().is_null(), status != OK);
            match status {
                OK => Ok(Self(pool.assume_init())),
                _ => Err((status, CStr::from_ptr(why.as_ptr()).to_str().unwrap().to_owned())),
            }
        }
    }

    /// The pool, as the C functions take it.
    pub fn handle(&self) -> Option<&PoolHandle> {
        // SAFETY: this value holds a reference.
        unsafe { self.0.as_ref() }
    }

    /// Calls `cupool_malloc`, and checks that a failure leaves a null address.
    pub fn malloc(&self, bytes: usize, stream: usize) -> Result<usize, Status> {
        let mut address = MaybeUninit::new(std::ptr::dangling_mut());
        outcome(c!(cupool_malloc(self, Some(&mut address), bytes, stream as _)), address)
    }

    /// As [`malloc`](Self::malloc), with `cupool_malloc_wait`.
    pub fn malloc_wait(&self, bytes: usize, stream: usize, wait_ms: u32) -> Result<usize, Status> {
        let mut address = MaybeUninit::new(std::ptr::dangling_mut());
        let status = c!(cupool_malloc_wait(self, Some(&mut address), bytes, stream as _, wait_ms));
        outcome(status, address)
    }

    /// Calls `cupool_free`.
    pub fn free(&self, address: usize) -> Status {
        c!(cupool_free(self, address as _))
    }

    /// Returns the status, and the size that it says is needed.
    pub fn sleep(&self, keep: usize, keep_bytes: usize) -> (Status, usize) {
        let mut needed = MaybeUninit::new(usize::MAX);
        let status = c!(cupool_sleep(self, keep as _, keep_bytes, Some(&mut needed)));
        // SAFETY: it was initialised above.
        (status, unsafe { needed.assume_init() })
    }

    /// Calls `cupool_get_stats`, which must succeed.
    pub fn stats(&self) -> Statistics {
        let mut stats = MaybeUninit::uninit();
        assert_eq!(c!(cupool_get_stats(self, Some(&mut stats))), OK);
        // SAFETY: the call succeeded.
        unsafe { stats.assume_init() }
    }

    /// Free and total bytes, of one stream or of the pool.
    pub fn mem_info(&self, stream: Option<usize>) -> (usize, usize) {
        let (mut free, mut total) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        let (to_free, to_total) = (Some(&mut free), Some(&mut total));
        let status = match stream {
            Some(stream) => c!(cupool_stream_mem_info(self, stream as _, to_free, to_total)),
            None => c!(cupool_mem_info(self, to_free, to_total)),
        };
        assert_eq!(status, OK);
        // SAFETY: the call succeeded.
        unsafe { (free.assume_init(), total.assume_init()) }
    }

    /// The whole text of `cupool_last_error`.
    pub fn last_error(&self) -> String {
        let length = c!(cupool_last_error(self, null_mut(), 0));
        let mut text = vec![1_u8; length + 1];
        assert_eq!(c!(cupool_last_error(self, text.as_mut_ptr().cast(), text.len())), length);
        assert_eq!(text.pop(), Some(0));
        String::from_utf8(text).unwrap()
    }
}

impl Drop for CPool {
    fn drop(&mut self) {
        // SAFETY: this value's reference is given up once.
        let status = unsafe { cupool_release(self.0) };
        assert!(status == OK || std::thread::panicking(), "{status:?}");
    }
}

fn outcome(status: Status, address: MaybeUninit<*mut c_void>) -> Result<usize, Status> {
    // SAFETY: the caller initialised it.
    let address = unsafe { address.assume_init() } as usize;
    assert!(status == OK || address == 0, "a failure must leave null");
    if status == OK { Ok(address) } else { Err(status) }
}
