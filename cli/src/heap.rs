//! Ends the command with an error when the host's memory runs out, where Rust would abort.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Write};

/// The system's allocator, which never returns null.
pub struct ExitWhenFull {
    pub exit_code: u8,
}

impl ExitWhenFull {
    fn checked(&self, memory: *mut u8, bytes: usize) -> *mut u8 {
        if memory.is_null() {
            // Standard error has no buffer, so this allocates nothing.
            _ = writeln!(
                io::stderr(),
                "cupool: the host is out of memory, at a request for {bytes} bytes: use a shorter \
                 recording, or raise the limit on this process's memory"
            );
            std::process::exit(self.exit_code.into());
        }
        memory
    }
}

// SAFETY: each call goes to `System` unchanged, and its result is returned unchanged or not at all.
// Nothing here unwinds.
unsafe impl GlobalAlloc for ExitWhenFull {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` asks for.
        self.checked(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as for `alloc`.
        self.checked(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as for `alloc`, and `memory` is from `System`.
        self.checked(unsafe { System.realloc(memory, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as for `realloc`.
        unsafe { System.dealloc(memory, layout) }
    }
}
