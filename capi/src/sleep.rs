//! Putting a pool to sleep, with its contents in memory that is known only by its addresses.

use std::ops::Range;

use cupool::{Backing, Driver, Pool};

use crate::{Error, Result};

/// As [`Pool::sleep`], with the contents in `keep`, or discarded if that is `None`. If `keep` is too
/// small the error is [`Error::KeepTooSmall`], and the pool stays awake.
///
/// # Safety
/// `keep` is host memory. If this call puts the pool to sleep, as it may even if it fails, that memory
/// stays valid and is left alone until a wake has succeeded or can no longer be asked for.
pub unsafe fn sleep<D: Driver>(pool: &Pool<D>, keep: Option<Range<u64>>) -> Result<u64> {
    if pool.backing() != Backing::Virtual || pool.driver().capabilities().synchronous {
        return Err(Error::Invalid(
            "only device memory in pages can sleep: not plain, managed, pinned or host memory, nor a pool that cannot grow and whose size is no multiple of 2 MiB",
        ));
    }
    let mut shortfall = None;
    let lend = keep.map(|keep| {
        let (shortfall, given_bytes) = (&mut shortfall, keep.end.saturating_sub(keep.start));
        move |needed_bytes| {
            if needed_bytes > given_bytes {
                *shortfall = Some(Error::KeepTooSmall { needed_bytes, given_bytes });
                return Err(cupool::Error::Invalid("`keep` is too small"));
            }
            Ok((keep.start, Box::new(()) as _))
        }
    });
    // SAFETY: the caller's promise, and no more bytes are lent than it covers.
    let slept = unsafe { pool.sleep_in(lend) };
    slept.map_err(|error| shortfall.unwrap_or(error.into()))
}
