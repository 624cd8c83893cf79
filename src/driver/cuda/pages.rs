//! Which optional flags a device's pages can have.
//!
//! A device may advertise a flag with which its pages cannot be used. Under WSL2, some drivers create
//! and map a page for RDMA, and then fail in `cuMemSetAccess`. So one page is tried before the first
//! real one, and the flags that fail are left out. A pool that needs no pages pays nothing.

use super::Cuda;
use super::api::{PageFlags, PageProperties, call, output};
use crate::driver::{Driver, DriverError, DriverResult, RawPage};

impl PageFlags {
    /// These flags, and then each choice of fewer. Sharing goes last, since a caller has asked for it.
    fn and_fewer(self) -> impl Iterator<Item = Self> {
        let choices =
            |is_wanted| [true, false].into_iter().filter(move |&is_on| is_wanted || !is_on);
        choices(self.is_shareable).flat_map(move |is_shareable| {
            choices(self.is_for_rdma).map(move |is_for_rdma| Self { is_shareable, is_for_rdma })
        })
    }
}

/// The caller of each method has entered the context.
impl Cuda {
    /// The advertised flags that work. An error decides nothing, and the next call tries again.
    pub(super) fn page_flags(&self) -> DriverResult<PageFlags> {
        if let Some(&flags) = self.0.working_flags.get() {
            return Ok(flags);
        }
        let mut tried = Ok(());
        for flags in self.0.advertised_flags.and_fewer() {
            tried = self.try_page(flags);
            match tried {
                Ok(()) => return Ok(*self.0.working_flags.get_or_init(|| flags)),
                // A full card is no fault of the flags.
                Err(DriverError { code: DriverError::OUT_OF_MEMORY, .. }) => break,
                Err(_) => {}
            }
        }
        tried.map(|()| self.0.advertised_flags)
    }

    pub(super) fn create_page_with(&self, bytes: u64, flags: PageFlags) -> DriverResult<RawPage> {
        let properties = PageProperties::on(self.device(), flags);
        // SAFETY: the pointers are to locals.
        output(|page| unsafe { call!(self, cuMemCreate(page, bytes as _, &properties, 0)) })
            .map(RawPage)
    }

    /// Makes one page usable, and gives it back.
    fn try_page(&self, flags: PageFlags) -> DriverResult {
        let bytes = self.0.page_bytes.unwrap_or(0);
        let page = self.create_page_with(bytes, flags)?;
        // SAFETY: the page and the addresses are new, and no work uses them.
        unsafe {
            let tried = self.reserve_addresses(bytes).and_then(|address| {
                let opened = self.map(address, bytes, page).and_then(|()| {
                    let opened = self.set_access(address, bytes, None);
                    _ = self.unmap(address, bytes);
                    opened
                });
                _ = self.free_addresses(address, bytes);
                opened
            });
            _ = self.release_page(page);
            tried
        }
    }
}
