//! Running a part of a test in a forked child.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// A child that still runs after this long has hung, and is ended by a signal.
const PATIENCE_SECONDS: u32 = 5;

/// Runs `child` in a fork, and returns the fork's wait status, which is 0 unless `child` panics or hangs.
#[must_use = "a child's failure shows only in its status"]
pub fn in_child(child: impl FnOnce()) -> i32 {
    // SAFETY: the child never returns into the test harness, and an alarm ends it if it hangs.
    unsafe {
        let (pid, mut status) = (libc::fork(), -1);
        if pid == 0 {
            libc::alarm(PATIENCE_SECONDS);
            libc::_exit(catch_unwind(AssertUnwindSafe(child)).is_err().into());
        }
        assert!(pid > 0 && libc::waitpid(pid, &mut status, 0) == pid);
        status
    }
}
