//! The driver's calls for virtual memory: addresses, pages, mappings and access.

use std::ops::Range;

use super::{Page, Presence};
use crate::GIB;
use crate::driver::{Driver, DriverError, DriverResult};
use crate::error::Error;

/// Reserves `bytes` of addresses, and blames `setting` if there are not so many.
pub(super) fn reserve(
    driver: &impl Driver,
    bytes: u64,
    setting: &'static str,
) -> Result<u64, Error> {
    driver.reserve_addresses(bytes).map_err(|error| match error.code {
        DriverError::OUT_OF_MEMORY | DriverError::INVALID_VALUE => {
            Error::NoAddresses { bytes, setting }
        }
        _ => error.into(),
    })
}

/// Reserves a pool's addresses: at least `least_bytes`, and far more if it `may_grow`, so that
/// each heap has vacant addresses to grow into.
pub(super) fn reserve_for_pool(
    driver: &impl Driver,
    least_bytes: u64,
    unit_bytes: u64,
    may_grow: bool,
) -> Result<Range<u64>, Error> {
    let wish_bytes = if may_grow {
        (8 * least_bytes).max((256 * least_bytes).min(512 * GIB))
    } else {
        least_bytes
    };
    let halve = |bytes: u64| (bytes / 2).next_multiple_of(unit_bytes).max(least_bytes);
    let (mut bytes, setting) = (wish_bytes, "Builder::budget");
    let mut base = loop {
        match reserve(driver, bytes, setting) {
            Err(Error::NoAddresses { .. }) if bytes > least_bytes => bytes = halve(bytes),
            reserved => break reserved?,
        }
    };
    // Addresses are scarce, so leave half of what is there to the rest of the process.
    if (least_bytes + 1..wish_bytes).contains(&bytes)
        // SAFETY: the range was reserved just now, and nothing is mapped in it.
        && unsafe { driver.free_addresses(base, bytes) }.is_ok()
    {
        bytes = halve(bytes);
        base = reserve(driver, bytes, setting)?;
    }
    Ok(base..base + bytes)
}

/// Each of these moves a page on by one or two presences, and does nothing to a page that is there already.
/// After an error, the page's presence is still true.
impl Page {
    pub(super) fn create(&mut self, driver: &impl Driver) -> DriverResult {
        if self.presence == Presence::Absent {
            (self.handle, self.presence) = (driver.create_page(self.bytes)?, Presence::Unmapped);
        }
        Ok(())
    }

    /// # Safety
    /// The page's addresses are the pool's, and no other page is mapped there.
    pub(super) unsafe fn map(&mut self, driver: &impl Driver) -> DriverResult {
        if self.presence == Presence::Unmapped {
            // SAFETY: the caller's promise, and the page exists.
            unsafe { driver.map(self.start, self.bytes, self.handle)? };
            self.presence = Presence::Closed;
        }
        Ok(())
    }

    /// # Safety
    /// No buffer and no queued work uses the page.
    pub(super) unsafe fn unmap(&mut self, driver: &impl Driver) -> DriverResult {
        if self.is_mapped() {
            // SAFETY: the caller's promise, and the mapping exists.
            unsafe { driver.unmap(self.start, self.bytes)? };
            self.presence = Presence::Unmapped;
        }
        Ok(())
    }

    /// Unmaps and releases the page.
    ///
    /// # Safety
    /// No buffer and no queued work uses the page, and no view has a mapping of it.
    pub(super) unsafe fn give_back(&mut self, driver: &impl Driver) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { self.unmap(driver)? };
        if self.presence == Presence::Unmapped {
            // SAFETY: the caller's promise, and the page exists.
            unsafe { driver.release_page(self.handle)? };
            self.presence = Presence::Absent;
        }
        Ok(())
    }
}

/// Opens mappings to the devices that may use them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Mapper {
    /// The ordinals of the devices that `Pool::enable_peer` has named, as bits.
    peers: u64,
    /// Those of the devices that get access without being named.
    guests: u64,
}

impl Mapper {
    pub(super) fn new(peers: u64, guests: u64) -> Self {
        Self { peers, guests }
    }

    pub(super) fn peers(&self) -> u64 {
        self.peers
    }

    /// Opens those of the pages that have just been mapped, with one call for each run of them.
    pub(super) fn open_pages(&self, driver: &impl Driver, pages: &mut [Page]) -> DriverResult {
        for run in pages.chunk_by_mut(Page::is_followed_by) {
            if run[0].presence == Presence::Closed {
                self.open(driver, Page::extent(run))?;
                run.iter_mut().for_each(|page| page.presence = Presence::Present);
            }
        }
        Ok(())
    }

    /// Opens new mappings to the pool's device and its peers.
    pub(super) fn open(&self, driver: &impl Driver, range: Range<u64>) -> DriverResult {
        // SAFETY: the range is mappings that were made just now.
        let open = |peer| unsafe { driver.set_access(range.start, range.end - range.start, peer) };
        open(None)?;
        for device in (0..64).filter(|device| (self.peers | self.guests) & (1 << device) != 0) {
            match open(Some(device)) {
                // CUDA would refuse such a device peer access to any other memory too.
                Err(DriverError { code: DriverError::TOO_MANY_PEERS, .. })
                    if self.peers & (1 << device) == 0 => {}
                opened => opened?,
            }
        }
        Ok(())
    }

    /// Opens these mappings, and all later ones, to the device with this ordinal.
    pub(super) fn add_peer(
        &mut self,
        driver: &impl Driver,
        mapped: impl Iterator<Item = Range<u64>>,
        device: u32,
    ) -> DriverResult {
        for range in mapped {
            // SAFETY: the range is one whole mapping.
            unsafe { driver.set_access(range.start, range.end - range.start, Some(device))? };
        }
        self.peers |= 1 << device;
        Ok(())
    }
}
