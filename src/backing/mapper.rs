//! The driver's calls for virtual memory: addresses, pages, mappings and access.

use std::ops::Range;

use super::{Page, PageTable};
use crate::GIB;
use crate::driver::{Driver, DriverError, DriverResult};
use crate::error::{Error, Failure, reserved_vec};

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

/// Creates runs of pages, and maps them.
pub(super) struct Mapper {
    /// The pages of the next run.
    run: Vec<Page>,
    /// The size of new pages.
    page_bytes: u64,
    /// The ordinals of the devices that `Pool::enable_peer` has named, as bits.
    peers: u64,
    /// Those of the devices that get access without being named.
    guests: u64,
}

impl Mapper {
    pub(super) fn new(
        capacity: usize,
        page_bytes: u64,
        peers: u64,
        guests: u64,
    ) -> Result<Self, Error> {
        Ok(Self { run: reserved_vec(capacity)?, page_bytes, peers, guests })
    }

    pub(super) fn page_bytes(&self) -> u64 {
        self.page_bytes
    }

    pub(super) fn set_page_bytes(&mut self, bytes: u64) {
        self.page_bytes = bytes;
    }

    pub(super) fn peers(&self) -> u64 {
        self.peers
    }

    pub(super) fn run(&self) -> &[Page] {
        &self.run
    }

    /// Makes a run of `bytes` of new pages, once `check_count` has accepted each length. A device
    /// that has no room for a large page is asked for smaller ones, down to `least_bytes`.
    pub(super) fn create(
        &mut self,
        driver: &impl Driver,
        mut bytes: u64,
        (mut page_bytes, least_bytes): (u64, u64),
        check_count: impl Fn(usize) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        self.run.clear();
        check_count(bytes.div_ceil(page_bytes) as usize)?;
        while bytes > 0 {
            page_bytes = page_bytes.min(bytes);
            check_count(self.run.len() + 1)?;
            match driver.create_page(page_bytes) {
                Err(DriverError { code: DriverError::OUT_OF_MEMORY, .. })
                    if page_bytes > least_bytes =>
                {
                    page_bytes = (page_bytes / 2).next_multiple_of(least_bytes);
                }
                handle => {
                    self.run.push(Page { handle: handle?, ..Page::at(0..page_bytes) });
                    bytes -= page_bytes;
                }
            }
        }
        Ok(())
    }

    /// Maps the run from `start` on. After an error, `undo` must follow.
    pub(super) fn map(
        &mut self,
        driver: &impl Driver,
        table: &PageTable,
        start: u64,
    ) -> DriverResult {
        let end = start + self.run.iter().map(Page::bytes).sum::<u64>();
        assert!(table.is_vacant(start..end));
        self.run.iter_mut().try_fold(start, |address, page| {
            // SAFETY: the page is the pool's, and the addresses are its own and vacant.
            unsafe { driver.map(address, page.bytes, page.handle)? };
            page.start = address;
            Ok(address + page.bytes)
        })?;
        self.open(driver, start..end)
    }

    /// Unmaps and releases the run. Returns the pages that the driver would not take back, with a
    /// start of zero unless they are still mapped.
    pub(super) fn undo(&mut self, driver: &impl Driver) -> impl Iterator<Item = Page> {
        // SAFETY: `create` made the page, `map` set its start if it mapped it, and no block was ever in it.
        self.run.drain(..).rev().filter_map(|page| unsafe {
            if page.start != 0 && driver.unmap(page.start, page.bytes).is_err() {
                return Some(page);
            }
            driver.release_page(page.handle).is_err().then_some(Page { start: 0, ..page })
        })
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
