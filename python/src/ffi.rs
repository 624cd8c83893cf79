//! The functions that the Python package calls. None of them unwinds.
//!
//! # Safety
//! A pool is a reference that has not been released, and a reply has not been discarded. A stream
//! is alive during the call that is given it.

use std::ffi::{CString, c_char};
use std::sync::Arc;

use cupool::{Cuda, Host};
use cupool_capi::ffi::{Config, Statistics, Status, contain};
use cupool_capi::{Error, Keep, Result, Settings};

use crate::{FrameworkPool, Recorded, Reset};

pub(crate) enum AnyPool {
    Cuda(FrameworkPool<Cuda>),
    Host(FrameworkPool<Host>),
}

/// Evaluates `$body` with `$name` bound to the pool, whichever its driver.
macro_rules! with_pool {
    ($any:expr, |$name:ident| $body:expr) => {
        match $any {
            $crate::ffi::AnyPool::Cuda($name) => $body,
            $crate::ffi::AnyPool::Host($name) => $body,
        }
    };
}
pub(crate) use with_pool;

impl AnyPool {
    fn open(settings: &Settings) -> Result<Arc<Self>> {
        Ok(Arc::new(match settings.open_device()? {
            Some(cuda) => {
                Self::Cuda(FrameworkPool::new(cuda.with_shareable_pages()?, settings, None)?)
            }
            None => Self::Host(FrameworkPool::new(Host, settings, None)?),
        }))
    }
}

/// `cupool.Stats`.
#[repr(C)]
struct Stats(Statistics, u64, u64);

/// The text of a failure or of a dump. A function with nothing to say returns null.
#[repr(C)]
pub(crate) struct Reply {
    status: Status,
    text: *mut c_char,
}

impl Reply {
    fn new(status: Status, text: String) -> Box<Self> {
        Box::new(Self { status, text: CString::new(text).unwrap_or_default().into_raw() })
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        // SAFETY: `new` gave the string up.
        drop(unsafe { CString::from_raw(self.text) });
    }
}

