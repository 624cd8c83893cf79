//! Which whole free pages a view can have, and which a trim gives back.

use super::FreeMap;
use crate::backing::{Page, PageTable};

/// The size of the map's wholly free pages.
pub(super) fn whole_bytes(map: &FreeMap, pages: &PageTable) -> u64 {
    map.spans().iter().map(|span| pages.whole_bytes(&span.range())).sum()
}

/// The same, counting only the pages of up to `most_bytes`, which is at least an ordinary page.
pub(super) fn whole_bytes_up_to(map: &FreeMap, pages: &PageTable, most_bytes: u64) -> u64 {
    let bytes_in = |run: &[Page]| match pages.has_large(run) {
        true => run.iter().map(Page::bytes).filter(|&bytes| bytes <= most_bytes).sum(),
        false => Page::extent(run).end - Page::extent(run).start,
    };
    map.spans().iter().map(|span| bytes_in(pages.inside(&span.range()))).sum()
}

/// Which side of its level a trim ends on, since pages go whole.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Aim {
    AtLeast,
    AtMost,
}

/// The last of these neighbouring pages that must go, to bring `reserved_bytes` down to a level.
pub(crate) fn to_release(
    pages: &[Page],
    mut reserved_bytes: u64,
    level_bytes: u64,
    aim: Aim,
) -> &[Page] {
    let goes = |page: &&Page| {
        let is_over = reserved_bytes > level_bytes;
        reserved_bytes -= page.bytes();
        is_over && (aim == Aim::AtMost || reserved_bytes >= level_bytes)
    };
    &pages[pages.len() - pages.iter().rev().take_while(goes).count()..]
}
