//! An allocation for which its lane or its private pool has no free block.

use cupool::DriverError;
use cupool_capi::ffi::Status;
use cupool_capi::{Error, Result};

use super::FrameworkPool;
use super::wait::Purpose;
use crate::blocks::{Blocks, Met};
use crate::device::Device;
use crate::lanes::Name;
use crate::private::{Borrowed, Lender, PrivateId};
use crate::proxy::MUST_WAIT;
use crate::segments::{self, Routed};

/// How many times a shortage waits for the device. It waits again only if memory was freed too late
/// for the last wait to cover it.
const MOST_WAITS: usize = 4;

/// A request for memory.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) met: Met,
    pub(super) bytes: usize,
    /// The private pool that is to serve it, if any.
    pub(super) pool: Option<PrivateId>,
    pub(super) is_from_pytorch: bool,
}

impl Request {
    pub(super) fn routed(self, pool: PrivateId) -> Routed {
        Routed { pool, stream: Name::of(self.met.stream), requested_bytes: self.bytes }
    }
}

/// How far a request can get under the lock.
enum Attempt {
    Served(u64),
    /// Its private pool needs a segment of so many bytes from its lender.
    Borrow(Routed, Lender, u64),
}

impl<D: Device> FrameworkPool<D> {
    /// Looks for memory, and after a shortage gathers all that is free and looks again. No lock is held.
    #[cold]
    pub(super) fn miss(&self, request: Request) -> Result<u64> {
        let mut result = self.first_attempt(request).and_then(|attempt| self.finish(attempt));
        if let Err(error) = result
            && is_shortage(&error)
        {
            self.lock()?.ledger.usage.retries += 1;
            result = self.after_shortage(request, error);
        }
        result.or_else(|error| {
            let blocks = &mut *self.lock()?;
            if is_exhaustion(error.status()) {
                let is_ordinary = request.pool.is_none_or(|id| id == PrivateId::NONE);
                let may_resort =
                    request.is_from_pytorch && is_ordinary && request.met.capture().is_none();
                let stream = Name::of(request.met.stream);
                let resort = || segments::alloc_last_resort(blocks, stream, request.bytes);
                if let Some(address) = may_resort.then(resort).flatten() {
                    return Ok(address);
                }
                blocks.ledger.usage.exhaustions += 1;
            }
            blocks.ledger.failures += 1;
            Err(error)
        })
    }

    /// Tries to serve a request. It waits first only if no lane can be opened for the request's stream,
    /// or, outside PyTorch, if much memory is stranded.
    fn first_attempt(&self, request: Request) -> Result<Attempt> {
        let (mut blocks, Request { met, .. }) = (self.lock()?, request);
        let must_wait = request.pool.is_none()
            && (blocks.lanes.make_room(self.pool.driver(), met.key, Name::of(met.stream))
                || (!request.is_from_pytorch && blocks.is_overrun(met)));
        if !must_wait {
            return attempt(&mut blocks, request);
        }
        drop(blocks);
        self.after_wait(Purpose::TIDY, |blocks| attempt(blocks, request))
    }

    /// Waits for the device, takes back what unused private pools have free, and tries again.
    fn after_shortage(&self, request: Request, mut error: Error) -> Result<u64> {
        for _ in 0..MOST_WAITS {
            // Memory that another thread is giving to `cudaFree` is about to be free. A caller's allocator
            // is not waited for, since it may need Python's lock, or be running on this very thread.
            drop(self.has_returned.wait_while(self.lock()?, |blocks| blocks.returning > 0));
            let (released, attempt, was_overtaken) =
                self.after_wait(Purpose::GATHER, |blocks| {
                    let released = segments::release_unused(blocks, |_| true);
                    // Released segments make room only once their lenders have them, outside the lock.
                    let attempt = match released.has_segments() {
                        true => Err(error),
                        false => self.attempt_with_all_memory(blocks, request),
                    };
                    let has_parked = blocks.wait.iter().any(|wait| wait.parked().next().is_some());
                    let was_overtaken =
                        released.has_segments() || has_parked || blocks.returning > 0;
                    Ok((released, attempt, was_overtaken))
                })?;
            self.return_segments(released)?;
            match attempt.and_then(|attempt| self.finish(attempt)) {
                Err(next) if was_overtaken && is_shortage(&next) => error = next,
                result => return result,
            }
        }
        Err(error)
    }

