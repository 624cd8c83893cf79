//! What a sleeping pool remembers for its wake.

use std::any::Any;
use std::ops::Range;

use crate::driver::{Driver, RawStream, Scope};
use crate::error::Error;

/// The address of pinned memory for a pool's contents, and what keeps that memory valid.
pub(crate) type Keep = (u64, Box<dyn Any + Send>);

#[derive(Default)]
pub(crate) struct Sleep {
    /// What a wake needs. It is `None` while the pool is awake, and during a change.
    pub(crate) contents: Option<Contents>,
    /// Whether the pages are being copied, or are away. The pool must then not touch them itself.
    pub(crate) is_surveyed: bool,
}

pub(crate) struct Contents {
    /// The pool's memory, without its children's.
    pub(crate) ranges: Vec<Range<u64>>,
    /// The parts of that which may be in use. They lie side by side in `keep`.
    pub(crate) used: Vec<Range<u64>>,
    pub(crate) keep: Option<Keep>,
    /// The pool's own stream, while copies or fills on it are not known to have finished.
    pub(crate) busy: Option<RawStream>,
    /// Whether the copy out has failed, so that the pages still have the contents and `keep` may not.
    pub(crate) is_in_place: bool,
}

impl Contents {
    /// Until this succeeds, neither the pages nor `keep` may be written or given up.
    pub(crate) fn finish(&mut self, driver: &impl Driver) -> Result<(), Error> {
        if let Some(stream) = self.busy {
            let _scope = Scope::enter(driver)?;
            // SAFETY: the pool keeps its own stream until after its teardown has called this.
            unsafe { driver.synchronize_stream(stream) }
                .or_else(|_| driver.synchronize_device())?;
            self.busy = None;
        }
        Ok(())
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        if self.busy.is_some() {
            std::mem::forget(self.keep.take());
        }
    }
}

impl Sleep {
    /// Waits for any copies that a failed sleep or wake has left running, for the pool's teardown.
    pub(crate) fn finish(&mut self, driver: &impl Driver) -> Result<(), Error> {
        self.contents.as_mut().map_or(Ok(()), |contents| contents.finish(driver))
    }
}
