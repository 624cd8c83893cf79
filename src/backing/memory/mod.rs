//! All the memory that a pool has from its backing. After an error, nothing has been lost.

mod addresses;
mod jobs;
mod leases;
mod release;
mod sleep;

use std::ops::Range;

use self::addresses::Addresses;
pub(crate) use self::jobs::Growth;
use super::mapper::Mapper;
use super::resources::Resource;
use super::unowned::Unowned;
use super::{
    Alias, Budget, Job, Page, PageTable, Presence, Ranges, Run, Supply, Traits, Views, segments,
};
use crate::arena::Joins;
use crate::block::{ALIGN, BlockId};
use crate::driver::{Driver, OwnStream, RawStream, Scope, StreamRef};
use crate::error::{Error, Failure, Table, reserved_vec};
use crate::stream::{Awaited, Fence, FenceContext, StreamId, Streams};

/// What does not change about a pool's memory.
#[derive(Clone, Copy)]
pub(crate) struct Setup {
    pub(crate) traits: Traits,
    /// Whether the pool is the child of a fixed pool, and so has leases for all of its share.
    pub(crate) is_inside: bool,
    /// The budget of the family's root, and as much of that as the device can hold.
    pub(crate) family_bytes: u64,
    pub(crate) usable_bytes: u64,
    /// What a trim leaves reserved.
    pub(crate) release_threshold_bytes: u64,
    /// Whether the pool is in a checking mode, and so writes to its memory itself.
    pub(crate) is_checked: bool,
    /// The size of an ordinary page, and of the largest page that the pool may make.
    pub(crate) page_bytes: u64,
    pub(crate) largest_page_bytes: u64,
    /// Whether each block must lie on pages of one size.
    pub(crate) has_even_pages: bool,
    /// The capacities of the settings `pages` and `blocks`.
    pub(crate) pages: u32,
    pub(crate) blocks: u32,
    /// The ordinals of the devices that its pages are open to without being named, as bits.
    pub(crate) guests: u64,
}

/// What one attempt may ask of the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Manner {
    #[default]
    Usual,
    /// It makes no call that creates, maps, unmaps or releases memory, and waits for no job.
    Ready,
    /// The family has no run for a fixed pool's child, so that child may make a view.
    LastResort,
}

pub(crate) struct Memory {
    setup: Setup,
    budget: Budget,
    pages: PageTable,
    unowned: Unowned,
    views: Views,
    resources: Vec<Resource>,
    addresses: Addresses,
    /// The bytes of the table's pages that another pool has, and the leases from the parent. See `leases.rs`.
    foreign: Ranges,
    borrowed: Ranges,
    /// This goes back to `Usual` when the pool's lock is released.
    manner: Manner,
    /// Whether a fixed pool has made pages in place of a sleeping child's. Its memory is then no longer one run.
    has_regrown: bool,
    mapper: Mapper,
    /// `None` while a thread is running it.
    job: Option<Job>,
    own_stream: Option<OwnStream>,
    absent_bytes: u64,
}

impl Memory {
    pub(crate) fn new(setup: Setup, budget: Budget, peers: u64) -> Result<Self, Error> {
        let (pages, mapper) = (setup.pages as usize, Mapper::new(peers, setup.guests));
        let page_bytes = (setup.traits.supply == Supply::Pages).then_some(setup.page_bytes);
        Ok(Self {
            setup,
            budget,
            addresses: Addresses::default(),
            foreign: Ranges::default(),
            borrowed: Ranges::default(),
            manner: Manner::Usual,
            has_regrown: false,
            pages: PageTable::new(pages, page_bytes, setup.has_even_pages)?,
            unowned: Unowned::new(setup.blocks as usize + pages)?,
            views: Views::new(0)?,
            resources: reserved_vec(pages)?,
            mapper,
            job: Some(Job::new(pages, mapper)?),
            own_stream: None,
            absent_bytes: 0,
        })
    }

