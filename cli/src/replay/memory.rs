//! The kinds of memory that a trace can be replayed on.

use std::sync::Arc;

use cupool::sim::Sim;
use cupool::{Cuda, Driver, DriverError, Error, Host, HostStream, cudarc};

/// How much of a block is written and read back. Its first and last 64 bytes always are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patterns {
    /// Every byte is written, and up to four inner places are read.
    Whole,
    /// 64 bytes in every MiB are written and read, which leaves most of the memory untouched.
    Sparse,
}

/// A driver that can make streams.
pub trait Memory: Driver {
    /// What `--memory` calls it.
    const NAME: &str;
    /// How its contents are verified, if it has real ones.
    const PATTERNS: Option<Patterns>;

    /// Makes a stream.
    fn new_stream(&self) -> Result<Arc<Self::Stream>, Error>;

    /// Prepares the calling thread, as a program's worker thread would be.
    fn bind_thread(&self) -> Result<(), Error> {
        Ok(())
    }
}

fn refused(call: &'static str, error: cudarc::driver::DriverError) -> Error {
    DriverError { call, code: error.0 as u32 }.into()
}

impl Memory for Cuda {
    const NAME: &str = "device";
    const PATTERNS: Option<Patterns> = Some(Patterns::Whole);

    fn new_stream(&self) -> Result<Arc<Self::Stream>, Error> {
        self.context().new_stream().map_err(|error| refused("cuStreamCreate", error))
    }

    fn bind_thread(&self) -> Result<(), Error> {
        self.context().bind_to_thread().map_err(|error| refused("cuCtxSetCurrent", error))
    }
}

impl Memory for Host {
    const NAME: &str = "host";
    const PATTERNS: Option<Patterns> = Some(Patterns::Sparse);

    fn new_stream(&self) -> Result<Arc<Self::Stream>, Error> {
        Ok(Arc::new(HostStream))
    }
}

impl Memory for Sim {
    const NAME: &str = "simulated";
    const PATTERNS: Option<Patterns> = None;

    fn new_stream(&self) -> Result<Arc<Self::Stream>, Error> {
        Ok(self.stream())
    }
}
