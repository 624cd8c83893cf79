//! Choosing a pool's settings.

mod build;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use crate::GIB;
use crate::api::Pool;
use crate::backing::Checking;
use crate::block::ALIGN;
use crate::driver::{Backing, Cuda, Driver};
use crate::error::{Error, OutOfMemory};
use crate::meter::Recorder;
use crate::policy::{Heuristic, Heuristics};
use crate::pool::{Config, Event, Handle, Handlers, Recall, Report};
use crate::stream::CaptureGate;

#[derive(Clone, Copy)]
enum Budget {
    Device,
    Bytes(u64),
    Fraction(f64),
}

/// The settings of a [`Pool`] to be. Most users set a budget, or nothing.
///
/// ```
/// use cupool::{MIB, Pool};
///
/// let pool = Pool::host().name("queue").budget(64 * MIB).fixed().build()?;
/// assert_eq!(pool.stats().reserved_bytes, 64 * MIB);
/// # Ok::<(), cupool::Error>(())
/// ```
#[must_use = "a builder does nothing until `build`"]
pub struct Builder<D: Driver> {
    driver: Result<D, Error>,
    name: String,
    backing: Option<Backing>,
    budget: Budget,
    floor_bytes: Option<u64>,
    recall_order: i32,
    reserve_bytes: u64,
    fixed: bool,
    release_threshold_bytes: Option<u64>,
    page_bytes: Option<u64>,
    huge_bytes: u64,
    blocks: u32,
    lanes: u32,
    graphs: u32,
    pages: Option<u32>,
    take_from_lanes: bool,
    open_to_peers: bool,
    host_access: bool,
    heuristics: Heuristics,
    has_even_pages: bool,
    /// Whether its pages must be of a kind that its parent does not make.
    has_own_kind_of_pages: bool,
    checking: Checking,
    recorder: Option<Arc<Recorder>>,
    handlers: Handlers,
    region: Option<(Range<u64>, Box<dyn Any + Send>)>,
    parent: Option<Handle<D>>,
    capture_gate: Arc<CaptureGate>,
}

impl<D: Driver> Builder<D> {
    pub(super) fn new(driver: Result<D, Error>) -> Self {
        Self {
            driver,
            name: "cupool".into(),
            backing: None,
            budget: Budget::Device,
            floor_bytes: None,
            recall_order: 0,
            reserve_bytes: 0,
            fixed: false,
            release_threshold_bytes: None,
            page_bytes: None,
            huge_bytes: 4 * GIB,
            blocks: 1 << 18,
            lanes: 256,
            graphs: 8192,
            pages: None,
            take_from_lanes: true,
            open_to_peers: false,
            host_access: true,
            heuristics: Heuristics::ALL,
            has_even_pages: false,
            has_own_kind_of_pages: false,
            checking: Checking::Off,
            recorder: None,
            handlers: Handlers::default(),
            region: None,
            parent: None,
            capture_gate: Arc::default(),
        }
    }

    /// Runs over the aligned part of a region, which `owner` keeps valid.
    pub(super) fn over(mut self, address: u64, bytes: u64, owner: Box<dyn Any + Send>) -> Self {
        let end = address.saturating_add(bytes) / ALIGN * ALIGN;
        let start = address.checked_next_multiple_of(ALIGN).map_or(end, |start| start.min(end));
        self.region = Some((start..end, owner));
        self
    }

    pub(super) fn child_of(Pool { handle: parent, owner }: &Pool<D>) -> Self {
        let Config { capacities, checking, may_steal, memory, .. } = parent.config;
        Self {
            blocks: memory.blocks,
            lanes: capacities.lanes,
            graphs: capacities.graphs,
            checking,
            take_from_lanes: may_steal,
            open_to_peers: memory.guests != 0,
            host_access: parent.config.is_host_visible,
            recorder: parent.config.recorder.clone(),
            handlers: Handlers { on_recall: None, ..owner.handlers.clone() },
            parent: Some(parent.clone()),
            ..Self::beside(parent)
        }
    }

    /// Default settings, for a pool that may share streams with `other`.
    pub(super) fn beside(other: &Handle<D>) -> Self {
        let capture_gate = other.config.capture_gate.clone();
        Self { capture_gate, ..Self::new(Ok(other.driver.clone())) }
    }

