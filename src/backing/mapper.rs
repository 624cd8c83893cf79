//! The driver's calls for virtual memory: addresses, pages, mappings and access.

use std::ops::Range;

use super::{Page, PageTable};
use crate::GIB;
use crate::driver::{Driver, DriverError, DriverResult, Scope};
use crate::error::{Error, reserved_vec};
use crate::stream::{Fence, Progress, Streams};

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

/// Reserves a pool's addresses: at least `least_bytes`, and far more if it `may_move` pages, since
/// moves need vacant addresses between the live blocks, however these are scattered.
pub(super) fn reserve_for_pool(
    driver: &impl Driver,
    least_bytes: u64,
    unit_bytes: u64,
    may_move: bool,
) -> Result<Range<u64>, Error> {
    let wish_bytes = if may_move {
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

/// Unmaps the old addresses of moved pages whose work has finished.
pub(super) fn unmap_moved<D: Driver>(
    scope: &Scope<D>,
    streams: &Streams<D>,
    table: &mut PageTable,
) -> Result<(), Error> {
    let (mut result, mut unfinished) = (Ok(()), None);
    table.remove_moved(|page, fence| {
        let mut unmap = || {
            // One move leaves many pages behind one fence, so the driver is asked about it once.
            if unfinished == Some(fence) || streams.progress(scope, fence)? != Progress::Finished {
                unfinished = Some(fence);
                return Ok(false);
            }
            // SAFETY: no block is at this address, and the work that was has finished.
            unsafe { scope.driver().unmap(page.start, page.bytes)? };
            Ok(true)
        };
        unmap().unwrap_or_else(|error| {
            result = Err(error);
            false
        })
    });
    result
}

/// Puts runs of pages together and maps them. A failure halfway leaves every mapping as it was.
pub(super) struct Mapper {
    /// The pages of the next run: those that are mapped elsewhere already, and then new ones.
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

    /// Starts a run with pages that are to move.
    pub(super) fn begin(&mut self, moving: &[Page]) {
        self.run.clear();
        self.run.extend_from_slice(moving);
    }

    pub(super) fn run(&self) -> &[Page] {
        &self.run
    }

    /// Adds `bytes` of new pages to the run, once `check_count` has accepted each length. A device
    /// that has no room for a large page may still have it for a smaller one.
    pub(super) fn create(
        &mut self,
        driver: &impl Driver,
        mut bytes: u64,
        unit_bytes: u64,
        check_count: impl Fn(usize) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut page_bytes = self.page_bytes;
        check_count(self.run.len() + bytes.div_ceil(page_bytes) as usize)?;
        while bytes > 0 {
            page_bytes = page_bytes.min(bytes);
            check_count(self.run.len() + 1)?;
            match driver.create_page(page_bytes) {
                Err(DriverError { code: DriverError::OUT_OF_MEMORY, .. })
                    if page_bytes > unit_bytes =>
                {
                    page_bytes = (page_bytes / 2).next_multiple_of(unit_bytes);
                }
                handle => {
                    self.run.push(Page {
                        start: 0,
                        bytes: page_bytes,
                        handle: handle?,
                        moved: None,
                    });
                    bytes -= page_bytes;
                }
            }
        }
        Ok(())
    }

    /// Releases the new pages, which follow the first `moving` of the run. Returns those that the
    /// driver would not take.
    pub(super) fn discard_new(
        &mut self,
        driver: &impl Driver,
        moving: usize,
    ) -> impl Iterator<Item = Page> {
        // SAFETY: `create` made the page, and no block was ever in it.
        self.run
            .drain(moving..)
            .rev()
            .filter(|page| unsafe { driver.release_page(page.handle) }.is_err())
    }

    /// Maps the run from `start` on, or none of it.
    pub(super) fn map(
        &self,
        driver: &impl Driver,
        table: &mut PageTable,
        start: u64,
    ) -> DriverResult {
        let end = start + self.run.iter().map(Page::bytes).sum::<u64>();
        if !table.is_vacant(start..end) {
            return Err(DriverError { call: "cuMemMap", code: DriverError::INVALID_VALUE });
        }
        let (mut address, mut count) = (start, 0);
        let mapped = self.run.iter().try_for_each(|page| {
            // SAFETY: the page is the pool's, and the addresses are its own and vacant.
            unsafe { driver.map(address, page.bytes, page.handle)? };
            (address, count) = (address + page.bytes, count + 1);
            Ok(())
        });
        mapped.and_then(|()| self.open(driver, start..end)).inspect_err(|_| {
            let mut address = start;
            for page in &self.run[..count] {
                // SAFETY: it was mapped above, and never handed out.
                if unsafe { driver.unmap(address, page.bytes) }.is_err() {
                    table.insert(&[Page { start: address, moved: Some(Fence::PASSED), ..*page }]);
                }
                address += page.bytes;
            }
        })
    }

    /// Enters the run, which has been mapped at `start`, in the table. Returns its range.
    pub(super) fn commit(&mut self, table: &mut PageTable, start: u64) -> Range<u64> {
        let end = self.run.iter_mut().fold(start, |address, page| {
            page.start = address;
            address + page.bytes
        });
        table.insert(&self.run);
        start..end
    }

    /// Opens new mappings to the pool's device and its peers.
    fn open(&self, driver: &impl Driver, range: Range<u64>) -> DriverResult {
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
        mapped: &[Page],
        device: u32,
    ) -> DriverResult {
        for page in mapped {
            // SAFETY: the page is mapped there.
            unsafe { driver.set_access(page.start, page.bytes, Some(device))? };
        }
        self.peers |= 1 << device;
        Ok(())
    }
}
