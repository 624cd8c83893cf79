//! The handle of a pool.

use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::CudaContext;

use super::ending::is_only_visited;
use super::retry::{Effort, FAMILY_PATIENCE, request};
use super::{Buffer, Builder, Lane, region};
use crate::backing::Checking;
use crate::driver::{Backing, Cuda, Driver, Host, HostStream};
use crate::error::Error;
use crate::family;
use crate::graph::GraphGroup;
use crate::inspect::{self, Dump};
use crate::lifetime;
use crate::meter::{Label, Stats};
use crate::miss::{self, Miss};
use crate::policy::Aim;
use crate::pool::{Core, Handle, HeldBlock, Holdings, Owner};
use crate::reclaim;
use crate::stream::CaptureGate;
use crate::sync::{lock, pause};

/// How often `close` yields to a thread that may be holding a child's handlers only for an instant.
const GRACE_ROUNDS: u64 = if cfg!(loom) { 2 } else { 100 };

/// A budget of one device's memory. Clones share it, and it lives until they, its lanes, its
/// graphs, its children and its buffers are all gone.
///
/// ```no_run
/// use cupool::{GIB, Pool};
///
/// let context = cupool::context(0)?;
/// let stream = context.new_stream()?;
/// let pool = Pool::device(&context).budget(8 * GIB).build()?;
/// let lane = pool.lane(&stream)?;
/// let mut x = lane.alloc_zeros::<f32>(1 << 20)?;
/// x.upload(&stream, &vec![1.0; 1 << 20])?;
/// std::thread::spawn(move || drop(x));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Pool<D: Driver = Cuda> {
    pub(super) owner: Arc<Owner>,
    pub(super) handle: Handle<D>,
}

impl Pool<Cuda> {
    /// A pool of device memory. Make further pools for the same streams with [`child`](Self::child) or
    /// [`companion`](Self::companion).
    pub fn device(context: &Arc<CudaContext>) -> Builder<Cuda> {
        Builder::new(Cuda::new(context))
    }

    /// A pool of page-locked host memory, which every context can use.
    #[deprecated = "a pinned pool shares streams with a device pool: use `pool.companion(Backing::Pinned)`"]
    pub fn pinned(context: &Arc<CudaContext>) -> Builder<Cuda> {
        Self::device(context).backing(Backing::Pinned)
    }

    /// A pool of managed memory, whose budget may exceed the card's memory. Beside another pool, use that
    /// one's [`companion`](Self::companion) instead.
    pub fn managed(context: &Arc<CudaContext>) -> Builder<Cuda> {
        Self::device(context).backing(Backing::Managed)
    }
}

impl Pool<Host> {
    /// A pool of ordinary host memory. It needs no GPU and no driver.
    pub fn host() -> Builder<Host> {
        Self::builder(Host)
    }

    /// A fixed pool over bytes that the caller owns, such as a `Vec<u8>` or a `&'static mut [u8]`.
    /// They are dropped with the pool. Up to 255 bytes at each end are lost to alignment.
    pub fn region(bytes: impl AsMut<[u8]> + Send + 'static) -> Builder<Host> {
        let (address, len, owner) = region::pin(bytes);
        Self::host().over(address, len, Box::new(owner))
    }

    /// Opens a lane. Host memory has no streams to choose from.
    pub fn host_lane(&self) -> Result<Lane<Host>, Error> {
        self.lane(&Arc::new(HostStream))
    }
}

impl<D: Driver> Pool<D> {
    /// A pool on any driver, such as the [simulated device](crate::sim).
    pub fn builder(driver: D) -> Builder<D> {
        Builder::new(Ok(driver))
    }

    /// A fixed pool over `bytes` of the driver's memory at `address`.
    ///
    /// # Safety
    /// The range must be one allocation, with no work queued on it and, on the host, initialised.
    /// It must stay valid, and be left alone, until the pool and all its buffers are gone.
    pub unsafe fn raw_region(driver: D, address: u64, bytes: u64) -> Builder<D> {
        Self::builder(driver).over(address, bytes, Box::new(()))
    }

    /// A pool with a backing and a budget of its own, for the same streams as this one. A pinned pool is
    /// the usual case. Neither pool keeps the other alive.
    ///
    /// The two share only their [`CaptureGate`]. Unrelated pools should not share a stream: CUDA can
    /// crash if one ends a capture while the other, on another thread, records an event there.
    ///
    /// ```
    /// use cupool::{Backing, GIB, Pool, sim::Sim};
    ///
    /// let sim = Sim::new(GIB);
    /// let (stream, pool) = (sim.stream(), Pool::builder(sim).build()?);
    /// let pinned = pool.companion(Backing::Pinned).build()?;
    /// let mut staging = pinned.lane(&stream)?.alloc_host::<u32>(2)?;
    /// staging.copy_from(&stream, &pool.lane(&stream)?.alloc_zeros(2)?)?;
    /// assert_eq!(staging.read()?, [0, 0]);
    /// # Ok::<(), cupool::Error>(())
    /// ```
    pub fn companion(&self, backing: Backing) -> Builder<D> {
        Builder::beside(&self.handle).backing(backing)
    }

