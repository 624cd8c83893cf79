//! How the backings differ. A new one is a row here, and its calls in the driver.

use crate::driver::{Backing, Driver};
use crate::error::{Error, Pages};

/// How a pool gets more memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Supply {
    /// It maps pages into one range of addresses, and can map free pages again in a view.
    Pages,
    /// It allocates segments, which it can give back only whole. No block spans two.
    Segments,
    /// It cannot.
    Nothing,
}

#[derive(Clone, Copy)]
pub(crate) struct Traits {
    pub(crate) backing: Backing,
    pub(crate) supply: Supply,
    /// The host can read and write it.
    pub(crate) is_host_memory: bool,
    /// It moves between the host and the device on demand, so there can be more than the card holds.
    pub(crate) migrates: bool,
    /// The driver allocates and frees it in a stream's order, which it refuses during a capture.
    pub(crate) is_stream_ordered: bool,
}

impl Traits {
    /// What backs a device buffer that is a driver allocation of its own.
    pub(crate) const DEDICATED: Self = Self::of(Backing::Plain);
    /// What backs a pool that is given all of its memory.
    pub(crate) const GIVEN: Self = Self::of(Backing::Region);

    pub(crate) const fn of(backing: Backing) -> Self {
        let (supply, is_host_memory, migrates, is_stream_ordered) = match backing {
            Backing::Virtual => (Supply::Pages, false, false, false),
            Backing::Plain => (Supply::Segments, false, false, false),
            Backing::DriverPool => (Supply::Segments, false, false, true),
            Backing::Managed => (Supply::Segments, true, true, false),
            Backing::Pinned => (Supply::Segments, true, false, false),
            Backing::Region => (Supply::Nothing, false, false, false),
        };
        Self { backing, supply, is_host_memory, migrates, is_stream_ordered }
    }

    /// Whether allocating it takes work on a stream of the pool's own.
    pub(super) fn needs_stream(self) -> bool {
        self.migrates || self.is_stream_ordered
    }

    /// The remedy for fragmentation, in a pool of this memory that is not moving pages.
    pub(crate) fn remedy(self) -> Pages {
        if self.is_host_memory || self.supply == Supply::Nothing {
            Pages::Stay
        } else {
            Pages::CouldMove
        }
    }
}

/// The backing of a new pool. `given` is that of its parent or its region, and `fixed_bytes` is its
/// size if it is fixed.
pub(crate) fn choose(
    driver: &impl Driver,
    asked: Option<Backing>,
    given: Option<Backing>,
    fixed_bytes: Option<u64>,
) -> Result<Traits, Error> {
    let (page_bytes, is_host) =
        (driver.capabilities().page_bytes, driver.capabilities().synchronous);
    let is_under_a_page = fixed_bytes.zip(page_bytes).is_some_and(|(bytes, page)| bytes < page);
    let chosen = match (asked, given) {
        (Some(asked), Some(given)) if asked != given => {
            Err("a child pool or a region cannot choose its backing")
        }
        (_, Some(given)) => Ok(given),
        (Some(Backing::Region), None) => {
            Err("a pool over a region starts from `Pool::region` or `Pool::raw_region`")
        }
        (Some(Backing::Virtual), None) if page_bytes.is_none() => {
            Err("this device has no virtual memory: use `Backing::Plain`")
        }
        (Some(asked), None) if is_host && asked != Backing::Virtual => {
            Err("ordinary host memory has only the `Virtual` backing")
        }
        (Some(Backing::Managed), None) if !driver.has_concurrent_managed_access() => Err(
            "on this system the host cannot use managed memory while any kernel runs: use `Backing::Pinned`",
        ),
        (Some(asked), None) => Ok(asked),
        (None, None) if page_bytes.is_none() || (is_under_a_page && !is_host) => Ok(Backing::Plain),
        (None, None) => Ok(Backing::Virtual),
    };
    chosen.map(Traits::of).map_err(Error::Invalid)
}
