//! The library's own calls to CUDA, and its meeting with cudarc's, which the simulated device bypasses.
//!
//! `cargo test --test driver` runs them on the small libcuda in `fake.c`, and needs a C compiler. For a
//! GPU, add `-- --ignored --test-threads=1`.
#![cfg(target_os = "linux")]

/// Makes a test of each scenario, on the fake driver alone or on a GPU too.
macro_rules! scenarios {
    (fake: $($fake:ident),*; both: $($both:ident),* $(;)?) => {
        mod fake {
            $(#[test]
            fn $fake() {
                crate::fake::run(|fake| super::$fake(&crate::Device::open(), fake));
            })*

            $(#[test]
            fn $both() {
                crate::fake::run(|_| super::$both(&crate::Device::open()));
            })*
        }

        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $both() {
                super::$both(&crate::Device::open());
            })*
        }
    };
}

mod fake;

mod captures;
mod launches;
mod pages;
mod pinning;
mod sleep;
mod waits;

use std::sync::Arc;

use cupool::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cupool::cudarc::driver::{CudaContext, CudaGraph, CudaStream};
use cupool::{Builder, Cuda, Error, Lane, MIB, Pool};

/// Device 0 and one stream.
struct Device {
    context: Arc<CudaContext>,
    stream: Arc<CudaStream>,
}

impl Device {
    fn open() -> Self {
        let context = cupool::context(0).unwrap();
        // SAFETY: each scenario uses cudarc's slices on one stream. With its events, no capture could.
        unsafe { context.disable_event_tracking() };
        Self { stream: context.new_stream().unwrap(), context }
    }

    fn builder(&self) -> Builder<Cuda> {
        Pool::device(&self.context).budget(64 * MIB)
    }

    /// A lane of a new pool.
    fn lane(&self) -> Lane {
        self.builder().build().unwrap().lane(&self.stream).unwrap()
    }

    /// Captures `body` through cudarc, in the strictest mode.
    fn capture(&self, body: impl FnOnce()) -> Option<CudaGraph> {
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        body();
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        self.stream.end_capture(flags).ok().flatten()
    }
}

#[track_caller]
fn assert_says<T>(result: Result<T, Error>, parts: &[&str]) {
    let text = result.map(drop).unwrap_err().to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}
