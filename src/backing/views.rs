//! Views: free pages that are mapped a second time, side by side, for a request that fits no hole.
//!
//! A view stays mapped when its buffer is dropped, so the next request that finds the same pages
//! free needs no driver call. A mapping is removed only once no work can reach it: when the view's
//! fence has passed, or when its page is free and that page's own fence has.

use std::collections::VecDeque;
use std::ops::Range;

use super::mapper::{self, Mapper};
use super::{PageTable, Presence};
use crate::block::BlockId;
use crate::driver::{Driver, DriverResult, Scope};
use crate::error::{Error, Failure, Table, reserved_vec};
use crate::graph::ScratchOwner;
use crate::stream::{Awaited, Fence, FenceContext, Progress};

/// The most idle views that are kept, apart from those that graphs hold.
pub(crate) const MOST_IDLE_VIEWS: usize = if cfg!(any(loom, fuzzing)) { 2 } else { 64 };

/// One page's mapping in a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Alias {
    pub(crate) start: u64,
    pub(crate) bytes: u64,
    /// The page's own address.
    pub(crate) source: u64,
    /// Whether it is mapped, and open to the device. In a layout, one that is not has yet to be mapped.
    pub(crate) is_open: bool,
    /// A sleep takes the mapping away, and a wake makes it what `is_open` says again.
    pub(super) presence: Presence,
}

impl Alias {
    /// One that has yet to be mapped.
    pub(crate) fn new(start: u64, bytes: u64, source: u64) -> Self {
        Self { start, bytes, source, is_open: false, presence: Presence::Present }
    }

    pub(crate) fn end(&self) -> u64 {
        self.start + self.bytes
    }

    /// The bytes of its page that a block which ends at `end` shows.
    pub(crate) fn shown(&self, end: u64) -> Range<u64> {
        self.source..self.source + self.bytes.min(end - self.start)
    }
}

/// What a view that has no buffer is to do.
#[derive(Clone, Copy)]
pub(crate) enum Rest {
    /// Wait for another request. The fence is behind its last use.
    Idle(Fence),
    /// Stay as it is, for the graphs that have its addresses. The fence is behind its uses outside them.
    Held(ScratchOwner, Fence),
}

/// What a view's block is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ViewKind {
    /// A buffer of one size. The view then serves later requests too.
    Reusable,
    /// A growable buffer, which has pages from the view's start on.
    Growable,
    /// A resizable slab, which has pages anywhere in the view.
    Sparse,
}

#[derive(Clone)]
pub(crate) struct View {
    /// What the driver has reserved for it.
    addresses: Range<u64>,
    /// Where its blocks start.
    pub(crate) start: u64,
    /// It counts from the pool's first view.
    pub(crate) number: u64,
    /// How often pages have been mapped into it.
    pub(crate) changes: u32,
    pub(crate) rest: Rest,
    pub(crate) kind: ViewKind,
}

impl View {
    pub(crate) fn room_bytes(&self) -> u64 {
        self.addresses.end - self.start
    }

    fn is_growable(&self) -> bool {
        self.kind != ViewKind::Reusable
    }

    fn fence(&self) -> Option<Fence> {
        if let Rest::Idle(fence) = self.rest { Some(fence) } else { None }
    }
}

pub(crate) struct Views {
    /// Every mapping of every view, in address order.
    aliases: Vec<Alias>,
    /// Those that have a block, in address order.
    live: Vec<(View, BlockId)>,
    /// The one that has been idle longest comes first.
    idle: Vec<View>,
    /// Those that are of no more use, and go once their fences have passed.
    retired: VecDeque<View>,
    /// The most mappings.
    capacity: usize,
    made: u64,
}

/// How many views a pool with so many mappings has entries for.
fn most_views(mappings: usize) -> usize {
    mappings.min(4096).max(mappings / 16)
}

impl Views {
    pub(crate) fn new(capacity: usize) -> Result<Self, Error> {
        let count = most_views(capacity);
        let (aliases, live) = (reserved_vec(capacity)?, reserved_vec(count)?);
        let (idle, retired) = (reserved_vec(count)?, reserved_vec::<View>(count)?.into());
        Ok(Self { aliases, live, idle, retired, capacity, made: 0 })
    }

    pub(crate) fn idle(&self) -> &[View] {
        &self.idle
    }

    pub(crate) fn live(&self) -> &[(View, BlockId)] {
        &self.live
    }

    pub(crate) fn all_aliases(&self) -> &[Alias] {
        &self.aliases
    }

    /// Whether another idle view would push one out.
    pub(crate) fn is_full(&self) -> bool {
        self.idle.iter().filter_map(View::fence).count() >= MOST_IDLE_VIEWS
    }

