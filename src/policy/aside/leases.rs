//! Which free memory a parent leases to a child.

use std::ops::Range;

use crate::backing::{Page, PageTable};
use crate::policy::pages::whole_bytes;
use crate::policy::{Cut, FreeMap, Request};

/// The range to lease, out of the smallest span that can hold it.
///
/// A run of bytes comes from the span's upper end, away from the parent's own blocks. Whole pages come from
/// the lower end, so that a growing parent can still lengthen what is left.
pub(crate) fn lease(
    request: &Request,
    cut: Cut,
    map: &FreeMap,
    pages: &PageTable,
) -> Option<Range<u64>> {
    let least_bytes = match cut {
        Cut::Scattered if whole_bytes(map, pages) < request.bytes => return None,
        Cut::Scattered => 1,
        Cut::Bytes | Cut::Pages => request.bytes,
    };
    let fits = map.spans().iter().filter(|span| match cut {
        Cut::Bytes => span.bytes() >= least_bytes,
        Cut::Pages | Cut::Scattered => pages.whole_bytes(&span.range()) >= least_bytes,
    });
    let span = fits.min_by_key(|span| span.bytes())?;
    if cut == Cut::Bytes {
        return Some(span.end - request.bytes..span.end);
    }
    let whole = Page::extent(pages.inside(&span.range()));
    let wanted = whole.start..whole.end.min(whole.start + request.bytes);
    Some(Page::extent(pages.overlapping(&wanted)))
}
