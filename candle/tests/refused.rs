//! Where allocations cannot reach a pool, `install` says why. candle/check stages each case.
#![cfg(target_os = "linux")]

use cupool::Pool;
use cupool_candle::{Error, install};

fn refusal() -> Error {
    install(Pool::device(&cupool::context(0).unwrap())).unwrap_err()
}

#[test]
#[ignore = "needs the stand-in for the driver: run candle/check"]
fn a_device_with_no_stream_ordered_allocation() {
    assert_eq!(refusal(), Error::NotInEffect);
}

#[test]
#[ignore = "needs the stand-in for the driver: run candle/check"]
fn a_second_copy_of_the_driver() {
    assert_eq!(refusal(), Error::Bypassed);
}