    /// An attempt at a time when all the free memory is idle.
    fn attempt_with_all_memory(&self, blocks: &mut Blocks<D>, request: Request) -> Result<Attempt> {
        let attempt = attempt(blocks, request);
        let level_bytes = match &attempt {
            Ok(Attempt::Served(_)) => return attempt,
            // A lender can have only what the inner pool gives back to the driver.
            Ok(Attempt::Borrow(.., bytes)) => {
                self.initial_bytes.min(self.pool.stats().reserved_bytes.saturating_sub(*bytes))
            }
            // As in the frameworks, a request that fails leaves the cache empty.
            Err(_) => self.initial_bytes.min(self.own_limit_bytes(blocks)),
        };
        // A failed trim is ignored: the request then fails with an error of its own.
        _ = blocks.calling(|it| it.pool.trim_to(level_bytes));
        attempt
    }

    /// Gets the segment that an attempt has asked for. No lock is held, since a lender may run Python.
    fn finish(&self, attempt: Attempt) -> Result<u64> {
        let (request, lender, bytes) = match attempt {
            Attempt::Served(address) => return Ok(address),
            Attempt::Borrow(request, lender, bytes) => (request, lender, bytes),
        };
        let is_budgeted = lender.is_budgeted;
        self.set_aside(bytes, is_budgeted)?;
        // This is declared before the guard, so that a segment which cannot be used goes back to its
        // lender only after the lock is released.
        let mut segment = lender.source.allocate(bytes).map(|address| Borrowed { lender, address });
        let blocks = &mut *self.lock()?;
        blocks.ledger.count_borrowed(bytes, is_budgeted, -1);
        let added = match segment {
            Some(_) => (blocks.check_awake())
                .and_then(|()| segments::add_borrowed(blocks, request, &mut segment, bytes)),
            None => {
                let call = if is_budgeted { "cudaMalloc" } else { "a MemPool's allocator" };
                Err(cupool::Error::from(DriverError { call, code: DriverError::OUT_OF_MEMORY })
                    .into())
            }
        };
        self.apply_limit(blocks).and(added)?;
        Ok(segments::alloc(blocks, request).expect("it has just got a hole"))
    }
}

fn attempt<D: Device>(blocks: &mut Blocks<D>, request: Request) -> Result<Attempt> {
    let Some(id) = request.pool else {
        return blocks.alloc_cold(request.met, request.bytes).map(Attempt::Served);
    };
    blocks.check_awake()?;
    let request = request.routed(id);
    if let Some(address) = segments::alloc(blocks, request) {
        return Ok(Attempt::Served(address));
    }
    let pool = segments::find(blocks, id)?;
    let bytes = pool.segment_bytes(request.bytes());
    if let Some(lender) = pool.lender.clone() {
        return Ok(Attempt::Borrow(request, lender, bytes));
    }
    segments::grow(blocks, request, bytes)?;
    Ok(Attempt::Served(segments::alloc(blocks, request).expect("it has just got a hole")))
}

/// Whether a wait for the device may cure the error.
fn is_shortage(error: &Error) -> bool {
    is_exhaustion(error.status())
        || error.status() == Status::CupoolErrorCapacity
        || *error == Error::Pool(MUST_WAIT.into())
}

pub(crate) fn is_exhaustion(status: Status) -> bool {
    matches!(status, Status::CupoolErrorOutOfMemory | Status::CupoolErrorPending)
}