/// Runs `body`, and replies if it fails.
pub(crate) fn reply(body: impl FnOnce() -> Result) -> Option<Box<Reply>> {
    contain(body).err().map(|error| Reply::new(error.status(), error.to_string()))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_python_discard(_reply: Box<Reply>) {}

/// Makes a pool with one reference.
#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_python_create(
    pool: &mut *const AnyPool,
    config: &Config,
) -> Option<Box<Reply>> {
    reply(|| {
        // SAFETY: the name is null or a string.
        *pool = Arc::into_raw(AnyPool::open(&unsafe { Settings::read(config) }?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_python_release(pool: *const AnyPool) -> Option<Box<Reply>> {
    reply(|| {
        // SAFETY: the caller gives up a reference that `Arc::into_raw` made.
        let pool = unsafe { Arc::from_raw(pool) };
        // CuPy's arrays may keep the pool, but the memory that a queued wake is reading goes with the caller.
        with_pool!(&*pool, |it| if it.is_waking() { it.wake() } else { Ok(()) })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_python_alloc(
    pool: &AnyPool,
    address: &mut u64,
    bytes: usize,
    stream: u64,
) -> Option<Box<Reply>> {
    // SAFETY: the stream is alive.
    reply(|| with_pool!(pool, |it| unsafe { it.alloc(bytes, stream) }).map(|at| *address = at))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_python_free(pool: &AnyPool, address: u64) -> Option<Box<Reply>> {
    reply(|| with_pool!(pool, |it| it.free(address)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_python_record_stream(
    pool: &AnyPool,
    address: u64,
    stream: u64,
) -> Option<Box<Reply>> {
    if address == 0 {
        return None;
    }
    // SAFETY: the stream is alive.
    reply(|| with_pool!(pool, |it| unsafe { it.record_stream(address, Recorded::bare(stream)) }))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_python_forget_stream(pool: &AnyPool, stream: u64) -> Option<Box<Reply>> {
    reply(|| with_pool!(pool, |it| it.forget_stream(stream)))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_python_trim(pool: &AnyPool, keep_bytes: u64) -> Option<Box<Reply>> {
    reply(|| with_pool!(pool, |it| it.trim(keep_bytes)))
}

/// The contents go to the `keep_bytes` at `keep` if they `are_kept`. It sets `given_bytes` to what the
/// driver got back, or `needed_bytes` if that memory is too small.
#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_python_sleep(
    pool: &AnyPool,
    are_kept: bool,
    keep: u64,
    keep_bytes: u64,
    given_bytes: &mut u64,
    needed_bytes: &mut u64,
) -> Option<Box<Reply>> {
    reply(|| {
        let keep = are_kept.then(|| keep..keep + keep_bytes);
        // SAFETY: the only object that can wake the pool holds that host memory until a wake has finished.
        let slept = with_pool!(pool, |it| unsafe { it.sleep(keep) });
        if let Err(Error::KeepTooSmall { needed_bytes: bytes, .. }) = slept {
            *needed_bytes = bytes;
        }
        slept.map(|bytes| *given_bytes = bytes)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_python_sleep_to_backup(
    pool: &AnyPool,
    given_bytes: &mut u64,
) -> Option<Box<Reply>> {
    // SAFETY: the program queues no work on the pool's memory until it is awake.
    reply(|| with_pool!(pool, |it| unsafe { it.sleep(Keep::Backup) }).map(|it| *given_bytes = it))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_python_keep_backup(pool: &AnyPool) -> Option<Box<Reply>> {
    reply(|| with_pool!(pool, |it| it.keep_backup()))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_python_drop_backup(pool: &AnyPool) -> Option<Box<Reply>> {
    reply(|| with_pool!(pool, |it| it.drop_backup()))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_python_wake(pool: &AnyPool, blocks: bool) -> Option<Box<Reply>> {
    reply(|| with_pool!(pool, |it| if blocks { it.wake() } else { it.begin_wake() }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_python_begin_switch(
    pool: &AnyPool,
    next: &AnyPool,
    is_kept: bool,
) -> Option<Box<Reply>> {
    reply(|| match (pool, next) {
        // SAFETY: the program queues no work on the pool's memory until it is awake.
        (AnyPool::Cuda(pool), AnyPool::Cuda(next)) => unsafe { pool.begin_switch(next, is_kept) },
        _ => Err(Error::Invalid("only device memory can sleep, so host memory cannot switch")),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_python_wait_for_contents(
    pool: &AnyPool,
    address: u64,
    stream: u64,
) -> Option<Box<Reply>> {
    // SAFETY: the stream is alive.
    reply(|| with_pool!(pool, |it| unsafe { it.wait_for_contents(address, stream) }))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_python_is_waking(pool: &AnyPool) -> bool {
    with_pool!(pool, |it| it.is_waking())
}

#[unsafe(no_mangle)]
extern "C" fn cupool_python_is_asleep(pool: &AnyPool) -> bool {
    with_pool!(pool, |it| it.is_asleep())
}

#[unsafe(no_mangle)]
extern "C" fn cupool_python_stats(pool: &AnyPool, stats: &mut Stats) -> Option<Box<Reply>> {
    reply(|| {
        *stats = with_pool!(pool, |it| Stats(it.stats()?, it.page_moves(), it.sleeping_bytes()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cupool_python_reset_peaks(pool: &AnyPool) -> Option<Box<Reply>> {
    reply(|| with_pool!(pool, |it| it.reset(Reset::Peaks)))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_python_dump(pool: &AnyPool) -> Box<Reply> {
    match contain(|| with_pool!(pool, |it| it.dump())) {
        Ok(text) => Reply::new(Status::CupoolOk, text),
        Err(error) => Reply::new(error.status(), error.to_string()),
    }
}
