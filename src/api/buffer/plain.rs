//! The elements of a buffer: the types that any bytes make a valid value of, and the size of many.

use cudarc::driver::DeviceRepr;

use crate::arena::MAX_BYTES;
use crate::error::Error;

/// A type that can be read from memory that nobody has initialised for it.
///
/// `bool` is not one, so it comes only zeroed, or with `unsafe`:
///
/// ```compile_fail,E0277
/// # let pool = cupool::Pool::host().build().unwrap();
/// pool.host_lane().unwrap().alloc::<bool>(1);
/// ```
///
/// # Safety
/// Every pattern of bits must be a valid value, and the type must have no padding.
pub unsafe trait Plain: DeviceRepr + Copy {}

/// Whether some bits are no valid `T`. `Option` is free only for a type that has such a pattern to spare.
pub(crate) const fn has_invalid_patterns<T>() -> bool {
    size_of::<Option<T>>() == size_of::<T>()
}

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: a number, with no padding and no invalid pattern.
        unsafe impl Plain for $type {}
    )*};
}

plain!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64);
#[cfg(feature = "f16")]
plain!(half::f16, half::bf16);
#[cfg(feature = "f8")]
plain!(float8::F8E4M3, float8::F8E5M2);

// SAFETY: an array adds no padding to its elements.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

/// The size of `count` elements, if any pool could hold them.
pub(crate) fn bytes_of(count: usize, element_bytes: usize) -> Result<u64, Error> {
    let bytes =
        (count as u64).checked_mul(element_bytes as u64).filter(|&bytes| bytes <= MAX_BYTES);
    bytes.ok_or(Error::TooLarge { count, element_bytes })
}