    /// Opens a lane on a stream of the pool's context. The pool keeps the stream alive for as long
    /// as it may have to fence it.
    pub fn lane(&self, stream: &Arc<D::Stream>) -> Result<Lane<D>, Error> {
        Lane::open(self, stream)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.handle.config.name
    }

    /// Its kind of memory.
    pub fn backing(&self) -> Backing {
        self.handle.config.backing()
    }

    /// Its driver.
    pub fn driver(&self) -> &D {
        &self.handle.driver
    }

    /// Makes a growing pool a fixed one, with the memory that it has now. If it has needed views or made
    /// large pages, it may go on mapping its own free pages into them.
    pub fn freeze(&self) -> Result<(), Error> {
        if self.handle.config.checking == Checking::PassThrough {
            return Err(Error::Invalid("a pass-through pool has no memory of its own to freeze"));
        }
        self.handle.freeze()
    }

    /// Has it grow as if its budget were `bytes`, if that is less. What it holds already stays until
    /// a trim. It is for an adapter whose host can change a limit at any time.
    #[doc(hidden)]
    pub fn set_limit(&self, bytes: u64) -> Result<(), Error> {
        self.handle.with_state(|state| state.memory.budget_mut().set_cap(bytes))
    }

    /// Whether it is fixed or frozen.
    pub fn is_fixed(&self) -> bool {
        self.handle.is_frozen()
    }

    /// Gives free pages back to the driver, keeping at least the release threshold, and returns
    /// the bytes given. It skips memory whose work has not finished, and fixed and sleeping pools give nothing.
    pub fn trim(&self) -> Result<u64, Error> {
        self.trim_with(self.handle.config.memory.release_threshold_bytes, Aim::AtLeast)
    }

    /// As [`trim`](Self::trim), until no more than `level_bytes` are reserved.
    pub fn trim_to(&self, level_bytes: u64) -> Result<u64, Error> {
        self.trim_with(level_bytes, Aim::AtMost)
    }

    fn trim_with(&self, level_bytes: u64, aim: Aim) -> Result<u64, Error> {
        request(&self.handle, &Effort::ONCE, |pool| {
            let bytes = miss::trim(&mut Miss::of(pool), level_bytes, aim)?;
            pool.shared.streams.retire_unused(pool.scope)?;
            Ok(bytes)
        })
    }

    /// Has a free run of `bytes` in the pool, so that [`Lane::alloc_ready`] can serve as much, here or in a child.
    /// It grows the pool or gets memory from the family as an allocation would, and does nothing if the run is
    /// there. Call it from a housekeeping thread, so that the request path need not wait for the driver.
    ///
    /// # Errors
    /// As for an allocation of that size, but the out-of-memory handler is not called.
    pub fn keep_ready(&self, bytes: u64) -> Result<(), Error> {
        request(&self.handle, &Effort::ONCE, |pool| {
            miss::keep_ready(&mut Miss::begin(pool)?, bytes)
        })
    }

    /// How many more bytes it could serve: its free memory, its unspent budget as far as the device has room, and
    /// what its family has free above the floors. It counts no memory that a handler would have to free.
    ///
    /// The bytes may be in pieces, or in a lane's reservation, so one buffer of that size need not fit. This
    /// takes the lock of each pool that it counts, in turn.
    pub fn available_bytes(&self) -> Result<u64, Error> {
        inspect::available_bytes(&self.handle)
    }

    /// Takes back every freed block whose streams and graphs are done with it, without waiting.
    /// Misses do this as needed, so call it for current statistics, or for checking mode's findings.
    pub fn reclaim(&self) -> Result<(), Error> {
        self.handle.locked(reclaim::reclaim_and_report)
    }

    /// Its figures.
    pub fn stats(&self) -> Stats {
        self.handle.cores().iter().for_each(Core::refresh);
        inspect::pool_stats(&self.handle)
    }

    /// Its figures and all its descendants' together, with each byte counted once. The budget is its own,
    /// and the peaks are upper bounds. This takes each pool's lock in turn, and keeps none of them alive.
    pub fn total_stats(&self) -> Result<Stats, Error> {
        inspect::total_stats(&self.handle)
    }

    /// Restarts the peaks, its lanes' too, from the present figures. It holds up each lane for a moment.
    pub fn reset_peaks(&self) {
        inspect::reset_peaks(&self.handle);
    }

    /// Lists its pages and blocks. This takes the pool's lock, and holds up a lane for a few blocks at a time.
    pub fn dump(&self) -> Result<Dump, Error> {
        self.handle.with_state(|state| inspect::dump(&self.handle, state))
    }

