//! Faulting in a mapping's pages, on several threads that one call starts and joins.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{from_ref, null, null_mut, with_exposed_provenance_mut as pointer};

use arrayvec::ArrayVec;

use super::cpus::Cpus;
use super::mapping::{HUGE_PAGE_BYTES, Mapping, page_bytes};
use crate::sync::{AtomicBool, AtomicU64, Ordering};

/// Twice as many threads are only about a quarter faster, and take CPUs from the rest of the program.
const MOST_THREADS: usize = 8;
/// A thread is started only if it has about so much to touch.
const BYTES_PER_THREAD: usize = 2 * HUGE_PAGE_BYTES;
/// The available memory is checked again each time that so much more has been touched. It is
/// no more than the least margin that `available_bytes` keeps back.
pub(super) const CHECK_BYTES: usize = 32 * HUGE_PAGE_BYTES;

/// What the threads share. Both atomics are Relaxed and pair with nothing, since neither publishes
/// other data: `pthread_join` orders all that a thread did before what the caller does next.
struct Job<'a> {
    mapping: &'a Mapping,
    cpus: &'a Cpus,
    has_room: &'a (dyn Fn(u64) -> bool + Sync),
    /// The offset of the first huge page that no thread has taken. It may pass the mapping's end.
    next_offset: AtomicU64,
    is_refused: AtomicBool,
}

/// Gives every page of a new mapping its memory, from `cpus`. The calling thread's own affinity
/// stays as it is.
///
/// Other processes allocate too, so now and then it asks `has_room` about the bytes that are still
/// to come. If the answer is no, it stops and returns false.
#[must_use]
pub(crate) fn touch(
    mapping: &mut Mapping,
    cpus: &Cpus,
    has_room: &(dyn Fn(u64) -> bool + Sync),
) -> bool {
    let workers = mapping.bytes().div_ceil(BYTES_PER_THREAD).min(cpus.count).min(MOST_THREADS);
    let (next_offset, is_refused) = (AtomicU64::new(0), AtomicBool::new(false));
    let job = Job { mapping, cpus, has_room, next_offset, is_refused };
    // The caller is one of the workers, unless it could be running far from the GPU.
    let is_caller_near = cpus.subset.is_none();
    let threads: ArrayVec<_, MOST_THREADS> = (usize::from(is_caller_near)..workers)
        // SAFETY: each thread is joined below, and nothing before that can panic.
        .map_while(|_| unsafe { job.start_thread() })
        .collect();
    if is_caller_near || threads.is_empty() {
        job.run();
    }
    for thread in threads {
        // SAFETY: the thread was started above, and is joined once.
        unsafe { libc::pthread_join(thread, null_mut()) };
    }
    // Relaxed: see `Job`.
    !job.is_refused.load(Ordering::Relaxed)
}

impl Job<'_> {
    /// `None` if the system has no more threads. This avoids `std::thread`, which allocates.
    ///
    /// # Safety
    /// The caller joins the thread before the job moves or is dropped.
    unsafe fn start_thread(&self) -> Option<libc::pthread_t> {
        extern "C" fn work(job: *mut c_void) -> *mut c_void {
            // SAFETY: this is the job that `start_thread` was called on, which outlives the thread.
            let job = unsafe { &*job.cast::<Job>() };
            job.cpus.confine_this_thread();
            job.run();
            null_mut()
        }
        let (mut thread, job) = (MaybeUninit::uninit(), from_ref(self).cast_mut().cast());
        // SAFETY: the job is `Sync`, and a call that succeeds has written the thread's handle.
        unsafe {
            let code = libc::pthread_create(thread.as_mut_ptr(), null(), work, job);
            (code == 0).then(|| thread.assume_init())
        }
    }

    /// Takes one huge page at a time until none is left, so that a slow thread holds up little.
    fn run(&self) {
        let (address, bytes, step) = (self.mapping.address(), self.mapping.bytes(), page_bytes());
        // Relaxed, here and below: see `Job`.
        while !self.is_refused.load(Ordering::Relaxed) {
            let start =
                self.next_offset.fetch_add(HUGE_PAGE_BYTES as u64, Ordering::Relaxed) as usize;
            if start >= bytes {
                return;
            }
            // The other threads go on during a check. What they touch meanwhile must not count
            // both as used and as still to come, so the question leaves out the next stretch.
            let is_due = start > 0 && start.is_multiple_of(CHECK_BYTES);
            if is_due && !(self.has_room)((bytes - start).saturating_sub(CHECK_BYTES).max(1) as u64)
            {
                return self.is_refused.store(true, Ordering::Relaxed);
            }
            // The kernel may have no huge page to give, so each ordinary page is touched.
            for offset in (start..bytes.min(start + HUGE_PAGE_BYTES)).step_by(step) {
                // SAFETY: the byte is in the mapping, and no other thread has taken its page.
                unsafe { pointer::<u8>(address + offset).write_volatile(0) };
            }
        }
    }
}
