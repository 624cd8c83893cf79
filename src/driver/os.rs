//! The operating system's virtual memory.

pub(crate) use platform::*;

/// A page whose first byte is set in this process, and zero in any fork of it.
pub(super) struct ParentPage(usize);

impl ParentPage {
    /// `None` if the kernel cannot wipe a page at a fork.
    #[cfg(target_os = "linux")]
    pub(super) fn new() -> Option<Self> {
        let page = Self(reserve(1)?);
        let first = std::ptr::with_exposed_provenance_mut::<u8>(page.0);
        // SAFETY: the page is new and ours, and is written only once it is committed.
        unsafe {
            if !commit(page.0, 1) || libc::madvise(first.cast(), 1, libc::MADV_WIPEONFORK) != 0 {
                return None;
            }
            first.write(1);
        }
        Some(page)
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn new() -> Option<Self> {
        None
    }

    #[inline]
    pub(super) fn is_wiped(&self) -> bool {
        // SAFETY: the page is committed, and no thread writes it. The read is volatile because a
        // fork changes it without the compiler's knowledge.
        unsafe { std::ptr::with_exposed_provenance::<u8>(self.0).read_volatile() == 0 }
    }
}

impl Drop for ParentPage {
    fn drop(&mut self) {
        // SAFETY: the page is ours, and nothing refers into it.
        unsafe { release(self.0, 1) };
    }
}

#[cfg(unix)]
mod platform {
    use std::ptr::with_exposed_provenance_mut as pointer;

    const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;

    /// Free and total bytes of RAM. Caches that the system would give up have no portable count,
    /// so all of it is called free.
    pub(crate) fn memory() -> (u64, u64) {
        // SAFETY: `sysconf` only reads settings.
        let (pages, page_bytes) =
            unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
        let total = pages.max(0) as u64 * page_bytes.max(0) as u64;
        (total, total)
    }

    /// A number above one that no other running thread has.
    #[inline]
    pub(crate) fn current_thread() -> u64 {
        // SAFETY: it only reads the thread's own address.
        unsafe { libc::pthread_self() as usize as u64 }
    }

    pub(crate) fn reserve(bytes: usize) -> Option<usize> {
        // SAFETY: a new mapping, at an address of the system's choice.
        let start =
            unsafe { libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_NONE, PRIVATE, -1, 0) };
        (start != libc::MAP_FAILED).then(|| start.expose_provenance())
    }

    /// # Safety
    /// Here and below: the range is the caller's own, from `reserve`, and nothing refers into it.
    pub(crate) unsafe fn commit(address: usize, bytes: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe { libc::mprotect(pointer(address), bytes, libc::PROT_READ | libc::PROT_WRITE) == 0 }
    }

    pub(crate) unsafe fn decommit(address: usize, bytes: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            libc::mmap(pointer(address), bytes, libc::PROT_NONE, PRIVATE | libc::MAP_FIXED, -1, 0)
                != libc::MAP_FAILED
        }
    }

    pub(crate) unsafe fn discard(address: usize, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { libc::madvise(pointer(address), bytes, libc::MADV_DONTNEED) };
    }

    pub(crate) unsafe fn release(address: usize, bytes: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe { libc::munmap(pointer(address), bytes) == 0 }
    }
}

#[cfg(windows)]
mod platform {
    const COMMIT: u32 = 0x1000;
    const RESERVE: u32 = 0x2000;
    const DECOMMIT: u32 = 0x4000;
    const RELEASE: u32 = 0x8000;
    const RESET: u32 = 0x8_0000;
    const NO_ACCESS: u32 = 1;
    const READ_WRITE: u32 = 4;

    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn VirtualAlloc(address: usize, bytes: usize, kind: u32, protection: u32) -> usize;
        fn VirtualFree(address: usize, bytes: usize, kind: u32) -> i32;
        fn GlobalMemoryStatusEx(status: *mut [u64; 8]) -> i32;
        safe fn GetCurrentThreadId() -> u32;
    }

    /// A number above one that no other running thread has.
    #[inline]
    pub(crate) fn current_thread() -> u64 {
        u64::from(GetCurrentThreadId()) + 2
    }

    /// Free and total bytes of RAM.
    pub(crate) fn memory() -> (u64, u64) {
        // `MEMORYSTATUSEX`: its own size and the load, total RAM, available RAM, and five more.
        let mut status = [64, 0, 0, 0, 0, 0, 0, 0];
        // SAFETY: the array has the structure's size and alignment.
        unsafe { GlobalMemoryStatusEx(&mut status) };
        (status[2], status[1])
    }

    pub(crate) fn reserve(bytes: usize) -> Option<usize> {
        // SAFETY: a new reservation, at an address of the system's choice.
        Some(unsafe { VirtualAlloc(0, bytes, RESERVE, NO_ACCESS) }).filter(|&start| start != 0)
    }

    /// # Safety
    /// Here and below: the range is the caller's own, from `reserve`, and nothing refers into it.
    pub(crate) unsafe fn commit(address: usize, bytes: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe { VirtualAlloc(address, bytes, COMMIT, READ_WRITE) != 0 }
    }

    pub(crate) unsafe fn decommit(address: usize, bytes: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe { VirtualFree(address, bytes, DECOMMIT) != 0 }
    }

    pub(crate) unsafe fn discard(address: usize, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { VirtualAlloc(address, bytes, RESET, READ_WRITE) };
    }

    pub(crate) unsafe fn release(address: usize, _bytes: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe { VirtualFree(address, 0, RELEASE) != 0 }
    }
}