    /// Whether any view that has no block will go, or can be made to, once its work has finished.
    pub(crate) fn has_spare(&self) -> bool {
        !self.retired.is_empty() || self.idle.iter().any(|view| view.fence().is_some())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.idle.is_empty() && self.live.iter().all(|(view, _)| view.is_growable())
    }

    /// The blocks of growable buffers and resizable slabs, also those that have been freed and are not yet reclaimed.
    pub(crate) fn growable_blocks(&self) -> impl Iterator<Item = BlockId> {
        self.live.iter().filter(|(view, _)| view.is_growable()).map(|&(_, block)| block)
    }

    pub(crate) fn retired_count(&self) -> usize {
        self.retired.len()
    }

    /// How many retired views may still have work on them.
    pub(crate) fn busy_retired_count(&self, has_passed: impl Fn(Fence) -> bool) -> usize {
        self.retired.iter().filter_map(View::fence).filter(|&fence| !has_passed(fence)).count()
    }

    /// What to poll, to learn which idle views can be changed.
    pub(crate) fn awaited(&self, has_passed: impl Fn(Fence) -> bool) -> Awaited {
        let open = self.idle.iter().filter_map(View::fence).filter(|&fence| !has_passed(fence));
        open.fold(Awaited::NOTHING, Awaited::and)
    }

    fn positions(&self, range: &Range<u64>) -> Range<usize> {
        self.aliases.partition_point(|alias| alias.start < range.start)
            ..self.aliases.partition_point(|alias| alias.start < range.end)
    }

    /// The mappings that start in `range`.
    pub(crate) fn aliases(&self, range: &Range<u64>) -> &[Alias] {
        &self.aliases[self.positions(range)]
    }

    /// The mappings of the pages in `range`.
    pub(super) fn showing(&mut self, range: &Range<u64>) -> impl Iterator<Item = &mut Alias> {
        self.aliases.iter_mut().filter(|alias| range.contains(&alias.source))
    }

    /// Has `open` open each run of the mappings that a wake has made again.
    pub(super) fn open_restored(
        &mut self,
        open: impl Fn(Range<u64>) -> DriverResult,
    ) -> DriverResult {
        let is_one_run =
            |one: &Alias, next: &Alias| one.presence == next.presence && one.end() == next.start;
        for run in
            self.aliases.chunk_by_mut(is_one_run).filter(|run| run[0].presence == Presence::Closed)
        {
            open(run[0].start..run[run.len() - 1].end())?;
            run.iter_mut().for_each(|alias| alias.presence = Presence::Present);
        }
        Ok(())
    }

    /// The position in `live` of the view that has this address.
    fn position_of(&self, address: u64) -> usize {
        self.live.partition_point(|(view, _)| view.addresses.end <= address)
    }

    /// The live view that has this address, and its block.
    pub(crate) fn live_at(&self, address: u64) -> &(View, BlockId) {
        &self.live[self.position_of(address)]
    }

    fn check_room(count: usize, most: usize) -> Result<(), Failure> {
        if count > most { Err(Failure::Full(Table::Views)) } else { Ok(()) }
    }

    /// Fails unless there are entries for a layout's new pages.
    pub(crate) fn check_layout(&self, layout: &[Alias]) -> Result<(), Failure> {
        let new = layout.iter().filter(|alias| !alias.is_open).count();
        Self::check_room(self.aliases.len() + new, self.capacity)
    }

    /// Adds an idle view with no pages, and with room for `bytes` at a multiple of `align`.
    /// Returns its position.
    pub(super) fn add(
        &mut self,
        driver: &impl Driver,
        bytes: u64,
        align: u64,
        setting: &'static str,
    ) -> Result<usize, Failure> {
        let count = self.live.len() + self.idle.len() + self.retired.len();
        Self::check_room(count + 1, most_views(self.capacity))?;
        let base = mapper::reserve(driver, bytes, setting)?;
        self.made += 1;
        self.idle.push(View {
            addresses: base..base + bytes,
            start: base.next_multiple_of(align),
            number: self.made,
            changes: 0,
            rest: Rest::Idle(Fence::PASSED),
            kind: ViewKind::Reusable,
        });
        Ok(self.idle.len() - 1)
    }

    /// Gives an idle view to a block, and returns its first address.
    pub(crate) fn begin(&mut self, position: usize, block: BlockId, kind: ViewKind) -> u64 {
        let view = View { kind, ..self.idle.remove(position) };
        let start = view.start;
        self.live.insert(self.position_of(start), (view, block));
        start
    }

