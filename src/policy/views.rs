//! Which view a request should get, and which free pages should go into it.
//!
//! Mapping costs tens of microseconds for each page, so views are kept and used again. For example, an
//! idle view shows 40 pages, and a request for 40 pages comes:
//!
//! - If all 40 are free, the request takes the view as it is, with no driver call.
//! - If one is in use, the view is *mended*: one other free page is mapped in its place.
//! - If 20 are in use, the view is left for the work that made it, and the request gets a new view.

use std::ops::{Range, RangeInclusive};

use super::{FreeMap, Request};
use crate::backing::{Alias, Page, PageTable, Rest, View, Views};
use crate::error::{Error, reserved_vec};
use crate::stream::Fence;

/// The changes after which a view stays as it is, so that two uses cannot fight over it for ever.
const MOST_CHANGES: u32 = 7;
/// How many pages are looked at, for one that fits a vacancy.
const CHOICES: usize = 32;

/// The view's mappings that a block at `range` can use as they are.
fn kept<'a>(
    views: &'a Views,
    range: &Range<u64>,
    map: &'a FreeMap,
) -> impl Iterator<Item = &'a Alias> + use<'a> {
    let end = range.end;
    views.aliases(range).iter().filter(move |alias| alias.is_open && map.covers(&alias.shown(end)))
}

/// The idle views that could serve a request, with their positions and the range that it would have.
fn candidates<'a>(
    request: &'a Request,
    views: &'a Views,
) -> impl Iterator<Item = (usize, &'a View, Range<u64>)> {
    let suits = |view: &View| {
        view.start.is_multiple_of(request.align)
            && !matches!(view.rest, Rest::Held(owner, _) if Some(owner) != request.scratch)
    };
    (views.idle().iter().enumerate().filter(move |(_, view)| suits(view)))
        .map(|(position, view)| (position, view, view.start..view.start + request.bytes))
}

/// How far from the start of `range` the view's pages are free, with none missing.
fn free_end(views: &Views, range: &Range<u64>, map: &FreeMap) -> u64 {
    let mut end = range.start;
    for alias in views.aliases(range) {
        if alias.start != end || !alias.is_open || !map.covers(&alias.shown(range.end)) {
            break;
        }
        end = alias.end();
    }
    end
}

/// The oldest idle view that serves a request with no driver call.
pub(super) fn ready_view(request: &Request, map: &FreeMap, views: &Views) -> Option<usize> {
    let ready =
        candidates(request, views).filter(|(.., range)| free_end(views, range, map) >= range.end);
    ready.min_by_key(|(_, view, _)| view.number).map(|(position, ..)| position)
}

/// The idle view that lacks the fewest pages, unless a new one is better. `page_bytes` is the size
/// of the largest page. A view with pages of other `sizes` is left alone.
pub(crate) fn view_to_change(
    request: &Request,
    map: &FreeMap,
    views: &Views,
    (page_bytes, sizes): (u64, &RangeInclusive<u64>),
    has_passed: impl Fn(Fence) -> bool,
) -> Option<usize> {
    let is_full = views.is_full();
    let score = |(position, view, range): (usize, &View, Range<u64>)| {
        let may_replace = (is_full || view.changes < MOST_CHANGES)
            && matches!(view.rest, Rest::Idle(fence) if has_passed(fence));
        // Pages can be added at the end whatever work is queued, and that harms no other use.
        let aliases = views.aliases(&(view.start..view.start + view.room_bytes()));
        let last_end = aliases.last().map(Alias::end);
        let may_change = view.room_bytes() >= request.bytes + page_bytes
            && aliases.first().is_none_or(|alias| sizes.contains(&alias.bytes))
            && (may_replace || last_end == Some(free_end(views, &range, map)));
        let kept_bytes =
            || kept(views, &range, map).map(|it| it.end().min(range.end) - it.start).sum::<u64>();
        may_change.then(|| (kept_bytes(), u64::MAX - view.number, position))
    };
    let (kept_bytes, _, position) = candidates(request, views).filter_map(score).max()?;
    (is_full || kept_bytes >= request.bytes / 10 * 9).then_some(position)
}

