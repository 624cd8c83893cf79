//! With a driver that is loaded at run time, cudarc's calls cannot come through this crate.
#![cfg(target_os = "linux")]

use cupool::Pool;
use cupool_candle::{Error, install};

#[test]
#[ignore = "needs a driver: run candle/check"]
fn install_says_that_it_would_have_no_effect() {
    let context = cupool::context(0).unwrap();
    assert_eq!(install(Pool::device(&context)).unwrap_err(), Error::NotInEffect);
    assert_eq!(context.default_stream().alloc_zeros::<u8>(100).unwrap().len(), 100);
}