    /// Takes back the view that starts at this address, and says whether its block was growable.
    pub(crate) fn end(&mut self, start: u64, rest: Rest) -> bool {
        let view = View { rest, ..self.live.remove(self.position_of(start)).0 };
        let is_growable = view.is_growable();
        if is_growable && !self.aliases(&view.addresses).iter().any(|alias| alias.is_open) {
            // No work can have reached it, so it need not keep its entry while its stream is busy.
            self.retired.push_front(View { rest: Rest::Idle(Fence::PASSED), ..view })
        } else if is_growable {
            self.retired.push_back(view)
        } else {
            self.idle.push(view)
        }
        self.retire_idle(MOST_IDLE_VIEWS);
        is_growable
    }

    /// Lets go of the views that the graphs of `owner` held. Their launches have all finished.
    pub(crate) fn end_hold(&mut self, owner: ScratchOwner) {
        for view in &mut self.idle {
            match view.rest {
                Rest::Held(holder, fence) if holder == owner => view.rest = Rest::Idle(fence),
                _ => {}
            }
        }
        self.retire_idle(MOST_IDLE_VIEWS);
    }

    /// Retires the views that have been idle longest, until at most `count` are left.
    pub(crate) fn retire_idle(&mut self, count: usize) {
        let excess = self.idle.iter().filter_map(View::fence).count().saturating_sub(count);
        self.retired.extend(self.idle.extract_if(.., |view| view.fence().is_some()).take(excess));
    }

    /// The mappings of a view that are in the way of a layout, which covers `range` and is sorted
    /// by source: those that it replaces, and those beyond it that would show a page twice.
    fn is_in_the_way(alias: &Alias, range: &Range<u64>, layout: &[Alias]) -> bool {
        match layout.binary_search_by_key(&alias.source, |it| it.source) {
            Ok(position) => !(alias.is_open && layout[position] == *alias),
            Err(_) => alias.start < range.end,
        }
    }

    /// Maps the new pages of a layout, which is sorted by source, into the view that has its
    /// addresses. Returns how many it mapped, and their size.
    ///
    /// After an error the view has some of them, and is still in order.
    ///
    /// # Panics
    /// If a mapping that work may still reach is in the way.
    pub(super) fn map<D: Driver>(
        &mut self,
        (scope, streams): FenceContext<D>,
        (mapper, pages): (&Mapper, &PageTable),
        layout: &mut [Alias],
    ) -> Result<(u64, u64), Failure> {
        let new = || layout.iter().filter(|alias| !alias.is_open);
        let (count, bytes) = (new().count(), new().map(|alias| alias.bytes).sum());
        let (start, end) =
            (layout.iter().map(|it| it.start).min(), layout.iter().map(Alias::end).max());
        let Some((start, end)) = start.zip(end).filter(|_| count > 0) else { return Ok((0, 0)) };
        self.check_layout(layout)?;
        let (driver, position) = (scope.driver(), self.position_of(start));
        // A live view gets pages only where its block has none, and no work can reach those addresses.
        let (view, is_finished) =
            match self.idle.iter_mut().find(|it| it.addresses.contains(&start)) {
                Some(view) => {
                    let is_finished = view.fence().is_some_and(|fence| streams.has_passed(fence));
                    (view, is_finished)
                }
                None => (&mut self.live[position].0, true),
            };
        view.changes += 1;
        let rest = start..view.addresses.end;
        assert!(rest.start >= view.start && end <= rest.end);
        let is_stale = |alias: &Alias| Self::is_in_the_way(alias, &(start..end), layout);
        assert!(is_finished || !self.aliases(&rest).iter().any(|it| it.is_open && is_stale(it)));
        // SAFETY: that has just been checked, and a mapping that was never open has had no work.
        unsafe { self.unmap(driver, self.positions(&rest), is_stale)? };

        layout.sort_unstable_by_key(|alias| alias.start);
        let mapped = (layout.chunk_by(|one, next| one.is_open == next.is_open))
            .filter(|run| !run[0].is_open)
            .try_for_each(|run| self.map_run(driver, (mapper, pages), run));
        layout.sort_unstable_by_key(|alias| alias.source);
        Ok(mapped.map(|()| (count as u64, bytes))?)
    }

