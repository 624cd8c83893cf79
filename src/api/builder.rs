//! Choosing a pool's settings, and building it.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::Pool;
use super::retry::while_pending;
use crate::arena::MAX_BYTES;
use crate::backing::{self, Checking, Setup, Supply, Traits};
use crate::block::ALIGN;
use crate::driver::{Backing, Cuda, Driver, Scope};
use crate::error::{Error, OutOfMemory};
use crate::family;
use crate::lifetime;
use crate::meter::Recorder;
use crate::policy::{Heuristic, Heuristics, Tuning};
use crate::pool::{Capacities, Config, Event, Handle, Handlers, Origin, Shared};
use crate::stream::CaptureGate;
use crate::{GIB, MIB};

/// How long building or waking a child waits for work on the parent's freed memory.
pub(super) const CHILD_PATIENCE: Duration = Duration::from_secs(10);
/// The most of any one capacity.
const MAX_CAPACITY: u32 = 1 << 28;
const MAX_LANES_OR_GRAPHS: u32 = 1 << 16;
/// A shortage of addresses lowers the default budget no further than this.
const LEAST_DEFAULT_BUDGET_BYTES: u64 = 64 * MIB;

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

    pub(super) fn child_of(Pool { handle: parent, handlers }: &Pool<D>) -> Self {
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
            handlers: Handlers::clone(handlers),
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
    /// [`Lane`](crate::Lane) that can call them, so they may own buffers, but none of those two.
    pub fn on_out_of_memory(
        mut self,
        handler: impl Fn(&OutOfMemory) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.handlers.on_out_of_memory = Some(Arc::new(handler));
        self
    }

    /// Called after growth, page moves and trims, on the thread that caused them and with no lock held.
    pub fn on_event(mut self, handler: impl Fn(Event) + Send + Sync + 'static) -> Self {
        self.handlers.on_event = Some(Arc::new(handler));
        self
    }

    /// Builds the pool.
    ///
    /// # Errors
    /// If a setting is invalid, the initial reservation cannot be had, or there is no usable driver.
    pub fn build(mut self) -> Result<Pool<D>, Error> {
        let mut most_bytes = u64::MAX;
        loop {
            match self.build_within(most_bytes) {
                // With no budget, the pool makes do with what the driver has addresses for.
                Err(Error::NoAddresses { bytes, .. })
                    if matches!(self.budget, Budget::Device)
                        && bytes / 2 >= self.reserve_bytes.max(LEAST_DEFAULT_BUDGET_BYTES) =>
                {
                    most_bytes = bytes / 2;
                }
                built => return built,
            }
        }
    }

    /// Builds the pool as if the device had at most `most_bytes`.
    fn build_within(&mut self, most_bytes: u64) -> Result<Pool<D>, Error> {
        let driver = self.driver.clone()?;
        let physical = self.physical(&driver)?;
        let (free_bytes, total_bytes) = match &self.region {
            Some((range, _)) => (range.end - range.start, range.end - range.start),
            None => Scope::enter(&driver)?.driver().memory(physical.backing)?,
        };
        let parent_is_fixed = self.parent.as_ref().is_some_and(|parent| parent.is_frozen());
        let traits = if parent_is_fixed { Traits::GIVEN } else { physical };
        let unit_bytes = driver
            .capabilities()
            .page_bytes
            .filter(|_| traits.supply == Supply::Pages)
            .unwrap_or(ALIGN);
        let budget_bytes =
            self.budget_bytes(free_bytes, total_bytes.min(most_bytes), unit_bytes)?;
        self.fixed |= traits.supply == Supply::Nothing;
        if self.reserve_bytes > budget_bytes
            && !matches!(self.budget, Budget::Bytes(asked) if self.reserve_bytes <= asked)
        {
            return Err(Error::ReservationTooLarge {
                bytes: self.reserve_bytes,
                available_bytes: budget_bytes,
                limit: "the budget",
            });
        }
        let reserve_bytes = if self.fixed {
            budget_bytes
        } else {
            self.reserve_bytes.min(budget_bytes).next_multiple_of(unit_bytes)
        };
        // A parent may free memory for its child, and managed memory may exceed the card.
        if reserve_bytes > free_bytes && self.parent.is_none() && !physical.migrates {
            let limit = if self.region.is_some() { "the region" } else { "free memory" };
            return Err(Error::ReservationTooLarge {
                bytes: reserve_bytes,
                available_bytes: free_bytes,
                limit,
            });
        }
        let usable_bytes =
            if physical.migrates { budget_bytes } else { budget_bytes.min(total_bytes) };
        let guests = if self.open_to_peers {
            Scope::enter(&driver)?.driver().neighbours()?.peers
        } else {
            0
        };
        let handlers = Arc::new(self.handlers.clone());
        let tuning = self.tuning(&driver, traits, (usable_bytes, unit_bytes));
        let blocks = self.blocks;
        let pages = self.check_capacities(if traits.supply == Supply::Pages {
            usable_bytes / unit_bytes
        } else {
            0
        })?;
        let parents = self.parent.as_ref().map(|parent| &parent.config);
        let config = Config {
            name: self.name.clone(),
            memory: Setup {
                traits,
                physical,
                usable_bytes,
                release_threshold_bytes: self.release_threshold_bytes.unwrap_or(reserve_bytes),
                is_checked: self.checking != Checking::Off,
                page_bytes: tuning.page_bytes,
                largest_page_bytes: tuning.largest_page_bytes(),
                has_even_pages: self.has_even_pages,
                pages,
                blocks,
                guests,
            },
            budget_bytes,
            // A budget says how much a pool may have. On the host, each use of a view costs page faults.
            has_ceiling: self.heuristics.has(Heuristic::Ceiling)
                && matches!(self.budget, Budget::Device)
                && !driver.capabilities().synchronous,
            tuning,
            capacities: Capacities { lanes: self.lanes, graphs: self.graphs },
            may_steal: self.take_from_lanes,
            checking: self.checking,
            is_host_visible: driver.capabilities().synchronous
                || (self.host_access && physical.is_host_memory),
            recorder: self.recorder.clone(),
            handlers: Arc::downgrade(&handlers),
            labels: parents.map_or_else(Arc::default, |it| it.labels.clone()),
            capture_gate: self.capture_gate.clone(),
        };
        if config.checking == Checking::PassThrough
            && (self.fixed || driver.capabilities().synchronous)
        {
            return Err(Error::Invalid(
                "pass-through checking needs a GPU driver to allocate each buffer: not a fixed or host pool",
            ));
        }
        let origin = match (self.parent.take(), self.region.take()) {
            (Some(parent), _) => while_pending(&parent, CHILD_PATIENCE, |pool| {
                family::lend(pool, &config.name, budget_bytes, parent_is_fixed)
            })?,
            (None, Some((range, owner))) => {
                Origin::Region(range.start..range.start + budget_bytes, owner)
            }
            (None, None) => Origin::Driver,
        };
        let handle = Shared::create(driver, config, unit_bytes, origin)?;
        while_pending(&handle, Duration::ZERO, |pool| {
            lifetime::start(pool, reserve_bytes, self.fixed)
        })?;
        family::announce(&handle)?;
        Ok(Pool { handlers, handle })
    }

    /// What the pool's memory is.
    fn physical(&self, driver: &D) -> Result<Traits, Error> {
        let given = self
            .parent
            .as_ref()
            .map(|parent| parent.config.memory.physical)
            .or(self.region.as_ref().map(|_| Traits::GIVEN));
        let fixed_bytes = if let (Budget::Bytes(bytes), true) = (self.budget, self.fixed) {
            Some(bytes)
        } else {
            None
        };
        backing::choose(driver, self.backing, given.map(|physical| physical.backing), fixed_bytes)
    }

    fn budget_bytes(
        &self,
        free_bytes: u64,
        total_bytes: u64,
        unit_bytes: u64,
    ) -> Result<u64, Error> {
        let budget_bytes = match self.budget {
            Budget::Device if self.fixed && self.region.is_none() => {
                return Err(Error::Invalid(
                    "a fixed pool needs `Builder::budget` or `Builder::budget_fraction`",
                ));
            }
            Budget::Device => total_bytes,
            Budget::Bytes(bytes) => bytes,
            Budget::Fraction(fraction) if (0.0..=1.0).contains(&fraction) => {
                free_bytes.min((total_bytes as f64 * fraction) as u64)
            }
            Budget::Fraction(_) => {
                return Err(Error::Invalid("the budget's fraction must lie between 0 and 1"));
            }
        };
        if budget_bytes < unit_bytes {
            return Err(Error::BudgetTooSmall { budget_bytes, min_bytes: unit_bytes });
        }
        Ok(budget_bytes.min(MAX_BYTES) / unit_bytes * unit_bytes)
    }

    /// The sizes that the policy works in, for a pool of `usable_bytes` whose smallest page is `unit_bytes`.
    fn tuning(&self, driver: &D, traits: Traits, (usable_bytes, unit_bytes): (u64, u64)) -> Tuning {
        let (is_host, step_bytes) = (
            driver.capabilities().synchronous,
            1 << (usable_bytes / 128).clamp(ALIGN, 2 * MIB).ilog2(),
        );
        let usual_bytes = match (self.fixed, is_host) {
            (true, _) => 32 * MIB,
            // The host's smallest page is far smaller than a GPU's, and a large pool would have too many.
            (false, true) => (usable_bytes / 1536).min(2 * MIB) / unit_bytes * unit_bytes,
            (false, false) => unit_bytes,
        };
        let page_bytes =
            self.page_bytes.unwrap_or(usual_bytes).clamp(1, MAX_BYTES).next_multiple_of(unit_bytes);
        // A freed block's large pages leave its lane, so lanes that may not share get none. In a checking
        // mode no block could come back from a shelf, since each needs its guard zones written.
        let has_large_pages = traits.supply == Supply::Pages
            && (self.page_bytes.is_none() && !self.fixed && !is_host)
            && (self.take_from_lanes && self.checking == Checking::Off);
        Tuning {
            step_bytes,
            page_bytes,
            has_large_pages,
            huge_bytes: self.huge_bytes,
            heuristics: self.heuristics,
        }
    }

    /// Checks the capacities of a pool that may map so many of the smallest pages, and returns `pages`.
    fn check_capacities(&self, units: u64) -> Result<u32, Error> {
        let Self { blocks, lanes, graphs, .. } = *self;
        let pages = self.pages.unwrap_or(2 * units.min(1 << 20) as u32 + (1 << 16));
        if blocks.max(pages) > MAX_CAPACITY || lanes.max(graphs) > MAX_LANES_OR_GRAPHS {
            return Err(Error::Invalid(
                "`blocks` and `pages` may be at most 268,435,456, and `lanes` and `graphs` 65,536",
            ));
        }
        if blocks.min(lanes).min(pages) == 0 {
            return Err(Error::Invalid("`blocks`, `lanes` and `pages` must each be at least 1"));
        }
        Ok(pages)
    }
}

impl Builder<Cuda> {
    /// Makes `Virtual` pages that can be exported as POSIX file descriptors, as NCCL, UCX and NIXL need to register
    /// memory with other processes of the machine. Children inherit this. Building fails if the device
    /// cannot, and for a child of a fixed pool that was built without it.
    pub fn shareable(self) -> Self {
        let is_given = self.parent.as_ref().is_some_and(|parent| parent.is_frozen());
        let driver = self.driver.and_then(|driver| match driver.has_shareable_pages() {
            false if is_given => Err(Error::Invalid(
                "a child of a fixed pool has its parent's pages: build the parent with `Builder::shareable`",
            )),
            _ => Some(driver.with_shareable_pages()?).filter(Cuda::has_shareable_pages).ok_or(
                Error::Invalid("this device cannot export its pages as file descriptors"),
            ),
        });
        Self { driver, ..self }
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
