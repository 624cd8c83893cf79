//! Gives this crate's functions to code in the binary that looks the driver's up at run time.
//!
//! cudarc does that up to 0.13 whatever its features, and later with `dynamic-loading`. So this crate
//! also defines `dlsym`, hidden like the rest. A search of the driver's library for a function that
//! is defined here finds that definition. Every other search gets the C library's answer.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::symbols::{self, hidden_symbol};

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The version of `dlsym` that every glibc for this processor has.
const FIRST_VERSION: &CStr =
    if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

/// The `dlsym` that the binary would call without this crate: glibc's, or a preloaded library's.
fn process_dlsym() -> Dlsym {
    // It is no `OnceLock`, since a host allocator may call `dlsym` from inside the first search.
    static FOUND: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    // Relaxed: the address of a function publishes no data, and every thread finds the same one.
    let mut found = FOUND.load(Ordering::Relaxed);
    // SAFETY: the names are strings, and each search finds a `dlsym`, which has this type.
    unsafe {
        if found.is_null() {
            let glibcs =
                libc::dlvsym(libc::RTLD_DEFAULT, c"dlsym".as_ptr(), FIRST_VERSION.as_ptr());
            let glibcs = std::mem::transmute::<*mut c_void, Option<Dlsym>>(glibcs);
            found =
                glibcs.expect("glibc is linked dynamically")(libc::RTLD_DEFAULT, c"dlsym".as_ptr());
            FOUND.store(found, Ordering::Relaxed);
        }
        std::mem::transmute::<*mut c_void, Dlsym>(found)
    }
}

/// Searches the driver's library with `dlsym`. Gives null if the library is not loaded.
fn search_driver(dlsym: Dlsym, name: &CStr) -> *mut c_void {
    // SAFETY: both names are strings. The handle is never closed, so the driver stays loaded.
    unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if driver.is_null() { driver } else { dlsym(driver, name.as_ptr()) }
    }
}

/// The driver's own function with this name, or null.
pub(crate) fn drivers_own(name: &CStr) -> *mut c_void {
    search_driver(process_dlsym(), name)
}

/// Whether the binary's searches come here. Naming `dlsym` also has the linker take this module's.
pub(crate) fn is_in_effect() -> bool {
    let name = c"cuMemAllocAsync";
    symbols::definition(name) == Some(search_driver(libc::dlsym, name))
}

unsafe extern "C" fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller passes a library's handle or a special one, and a string.
    let (found, name) = unsafe { (process_dlsym()(library, name), CStr::from_ptr(name)) };
    // After a failed search nothing else may be looked up, or `dlerror` would lose its message.
    if found.is_null() || [libc::RTLD_DEFAULT, libc::RTLD_NEXT].contains(&library) {
        return found;
    }
    symbols::definition(name).filter(|_| found == drivers_own(name)).unwrap_or(found)
}

hidden_symbol!(dlsym);
