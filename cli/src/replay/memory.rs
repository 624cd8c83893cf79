//! The kinds of memory that a trace can be replayed on.

use std::sync::Arc;

use cupool::sim::Sim;
use cupool::{Cuda, Driver, DriverError, Error, GIB, Host, HostStream, cudarc};

use super::{Patterns, Settings};
use crate::trace::{MAX_LIVE_BYTES, Trace};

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

/// The largest device that is simulated.
pub(crate) const MAX_SIMULATED_BYTES: u64 = 4 * MAX_LIVE_BYTES;

/// A simulated device with room for the budget, and ample room for each thread's copy of a trace.
pub fn simulated(trace: &Trace, settings: Settings) -> Sim {
    let ample_bytes = trace.peak_needed_bytes.saturating_mul(4 * settings.threads as u64);
    let bytes = ample_bytes.max(settings.budget_bytes.unwrap_or(0));
    Sim::new(bytes.clamp(80 * GIB, MAX_SIMULATED_BYTES).next_multiple_of(GIB))
}