/// The pages that a view is to have. Its storage is reserved once, and used again by every miss.
pub(crate) struct Layout {
    /// Sorted by source, once it is made.
    aliases: Vec<Alias>,
    /// Free pages that the view does not have yet, the best first.
    donors: Vec<Page>,
}

impl Layout {
    pub(crate) fn new(pages: usize) -> Result<Self, Error> {
        Ok(Self { aliases: reserved_vec(2 * pages)?, donors: reserved_vec(pages)? })
    }

    pub(crate) fn aliases(&self) -> &[Alias] {
        &self.aliases
    }

    pub(crate) fn aliases_mut(&mut self) -> &mut [Alias] {
        &mut self.aliases
    }

    /// Covers `range` of a view with free pages, and says whether there were enough. It keeps the
    /// pages that `views` has there, and takes the others from the ends of the largest holes, which leaves the fewest
    /// pieces. It takes only pages of these `sizes`.
    pub(crate) fn make(
        &mut self,
        range: &Range<u64>,
        map: &mut FreeMap,
        (views, pages): (Option<&Views>, &PageTable),
        sizes: &RangeInclusive<u64>,
    ) -> bool {
        let Self { aliases, donors } = self;
        aliases.clear();
        aliases.extend(views.into_iter().flat_map(|views| kept(views, range, map)));
        let kept_bytes = aliases.iter().map(|it| it.end().min(range.end) - it.start).sum::<u64>();
        if kept_bytes < range.end - range.start {
            aliases.sort_unstable_by_key(|alias| alias.source);
            let (mut found_bytes, mut spares) = (0, 0);
            donors.clear();
            map.visit_largest_first(|span| {
                let is_kept = |page: &Page| {
                    aliases.binary_search_by_key(&page.range().start, |it| it.source).is_ok()
                };
                let free = pages
                    .inside(&span.range())
                    .iter()
                    .rev()
                    .filter(|it| sizes.contains(&it.bytes()) && !is_kept(it));
                free.into_iter().all(|page| {
                    spares += usize::from(found_bytes >= range.end - range.start);
                    found_bytes += page.bytes();
                    donors.push(*page);
                    spares < CHOICES
                })
            });
            aliases.sort_unstable_by_key(|alias| alias.start);
            if !self.fill(range) {
                return false;
            }
        }
        self.aliases.sort_unstable_by_key(|alias| alias.source);
        true
    }

    /// Puts donors between the kept pages, which are in address order. One that is too large for
    /// its vacancy pushes out the pages that it overlaps.
    fn fill(&mut self, range: &Range<u64>) -> bool {
        let (kept, mut next_kept, mut next_donor) = (self.aliases.len(), 0, 0);
        let mut address = range.start;
        while address < range.end {
            next_kept +=
                self.aliases[next_kept..kept].iter().take_while(|it| it.start < address).count();
            let alias = match self.aliases[..kept].get(next_kept) {
                Some(&alias) if alias.start == address => alias,
                following => {
                    let vacant_bytes = following.map_or(range.end, |it| it.start) - address;
                    let choices = &mut self.donors[next_donor..];
                    let excess =
                        |&position: &usize| choices[position].bytes().saturating_sub(vacant_bytes);
                    let all = 0..choices.len().min(CHOICES);
                    let Some(best) =
                        all.clone().find(|it| excess(it) == 0).or_else(|| all.min_by_key(excess))
                    else {
                        return false;
                    };
                    choices[..=best].rotate_right(1);
                    next_donor += 1;
                    let (source, bytes) = (choices[0].range().start, choices[0].bytes());
                    Alias::new(address, bytes, source)
                }
            };
            self.aliases.push(alias);
            address = alias.end();
        }
        self.aliases.drain(..kept);
        true
    }
}
