//! Work that safe cudarc calls can queue out of the pool's sight, and that a sleep would make fault.
//!
//! cudarc asks a buffer for its address, and then queues its copy. The pool hears of the first step and
//! not of the second, so it cannot wait for a thread that is between them. Nor does it hear when a graph
//! that the caller captured is launched. A safe sleep is therefore allowed only where neither can happen.

use crate::driver::{Driver, current_thread};
use crate::error::Error;
use crate::graph::Graphs;
use crate::pool::{Holdings, Shared};
use crate::reclaim::forget_graphs;

// `Shared::cudarc_callers` is `NOBODY`, one thread's number, or `SEVERAL`. It changes under the pool's
// lock, at most twice, and only while the pool is awake. So a thread that finds itself covered needs no
// lock, since each safe sleep by another thread is refused from then on.
const NOBODY: u64 = 0;
const SEVERAL: u64 = 1;

/// Notes that the calling thread is giving cudarc the address of one of the pool's buffers.
#[inline(always)]
pub(crate) fn note_cudarc_call<D: Driver>(pool: &Shared<D>) -> Result<(), Error> {
    let callers = pool.cudarc_callers.get();
    if callers == SEVERAL || callers == current_thread() { Ok(()) } else { add_caller(pool) }
}

#[cold]
fn add_caller<D: Driver>(pool: &Shared<D>) -> Result<(), Error> {
    let callers = &pool.cudarc_callers;
    let add = || callers.set(if callers.get() == NOBODY { current_thread() } else { SEVERAL });
    pool.with_state(|_| pool.check_awake().map(|()| add()))?
}

/// Fails if safe code could queue such work while the calling thread puts the pool to sleep.
pub(super) fn refuse_unseen_work<D: Driver>(
    holdings: &mut Holdings<D>,
    graphs: &mut Graphs,
) -> Result<(), Error> {
    if ![NOBODY, current_thread()].contains(&holdings.shared.cudarc_callers.get()) {
        return Err(Error::Invalid(
            "another thread has passed this pool's buffers to cudarc, and the pool cannot see whether that call is over: make sure that it is, and call `Pool::sleep_unchecked`",
        ));
    }
    forget_graphs(holdings, graphs)?;
    if graphs.has_foreign() {
        return Err(Error::Invalid(
            "a graph that the pool does not own uses its memory, and a launch during the sleep would fault: capture with `Lane::capture`, or keep from launching it and call `Pool::sleep_unchecked`",
        ));
    }
    Ok(())
}