    /// The label with this name, for [`Lane::set_label`] and [`Buffer::set_label`]. It takes a
    /// lock and keeps the name, so make labels beforehand.
    pub fn label(&self, name: &str) -> Result<Label, Error> {
        self.handle.check_not_forked().map(|()| lock(&self.handle.config.labels).intern(name))
    }

    /// A new group for [`Lane::capture_in`].
    pub fn graph_group(&self) -> Result<GraphGroup, Error> {
        self.handle.with_state(|state| state.new_group())
    }

    /// Panics, and names the rule, if the books of the pool's parts disagree. It is for tests, in
    /// which no other thread is using the pool.
    #[cfg(feature = "sim")]
    #[doc(hidden)]
    pub fn audit(&self) {
        _ = self.handle.with_state(|state| inspect::audit(&self.handle, state));
    }

    /// How many graphs hold its memory. The driver reports the end of a graph that the pool does not
    /// own from a thread of its own, so such a graph can count for a moment after it is gone and idle.
    pub fn live_graphs(&self) -> Result<usize, Error> {
        self.handle.locked(|pool| {
            let (holdings, graphs) = &mut Holdings::with_graphs(pool);
            reclaim::forget_graphs(holdings, graphs).map(|()| graphs.count())
        })
    }

    /// The gate that it shares with its parents, children and companions, for captures that no lane runs.
    pub fn capture_gate(&self) -> Arc<CaptureGate> {
        self.handle.config.capture_gate.clone()
    }

    /// Lets the device of `peer` use the pool's memory, present and future. Children that are built
    /// afterwards inherit this. For a child of a fixed pool, it covers all of the parent.
    pub fn enable_peer(&self, peer: &D) -> Result<(), Error> {
        family::enable_peer(&self.handle, peer)
    }

    /// Whether this process is a fork of the one that built the pool. There, every call that would
    /// take a lock or reach the driver gives [`Error::Forked`]. So does the host's access to pinned
    /// memory, which a child does not inherit.
    #[inline]
    pub fn is_forked(&self) -> bool {
        self.handle.check_not_forked().is_err()
    }

    /// Fences a stream for the last time. Call it before destroying a stream that the pool was only
    /// lent, as by `wrap_borrowed_stream`: the pool cannot keep that alive. Its buffers stay valid.
    ///
    /// # Safety
    /// No more work that uses the pool's memory may be queued on the stream, and its lanes may
    /// only be dropped.
    pub unsafe fn forget_stream(&self, stream: &D::Stream) -> Result<(), Error> {
        self.handle.locked(|pool| lifetime::forget_stream(pool, stream))
    }

    /// Turns an address from [`Buffer::into_address`] back into a buffer, of as many `T` as fit.
    /// It looks the address up without a lock; [`Buffer::into_raw`] gives a token that needs no lookup.
    ///
    /// # Safety
    /// The bytes must be valid as `T`, and aligned for it. The call that gave up the address must
    /// happen before this one, and no other call may be taking back the same address.
    ///
    /// # Errors
    /// If the pool has no buffer given up at that address.
    pub unsafe fn from_address<T>(&self, address: u64) -> Result<Buffer<T, D>, Error> {
        // SAFETY: the caller's promise.
        let found = unsafe { HeldBlock::from_address(&self.handle, address) };
        let block =
            found.ok_or(Error::Invalid("no buffer of this pool was given up at that address"))?;
        let bytes = self.handle.blocks.record(block.id()).requested_bytes();
        Ok(Buffer::new(block, bytes as usize / size_of::<T>().max(1)))
    }

    /// Waits for the pool's work, gives all its memory back, and reports what a drop cannot. A child also waits
    /// for any shortage in its family that is looking in it. After a drop, that shortage's thread would end the child.
    ///
    /// # Errors
    /// [`Error::InUse`] if anything else keeps the pool alive: it then goes with the last of them.
    /// Otherwise the driver's first error, graphs that outlive it, or checking mode's findings.
    pub fn close(self) -> Result<(), Error> {
        let (Self { owner, mut handle }, started) = (self, Instant::now());
        let watched = Arc::downgrade(&owner);
        drop(owner);
        let mut round = 0;
        loop {
            let others;
            (handle, others) = match handle.close() {
                Ok(report) => return report,
                Err(kept) => kept,
            };
            // Another pool's shortage holds a child while it looks in it, and its handlers for an instant.
            let is_visited =
                (watched.strong_count() == 0 || round < GRACE_ROUNDS) && is_only_visited(&handle);
            if !is_visited || started.elapsed() > FAMILY_PATIENCE {
                return Err(inspect::in_use(&handle, others));
            }
            pause(round);
            round += 1;
        }
    }
}

impl<D: Driver> Clone for Pool<D> {
    fn clone(&self) -> Self {
        Self { owner: self.owner.clone(), handle: self.handle.clone() }
    }
}

impl<D: Driver> std::fmt::Debug for Pool<D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pool")
            .field("name", &self.name())
            .field("backing", &self.backing())
            .finish_non_exhaustive()
    }
}