    /// Maps pages at vacant addresses that follow one another, and opens them.
    fn map_run(
        &mut self,
        driver: &impl Driver,
        (mapper, pages): (&Mapper, &PageTable),
        run: &[Alias],
    ) -> DriverResult {
        let (range, mut count) = (run[0].start..run[run.len() - 1].end(), 0);
        let mapped = run.iter().try_for_each(|alias| {
            let page = pages.at(alias.source).filter(|page| page.bytes == alias.bytes);
            // SAFETY: the page is the pool's, and the addresses are a view's and vacant.
            unsafe {
                driver.map(alias.start, alias.bytes, page.expect("a layout has pages").handle)?
            };
            count += 1;
            Ok(())
        });
        let opened = mapped.and_then(|()| mapper.open(driver, range.clone()));
        let position = self.positions(&range).start;
        self.aliases.extend(run[..count].iter().map(|&it| Alias { is_open: opened.is_ok(), ..it }));
        self.aliases[position..].rotate_right(count);
        opened
    }

    /// Unmaps those of the mappings at these positions that are `unwanted`.
    ///
    /// # Safety
    /// No buffer and no queued work uses them.
    unsafe fn unmap(
        &mut self,
        driver: &impl Driver,
        positions: Range<usize>,
        unwanted: impl Fn(&Alias) -> bool,
    ) -> DriverResult {
        let mut result = Ok(());
        let mut is_unmapped = |alias: &mut Alias| {
            result.is_ok() && unwanted(alias) && {
                if alias.presence != Presence::Absent {
                    // SAFETY: the caller's promise, and the mapping exists.
                    result = unsafe { driver.unmap(alias.start, alias.bytes) };
                }
                result.is_ok()
            }
        };
        self.aliases.extract_if(positions, &mut is_unmapped).for_each(drop);
        result
    }

    /// # Safety
    /// No buffer and no queued work uses the mappings in `range`.
    pub(super) unsafe fn unmap_range(
        &mut self,
        driver: &impl Driver,
        range: &Range<u64>,
    ) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { self.unmap(driver, self.positions(range), |_| true) }
    }

    /// Unmaps the pages that `is_going` names, by their own addresses, from every view.
    ///
    /// # Safety
    /// No buffer and no queued work uses those pages.
    pub(super) unsafe fn unmap_pages(
        &mut self,
        driver: &impl Driver,
        is_going: impl Fn(&Alias) -> bool,
    ) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { self.unmap(driver, 0..self.aliases.len(), is_going)? };
        for position in (0..self.idle.len()).rev() {
            let view = &self.idle[position];
            if view.fence().is_some() && self.aliases(&view.addresses).is_empty() {
                let view = self.idle.remove(position);
                self.retired.push_front(View { rest: Rest::Idle(Fence::PASSED), ..view });
            }
        }
        Ok(())
    }

    /// Gives back retired views whose work has finished, until it has unmapped so many `pages`. Each view
    /// counts as at least eight pages, which bounds the event queries too. A large view goes over several calls.
    pub(super) fn release_retired<D: Driver>(
        &mut self,
        (scope, streams): FenceContext<D>,
        mut pages: usize,
    ) -> Result<(), Error> {
        let (mut busy, mut views) = (None, self.retired.len());
        while pages > 0 && views > 0 {
            let fence = self.retired[0].fence().expect("no graph holds a retired view");
            // A stream that has been found busy is not asked again.
            let unmapped = if streams.has_passed(fence)
                || (busy != Some(fence.stream)
                    && streams.progress(scope, fence)? == Progress::Finished)
            {
                // SAFETY: it has no block, and its work has finished.
                unsafe { self.release_first(scope, pages)? }
            } else {
                busy = Some(fence.stream);
                self.retired.rotate_left(1);
                0
            };
            (pages, views) = (pages.saturating_sub(unmapped.max(8)), views - 1);
        }
        Ok(())
    }

    /// Retires every view, for the pool's teardown, and returns their number.
    pub(super) fn retire_all(&mut self) -> usize {
        self.retired.extend(self.idle.drain(..).chain(self.live.drain(..).map(|(view, _)| view)));
        self.retired.len()
    }

    /// Unmaps up to so many `pages` of the first retired view, if there is one, and returns their number.
    /// A view that has none left is given back.
    ///
    /// # Safety
    /// No buffer, queued work or graph uses the view.
    pub(super) unsafe fn release_first(
        &mut self,
        scope: &Scope<impl Driver>,
        pages: usize,
    ) -> Result<usize, Error> {
        let Some(addresses) = self.retired.front().map(|view| view.addresses.clone()) else {
            return Ok(0);
        };
        let all = self.positions(&addresses);
        let count = all.len().min(pages);
        // SAFETY: the caller's promise, and the addresses are freed once nothing is mapped in them.
        unsafe {
            self.unmap(scope.driver(), all.end - count..all.end, |_| true)?;
            if count == all.len() {
                scope.driver().free_addresses(addresses.start, addresses.end - addresses.start)?;
                self.retired.pop_front();
            }
        }
        Ok(count)
    }
}