    /// The name that errors and dumps give.
    pub fn name(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The kind of memory. The default is `Virtual`, or `Plain` on a card that lacks it and for a
    /// fixed pool of less than a page.
    pub fn backing(self, backing: Backing) -> Self {
        Self { backing: Some(backing), ..self }
    }

    /// The most that the pool ever reserves, rounded down to the backing's smallest page: 2 MiB for
    /// CUDA's virtual memory. With a budget, a request that fits no hole makes the pool grow. With
    /// none, the pool stays near what it has needed, and may have all that the driver gives.
    pub fn budget(self, bytes: u64) -> Self {
        Self { budget: Budget::Bytes(bytes), ..self }
    }

    /// A budget of this fraction of the device's memory, but no more than is free when the pool is built.
    pub fn budget_fraction(self, fraction: f64) -> Self {
        Self { budget: Budget::Fraction(fraction), ..self }
    }

    /// What a child can always have, whatever its family needs. The default is its whole budget.
    ///
    /// The floors of a pool's children must fit in that pool, and their budgets need not. Between its floor and
    /// its budget, a child borrows memory that the family has free, and gives it back when another pool is short.
    pub fn floor(self, bytes: u64) -> Self {
        Self { floor_bytes: Some(bytes), ..self }
    }

    /// A child's turn when its family is short: children with a lower order give memory up first. The
    /// default is zero, and of equal children the oldest comes first.
    pub fn recall_order(self, order: i32) -> Self {
        Self { recall_order: order, ..self }
    }

    /// How much to reserve when the pool is built. The default is nothing.
    pub fn reserve(self, bytes: u64) -> Self {
        Self { reserve_bytes: bytes, ..self }
    }

    /// Reserves the whole budget when the pool is built. It then never grows, moves pages or trims.
    pub fn fixed(self) -> Self {
        Self { fixed: true, ..self }
    }

    /// What [`Pool::trim`] leaves reserved. The default is the initial reservation. On
    /// `DriverPool` it also raises the threshold of the driver's own pool.
    pub fn release_threshold(self, bytes: u64) -> Self {
        Self { release_threshold_bytes: Some(bytes), ..self }
    }

    /// The largest physical page, rounded up to a multiple of the smallest. Large pages map faster, and
    /// each hole between live blocks strands up to two. By default a growing pool on a GPU has 2 MiB pages
    /// where blocks share them, and up to 32 MiB under one large block. A fixed pool has 32 MiB pages.
    /// A child with a floor below its budget has its parent's size by default.
    pub fn page_size(self, bytes: u64) -> Self {
        Self { page_bytes: Some(bytes), ..self }
    }

    /// Gives large pages to blocks and loads from this size on, in place of 4 GiB. It lets a test reach
    /// them on a small device.
    #[doc(hidden)]
    pub fn huge_from(self, bytes: u64) -> Self {
        Self { huge_bytes: bytes, ..self }
    }

    /// The number of block slots: one for each buffer and each hole, and a few for each lane. The
    /// default is 262,144. A slot takes 256 bytes of host memory once it has been used.
    pub fn blocks(self, blocks: u32) -> Self {
        Self { blocks, ..self }
    }

    /// The number of open lanes, and of streams that the pool must know. The default is 256.
    pub fn lanes(self, lanes: u32) -> Self {
        Self { lanes, ..self }
    }

    /// Raises [`lanes`](Self::lanes) to this. It is for an adapter whose host has no such limit.
    #[doc(hidden)]
    pub fn at_least_lanes(self, lanes: u32) -> Self {
        Self { lanes: self.lanes.max(lanes), ..self }
    }

    /// The number of live CUDA graphs that use the pool's memory. The default is 8,192.
    pub fn graphs(self, graphs: u32) -> Self {
        Self { graphs, ..self }
    }

    /// The number of pages and segments, and also of the mappings in views. The default is enough
    /// for the budget twice over in the smallest pages, and for 65,536 more.
    pub fn pages(self, pages: u32) -> Self {
        Self { pages: Some(pages), ..self }
    }

    /// With `false`, no lane takes from another open lane, and no allocation makes a stream wait
    /// for another. The default is `true`.
    pub fn take_from_lanes(self, take_from_lanes: bool) -> Self {
        Self { take_from_lanes, ..self }
    }

    /// With `true`, `Virtual` memory can be reached from every device that is a peer of this one, as
    /// `cuMemAlloc`'s can once CUDA's peer access is on. It is for callers that hold raw addresses.
    /// Each peer costs a driver call whenever pages are mapped. The default is `false`.
    pub fn open_to_peers(self, open_to_peers: bool) -> Self {
        Self { open_to_peers, ..self }
    }

    /// With `false`, pinned or managed memory is reused in stream order as device memory is, and
    /// gives no [`HostBuffer`](crate::HostBuffer). It is for an adapter that fences such memory itself.
    #[doc(hidden)]
    pub fn host_access(self, host_access: bool) -> Self {
        Self { host_access, ..self }
    }

    /// With `false`, the pool grows for as long as it can before a lane loses any memory or gets a
    /// view. It is for an adapter whose fences pass only at a wait for the device.
    #[doc(hidden)]
    pub fn thrifty(self, is_thrifty: bool) -> Self {
        if is_thrifty {
            self
        } else {
            self.without(Heuristic::Sweep).without(Heuristic::TakeOver).without(Heuristic::Ceiling)
        }
    }

    /// Switches a heuristic off, for the benchmark that shows what each one earns.
    #[doc(hidden)]
    pub fn without(self, heuristic: Heuristic) -> Self {
        Self { heuristics: self.heuristics.without(heuristic), ..self }
    }

    /// With `true`, each buffer that is not growable lies on pages of one size. It is for an adapter
    /// whose host describes a buffer to another process as one page size and a list of pages.
    #[doc(hidden)]
    pub fn even_pages(self, has_even_pages: bool) -> Self {
        Self { has_even_pages, ..self }
    }

    /// Turns on a checking mode.
    pub fn checking(self, checking: Checking) -> Self {
        Self { checking, ..self }
    }

    /// Logs every allocation, free and failure. A child starts with its parent's recorder.
    pub fn recorder(self, recorder: Arc<Recorder>) -> Self {
        Self { recorder: Some(recorder), ..self }
    }

    /// Called before an allocation fails for want of memory, with no lock held. It may free
    /// buffers. The allocation is tried again for as long as it returns `true`.
    ///
    /// A child starts with its parent's handlers. They are dropped with the last [`Pool`] and
    /// [`Lane`](crate::Lane) that can call them, so they may own buffers, but none of those two:
    /// use a [`WeakPool`](crate::WeakPool).
    pub fn on_out_of_memory(
        mut self,
        handler: impl Fn(&OutOfMemory) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.handlers.on_out_of_memory = Some(Arc::new(handler));
        self
    }

    /// Called when this child is above its floor, and another pool of the family needs more than the family has
    /// free. The handler should free buffers or shrink a slab, and return whether it did. It is asked again for
    /// as long as it frees memory, the child uses more than its floor, and the other pool is still short. If the memory
    /// has work queued on it that the other pool cannot wait for, that pool's error is [pending](Error::is_pending).
    ///
    /// It runs on the thread that is short, with no lock of any pool held, and must not allocate from the family.
    /// Use `try_lock` for anything that an allocating thread may hold. Children do not inherit it.
    pub fn on_recall(mut self, handler: impl Fn(&Recall) -> bool + Send + Sync + 'static) -> Self {
        self.handlers.on_recall = Some(Arc::new(handler));
        self
    }

    /// Called after growth, page moves, trims and moves of memory within a family, on the thread that caused them
    /// and with no lock held.
    pub fn on_report(mut self, handler: impl Fn(&Report) + Send + Sync + 'static) -> Self {
        self.handlers.on_report = Some(Arc::new(handler));
        self
    }

    /// As [`on_report`](Self::on_report), which it replaces, for a handler that wants only the event.
    pub fn on_event(self, handler: impl Fn(Event) + Send + Sync + 'static) -> Self {
        self.on_report(move |report| handler(report.event))
    }
}

impl Builder<Cuda> {
    /// Makes `Virtual` pages that can be exported as POSIX file descriptors, as NCCL, UCX and NIXL need to register
    /// memory with other processes of the machine. Children inherit this. Building fails if the device
    /// cannot, and for a child of a fixed pool that was built without it.
    pub fn shareable(self) -> Self {
        let is_given = self.parent.as_ref().is_some_and(|parent| parent.is_frozen());
        let has_own_kind_of_pages = self.has_own_kind_of_pages
            || self.driver.as_ref().is_ok_and(|driver| !driver.has_shareable_pages());
        let driver = self.driver.and_then(|driver| match driver.has_shareable_pages() {
            false if is_given => Err(Error::Invalid(
                "a child of a fixed pool has its parent's pages: build the parent with `Builder::shareable`",
            )),
            _ => Some(driver.with_shareable_pages()?).filter(Cuda::has_shareable_pages).ok_or(
                Error::Invalid("this device cannot export its pages as file descriptors"),
            ),
        });
        Self { driver, has_own_kind_of_pages, ..self }
    }
}

impl<D: Driver> std::fmt::Debug for Builder<D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder")
            .field("name", &self.name)
            .field("backing", &self.backing)
            .finish_non_exhaustive()
    }
}
