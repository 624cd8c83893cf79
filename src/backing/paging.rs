//! The driver's calls that create and release pages, gathered into a *job* that runs outside the pool's lock.
//!
//! These calls cost about 50 µs for each page, so 8 GiB of small pages would hold the lock for 0.2 s. A job
//! therefore has three steps, and only the first and the last need the lock:
//!
//! 1. *Stage*: take the old pages out of the pool's tables, and choose the addresses of the new ones.
//! 2. *Run*: release the old pages, and then create and map the new ones.
//! 3. *Finish*: enter the new pages in the tables, and whatever the driver would not take back.
//!
//! A growth has only new pages, a trim only old ones, and a split has both at the same addresses.
//!
//! A pool has one job at a time, since several threads map no faster than one. Nothing else may spend the
//! budget or add pages while the job is out, so no budget and no addresses have to be set aside for it.

use std::ops::Range;

use super::mapper::Mapper;
use super::{Page, Presence};
use crate::driver::{Backing, Driver, DriverError, DriverResult};
use crate::error::{Error, reserved_vec};

/// Its storage is reserved once, and used again by every job.
pub(crate) struct Job {
    /// The old pages, and then the new ones. Each page's presence says how far the job has got with it.
    pub(super) pages: Vec<Page>,
    pub(super) old_count: usize,
    pub(super) mapper: Mapper,
    /// The most that the driver can give, as far as the miss and then the job have found out.
    pub(super) obtainable_bytes: u64,
    pub(super) result: DriverResult,
}

impl Job {
    pub(super) fn new(pages: usize, mapper: Mapper) -> Result<Self, Error> {
        let (pages, obtainable_bytes) = (reserved_vec(2 * pages)?, u64::MAX);
        Ok(Self { pages, old_count: 0, mapper, obtainable_bytes, result: Ok(()) })
    }

    /// Adds new pages of `page_bytes` that cover `range`. The last may be smaller.
    pub(super) fn add_new(&mut self, range: Range<u64>, page_bytes: u64) {
        self.pages.extend(Page::absent_over(range, page_bytes));
    }

    /// Makes the driver's calls. After an error, the new pages are given back as far as the driver allows.
    pub(crate) fn run(&mut self, driver: &impl Driver, backing: Backing) {
        let (old, new) = self.pages.split_at_mut(self.old_count);
        let check = || if old.is_empty() { shortfall(driver, backing, new) } else { Ok(None) };
        self.result = check().and_then(|free_bytes| {
            if let Some(bytes) = free_bytes {
                self.obtainable_bytes = self.obtainable_bytes.min(bytes);
                return Ok(());
            }
            // SAFETY: staging takes only pages that no block has, and whose work has finished.
            old.iter_mut().rev().try_for_each(|page| unsafe { page.give_back(driver) })?;
            // SAFETY: staging chooses only addresses of the pool's that are vacant once the old pages have gone.
            let mut result = unsafe { make(driver, self.mapper, new) };
            if result.is_err_and(|error| has_room_now(driver, backing, new, error)) {
                // SAFETY: as above.
                result = unsafe { make(driver, self.mapper, new) };
            }
            let Err(error) = result else { return Ok(()) };
            let made = new.iter().take_while(|page| page.presence != Presence::Absent);
            let (made_bytes, refused) = (made.clone().map(Page::bytes).sum::<u64>(), made.count());
            // SAFETY: no block has ever been on these pages.
            new.iter_mut().rev().for_each(|page| _ = unsafe { page.give_back(driver) });
            if error.code != DriverError::OUT_OF_MEMORY {
                return Err(error);
            }
            // A driver that has refused a large page may still have almost as much in small ones.
            self.obtainable_bytes = made_bytes + new.get(refused).map_or(0, Page::bytes) - 1;
            Ok(())
        });
    }
}

/// The device's free bytes, if they are too few for these pages. Creating the pages one by one would
/// find that out too, but only after taking all the free memory from the device's other users.
fn shortfall(driver: &impl Driver, backing: Backing, pages: &[Page]) -> DriverResult<Option<u64>> {
    if pages.len() < 2 || driver.capabilities().synchronous {
        return Ok(None);
    }
    let bytes = pages.iter().map(Page::bytes).sum();
    if bytes <= driver.memory(backing)?.0 {
        return Ok(None);
    }
    // The figure leaves out caches that the driver or the system would give up when asked. So the driver has
    // the last word, on one request for all the bytes, which takes nothing if it fails.
    match driver.create_page(bytes) {
        // The driver may give up its idle graph memory and still refuse, so the figure is read again.
        Err(DriverError { code: DriverError::OUT_OF_MEMORY, .. }) => {
            Ok(Some(driver.memory(backing)?.0).filter(|&free_bytes| free_bytes < bytes))
        }
        // SAFETY: the page is new, and is mapped nowhere.
        page => unsafe { driver.release_page(page?) }.map(|()| None),
    }
}

/// Whether the pages that are still absent would fit, although the driver has just refused a call. CUDA gives
/// up its idle graph memory for a page that does not fit, and refuses that page all the same. If no page
/// is absent, the refused call was a mapping, and the answer is no.
fn has_room_now(
    driver: &impl Driver,
    backing: Backing,
    pages: &[Page],
    error: DriverError,
) -> bool {
    let absent = pages.iter().filter(|page| page.presence == Presence::Absent);
    let bytes = absent.map(Page::bytes).sum::<u64>();
    error.code == DriverError::OUT_OF_MEMORY
        && !driver.capabilities().synchronous
        && driver.memory(backing).is_ok_and(|(free_bytes, _)| (1..=free_bytes).contains(&bytes))
}

/// Creates and maps absent pages, and opens them to the device. All are created before any is mapped,
/// since a refusal is then cheaper to undo. A second call goes on from where the first has failed.
///
/// # Safety
/// The pages' addresses are the pool's, and no other pages are mapped there.
unsafe fn make(driver: &impl Driver, mapper: Mapper, pages: &mut [Page]) -> DriverResult {
    pages.iter_mut().try_for_each(|page| page.create(driver))?;
    // SAFETY: the caller's promise.
    pages.iter_mut().try_for_each(|page| unsafe { page.map(driver) })?;
    mapper.open_pages(driver, pages)
}
