//! Anonymous memory that starts on a huge page, and can be unmapped given only its address.

use std::ptr::{null_mut, with_exposed_provenance_mut as pointer};

use crate::driver::os;

/// The size of a huge page where ordinary pages have 4 KiB.
pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Private memory that a forked child does not inherit. Dropping it unmaps it.
///
/// ```text
/// | one ordinary page | huge page | huge page | ordinary pages, for any rest |
///   holds `bytes`     ^ address                                              ^ address + bytes
/// ```
pub(crate) struct Mapping {
    /// A multiple of [`HUGE_PAGE_BYTES`].
    address: usize,
    /// A multiple of the ordinary page's size.
    bytes: usize,
}

pub(super) fn page_bytes() -> usize {
    // SAFETY: `sysconf` only reads settings.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

impl Mapping {
    /// Maps at least `bytes`, and touches none of them. `None` if the system refuses.
    pub(crate) fn new(bytes: usize) -> Option<Self> {
        const ACCESS: i32 = libc::PROT_READ | libc::PROT_WRITE;
        const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANON;
        let page_bytes = page_bytes();
        let bytes = bytes.checked_next_multiple_of(page_bytes)?;
        let padded_bytes = bytes.checked_add(HUGE_PAGE_BYTES)?;
        // SAFETY: a new mapping, at an address of the system's choice.
        let start = unsafe { libc::mmap(null_mut(), padded_bytes, ACCESS, PRIVATE, -1, 0) };
        let start = (start != libc::MAP_FAILED).then(|| start.expose_provenance())?;
        let address = (start + page_bytes).next_multiple_of(HUGE_PAGE_BYTES);
        let (header, mapping) = (address - page_bytes, Self { address, bytes });
        // SAFETY: every range lies in the new mapping, and nothing refers into that yet.
        unsafe {
            for padding in [start..header, address + bytes..start + padded_bytes] {
                if !padding.is_empty() {
                    os::release(padding.start, padding.len());
                }
            }
            // Otherwise a fork would either copy every pinned page, or share the pages until the
            // parent writes one. That write would move the parent to a page that the GPU does not see.
            if libc::madvise(pointer(header), page_bytes + bytes, libc::MADV_DONTFORK) != 0 {
                return None;
            }
            // Where this fails, the memory has ordinary pages.
            libc::madvise(pointer(address), bytes, libc::MADV_HUGEPAGE);
            pointer::<usize>(header).write(bytes);
        }
        Some(mapping)
    }

    pub(crate) fn address(&self) -> usize {
        self.address
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Leaves the memory mapped, and returns its address.
    pub(crate) fn into_address(self) -> usize {
        std::mem::ManuallyDrop::new(self).address
    }

    /// # Safety
    /// The address came from [`into_address`](Self::into_address) in this process, and nothing uses
    /// the memory any more.
    pub(crate) unsafe fn from_address(address: usize) -> Self {
        // SAFETY: by the caller's promise, the page that `new` wrote is still mapped.
        Self { address, bytes: unsafe { pointer::<usize>(address - page_bytes()).read() } }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let page_bytes = page_bytes();
        // SAFETY: the range is this value's own, and nothing refers into it.
        unsafe { os::release(self.address - page_bytes, page_bytes + self.bytes) };
    }
}