    /// Gets host memory for the tables of views, before the first is made.
    pub(crate) fn reserve_views(&mut self) -> Result<(), Error> {
        let mappings = if self.setup.traits.supply == Supply::Pages { self.setup.pages } else { 0 };
        Views::new(mappings as usize).map(|views| self.views = views)
    }

    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }

    pub(crate) fn budget_mut(&mut self) -> &mut Budget {
        &mut self.budget
    }

    pub(crate) fn pages(&self) -> &PageTable {
        &self.pages
    }

    pub(crate) fn unowned(&self) -> &Unowned {
        &self.unowned
    }

    pub(crate) fn views(&self) -> &Views {
        &self.views
    }

    pub(crate) fn views_mut(&mut self) -> &mut Views {
        &mut self.views
    }

    /// Whether the present attempt must make do with the memory that is mapped already.
    pub(crate) fn is_ready_only(&self) -> bool {
        self.manner == Manner::Ready
    }

    pub(crate) fn set_manner(&mut self, manner: Manner) {
        self.manner = manner;
    }

    /// How it can get more memory now. A frozen pool can only replace the pages that a child has given to the driver.
    pub(crate) fn supply(&self) -> Supply {
        let may_regrow =
            || self.pages.is_paged() && self.budget.unspent_bytes() >= self.budget.unit_bytes();
        match self.manner == Manner::Ready || (self.budget.is_frozen() && !may_regrow()) {
            true => Supply::Nothing,
            false => self.setup.traits.supply,
        }
    }

    /// Whether it may map pages into views. A frozen pool may if its warm-up needed views, or put a block
    /// on large pages. In both cases the same work can place its blocks differently the next time.
    pub(crate) fn may_map_views(&self) -> bool {
        let has_moved_or_large_pages = !self.views.is_empty() || self.pages.has_had_large();
        match self.manner {
            Manner::Ready => false,
            Manner::LastResort => self.pages.is_paged(),
            Manner::Usual => {
                self.supply() == Supply::Pages
                    || self.has_regrown
                    || (has_moved_or_large_pages && !self.setup.is_inside)
            }
        }
    }

    /// The ordinals of the devices that have been named as peers, as bits.
    pub(crate) fn peers(&self) -> u64 {
        self.mapper.peers()
    }

    pub(crate) fn entries_used(&self) -> usize {
        self.pages.all().len() + self.resources.len()
    }

    /// The stream for the pool's own fills and frees. Calls that ignore their stream get any.
    pub(crate) fn own_stream(&self) -> StreamRef<'_> {
        self.own_stream.as_ref().map_or(StreamRef::LEGACY, OwnStream::borrow)
    }

    /// The same stream, which this creates if the pool has had no use for it yet.
    pub(crate) fn open_own_stream(
        &mut self,
        scope: &Scope<impl Driver>,
    ) -> Result<RawStream, Error> {
        if self.own_stream.is_none() {
            self.own_stream = Some(scope.create_stream()?);
        }
        Ok(self.own_stream().raw())
    }

    /// Gets what the backing needs before any memory: a stream, and addresses.
    pub(crate) fn start(
        &mut self,
        scope: &Scope<impl Driver>,
        is_fixed: bool,
    ) -> Result<(), Error> {
        let Setup { traits, is_inside, is_checked, .. } = self.setup;
        if is_checked || (traits.needs_stream() && !is_inside) {
            self.open_own_stream(scope)?;
        }
        if traits.is_stream_ordered && !is_inside {
            scope.driver().raise_release_threshold(self.setup.release_threshold_bytes)?;
        }
        if self.pages.is_paged() && !is_inside && self.budget.share_bytes() > 0 {
            self.reserve_addresses(scope, !is_fixed)?;
        }
        Ok(())
    }

    /// Fails unless the list of unowned memory has room for one more step of a miss.
    pub(crate) fn check_runs(&self) -> Result<(), Failure> {
        if self.unowned.has_room() { Ok(()) } else { Err(Failure::Full(Table::Blocks)) }
    }

    /// Fails unless there are entries for so many more pages or resources.
    fn check_entries(&self, count: usize) -> Result<(), Failure> {
        let is_full = self.entries_used() + count > self.setup.pages as usize;
        if is_full { Err(Failure::Full(Table::Pages)) } else { self.check_runs() }
    }

    /// Takes in memory that its owner has given up, with the fence behind its last use, and that
    /// owner's number if it is a lane.
    pub(crate) fn add_unowned(&mut self, range: Range<u64>, fence: Fence, origin: Option<u32>) {
        self.unowned.insert(range, fence, origin, |address| self.pages.joins(address));
    }

    /// Notes that whatever was unowned in `range` has an owner now.
    pub(crate) fn remove_unowned(&mut self, range: &Range<u64>) {
        self.unowned.remove(range);
    }

    /// Passes each unowned run that `is_wanted` to `take`, in address order, until that fails. A run that has
    /// a whole large page stays, so that the page can be split when it is needed.
    pub(crate) fn hand_out<E>(
        &mut self,
        is_wanted: impl Fn(&Run) -> bool,
        mut take: impl FnMut(Range<u64>, Joins) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut result = Ok(());
        self.unowned.remove_if(|run| {
            let pages = &self.pages;
            let has_large =
                || pages.has_had_large() && pages.has_large(pages.inside(&(run.start..run.end)));
            result.is_ok() && is_wanted(run) && !has_large() && {
                result = take(run.start..run.end, self.pages.joins_of(&(run.start..run.end)));
                result.is_ok()
            }
        });
        result
    }

    /// Asks about the fences of unowned memory, but for those of `except`, and clears those that have passed.
    pub(crate) fn poll<D: Driver>(
        &mut self,
        scope: &Scope<D>,
        streams: &Streams<D>,
        except: Option<StreamId>,
    ) -> Result<(), Error> {
        let fences = self.unowned.runs().iter().map(|run| run.fence);
        let open =
            fences.filter(|&fence| Some(fence.stream) != except && !streams.has_passed(fence));
        streams.poll(scope, open.fold(Awaited::NOTHING, Awaited::and))?;
        self.unowned
            .clear_fences(|fence| streams.has_passed(fence), |address| self.pages.joins(address));
        Ok(())
    }

    /// Adds an idle view with room for `bytes` at a multiple of `align`, and returns its position.
    /// `setting` is to blame if there are too few addresses.
    pub(crate) fn add_view(
        &mut self,
        scope: &Scope<impl Driver>,
        bytes: u64,
        align: u64,
        setting: &'static str,
    ) -> Result<usize, Failure> {
        // Its last page may reach past the block's end.
        let unit_bytes = self.budget.unit_bytes();
        let bytes = bytes + self.setup.largest_page_bytes + align.saturating_sub(unit_bytes);
        self.views.add(scope.driver(), bytes.next_multiple_of(unit_bytes), align, setting)
    }

    /// Maps the new pages of a layout, which is sorted by source, into the view that has its addresses.
    pub(crate) fn map_view<D: Driver>(
        &mut self,
        context: FenceContext<D>,
        layout: &mut [Alias],
    ) -> Result<(), Failure> {
        // A wake's schedule knows only the mappings that were there at the wake.
        for alias in layout.iter().filter(|alias| !alias.is_open) {
            context.1.arrivals().finish(context.0, &alias.shown(alias.end()))?;
        }
        let (pages, bytes) = self.views.map(context, (&self.mapper, &self.pages), layout)?;
        self.budget.count_moves(pages, bytes);
        Ok(())
    }

    /// Unmaps a chunk that a resizable slab has given up. `fence` is behind the last work on the chunk.
    ///
    /// # Panics
    /// Unless that fence has passed.
    pub(crate) fn unmap_chunk<D: Driver>(
        &mut self,
        (scope, streams): FenceContext<D>,
        chunk: &Range<u64>,
        fence: Fence,
    ) -> Result<(), Error> {
        assert!(streams.has_passed(fence));
        // SAFETY: that has just been checked, and the slab has no block in service there.
        Ok(unsafe { self.views.unmap_range(scope.driver(), chunk) }?)
    }

    /// Tells the driver that the contents of the whole pages in a mapped range are of no more use.
    /// The caller owns the range, and no buffer shows it.
    pub(crate) fn discard(&self, scope: &Scope<impl Driver>, range: Range<u64>) {
        let bytes = (range.end - range.start) / self.budget.unit_bytes() * self.budget.unit_bytes();
        // SAFETY: the range is the pool's, and a driver that acts on this has no work in flight.
        unsafe { scope.driver().discard(range.start, bytes) };
    }

    /// Adds an unowned segment of `bytes`, or of `least_bytes` if the driver has no more. Returns
    /// `None` if it has not even that. Stream-ordered memory is allocated in the order of `stream`.
    pub(crate) fn add_segment<D: Driver>(
        &mut self,
        context @ (scope, streams): FenceContext<D>,
        bytes: u64,
        least_bytes: u64,
        stream: Option<(StreamRef, StreamId)>,
    ) -> Result<Option<Range<u64>>, Failure> {
        let (traits, in_order) =
            (self.setup.traits, stream.filter(|_| self.setup.traits.is_stream_ordered));
        let address = match self.allocate(scope, traits, bytes, in_order.map(|it| it.0))? {
            None if bytes > least_bytes => {
                return self.add_segment(context, least_bytes, least_bytes, stream);
            }
            None => {
                self.budget.set_obtainable(0);
                return Ok(None);
            }
            Some(address) => address,
        };
        if in_order.is_none()
            && let Err(error) = segments::settle(scope, traits, address, bytes, self.own_stream())
        {
            self.budget.keep(bytes);
            self.resources.push(Resource::segment(None, traits, address, bytes));
            return Err(error.into());
        }
        self.adopt(
            address..address + bytes,
            in_order.map_or(Fence::PASSED, |it| streams.fence(it.1)),
        );
        Ok(Some(address..address + bytes))
    }

    fn allocate(
        &self,
        scope: &Scope<impl Driver>,
        traits: Traits,
        bytes: u64,
        stream: Option<StreamRef>,
    ) -> Result<Option<u64>, Failure> {
        self.check_entries(1)?;
        match segments::allocate(scope, traits, bytes, stream.unwrap_or(self.own_stream())) {
            Err(error) if Error::from(error).is_driver_out_of_memory() => Ok(None),
            address => Ok(Some(address?)),
        }
    }

    /// Takes in a segment or a region, as unowned memory.
    pub(crate) fn adopt(&mut self, range: Range<u64>, fence: Fence) {
        self.pages.insert(&[Page::at(range.clone())]);
        self.budget.grow(range.end - range.start);
        self.add_unowned(range, fence, None);
    }

    /// Gives a block a segment of its own, and returns its address.
    pub(crate) fn allocate_dedicated(
        &mut self,
        scope: &Scope<impl Driver>,
        block: BlockId,
        traits: Traits,
        asked_bytes: u64,
    ) -> Result<Option<u64>, Failure> {
        let Some(address) = self.allocate(scope, traits, asked_bytes, None)? else {
            self.budget.set_obtainable(0);
            return Ok(None);
        };
        let bytes = asked_bytes.next_multiple_of(ALIGN);
        self.budget.grow(bytes);
        self.resources.push(Resource::segment(Some(block), traits, address, bytes));
        Ok(Some(address))
    }

    /// Each dedicated block, with its segment.
    pub(crate) fn dedicated(&self) -> impl Iterator<Item = (BlockId, Range<u64>)> {
        self.resources.iter().filter_map(|it| Some((it.block?, it.range())))
    }

    /// The bytes that count as reserved, and are not in the table of pages.
    #[cfg(feature = "sim")]
    pub(crate) fn unlisted_bytes(&self) -> u64 {
        self.resources.iter().map(|it| it.bytes).sum()
    }

    /// Lets `release_due` have the memory of a dedicated block that has left the quarantine.
    pub(crate) fn abandon(&mut self, block: BlockId) {
        self.resources.iter_mut().for_each(|it| it.block = it.block.filter(|&own| own != block));
    }

    /// Lets a peer reach all that is mapped, and all that will be. No job may be running.
    pub(crate) fn enable_peer<D: Driver>(
        &mut self,
        scope: &Scope<D>,
        peer: &D,
    ) -> Result<(), Error> {
        let device = scope.driver().enable_peer(self.setup.traits.backing, peer)?;
        if device >= 64 {
            return Err(Error::Invalid("peer access is limited to the first 64 devices"));
        }
        let pages = if self.pages.is_paged() { self.pages.all() } else { &[] };
        let aliases = self.views.all_aliases().iter().map(|it| (it.presence, it.start..it.end()));
        let all = pages.iter().map(|page| (page.presence, page.range())).chain(aliases);
        let mapped = all.filter(|it| it.0 == Presence::Present).map(|(_, range)| range);
        Ok(self.mapper.add_peer(scope.driver(), mapped, device)?)
    }
}
