//! Kernels for `Launch`, and the host's access to pinned and managed memory.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::LaunchConfig;

use super::work::{Action, Command};
use super::{Sim, SimStream};
use crate::driver::{Addressable, Argument, DriverResult, HostCopies, Launcher};

/// A kernel of the simulated device: a closure that is called at each launch, and queues the
/// kernel's work with the methods of [`SimStream`].
///
/// The default one uses all of each buffer as it was borrowed, and changes nothing. That is enough
/// to have an engine's ordering judged, except for the blocks of a slab that are on loan.
#[derive(Clone)]
pub struct SimKernel(Arc<Body>);

type Body = dyn Fn(&SimStream, &[Argument]) + Send + Sync;

impl SimKernel {
    /// A kernel that runs `body` with its stream and its arguments.
    pub fn new(body: impl Fn(&SimStream, &[Argument]) + Send + Sync + 'static) -> Self {
        Self(Arc::new(body))
    }
}

impl Default for SimKernel {
    fn default() -> Self {
        Self::new(|stream, arguments| {
            let ranges = |is_written| {
                let chosen = arguments.iter().filter(|it| it.is_written() == is_written);
                chosen.filter_map(Argument::memory).collect()
            };
            stream.submit(
                "launch",
                Command {
                    is_transfer: false,
                    action: Action::Touch,
                    from: ranges(false),
                    to: ranges(true),
                },
            );
        })
    }
}

impl fmt::Debug for SimKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimKernel").finish_non_exhaustive()
    }
}

// SAFETY: a simulated kernel can touch no real memory.
unsafe impl Launcher for Sim {
    type Kernel = SimKernel;

    unsafe fn launch(
        stream: &SimStream,
        kernel: &SimKernel,
        _: LaunchConfig,
        _: bool,
        arguments: &[Argument],
    ) -> DriverResult {
        stream.sim.counted("launch", |_| Ok(())).map(|()| kernel.0(stream, arguments))
    }
}

// SAFETY: it has copies, so none of its addresses is dereferenced.
unsafe impl Addressable for Sim {
    fn host_copies(&self) -> Option<Arc<dyn HostCopies>> {
        Some(Arc::new(self.clone()))
    }
}

impl HostCopies for Sim {
    fn load(&self, address: u64, bytes: u64) -> Vec<u8> {
        self.host_read(address, bytes)
    }

    fn store(&self, address: u64, data: &[u8]) {
        self.host_write(address, data);
    }
}
