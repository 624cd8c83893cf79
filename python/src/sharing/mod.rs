//! Sending a tensor's pages to another process.
//!
//! CUDA's IPC handles do not cover mapped pages, but PyTorch has a handle of its own for its expandable
//! segments: the sender's process id, one page size, and a file descriptor for each page. The receiver
//! copies those descriptors out of the sender with `pidfd_getfd`, and maps the pages side by side.
//! cupool writes the same handle, so the receiver needs no cupool. That is why PyTorch's pool keeps
//! each block on pages of one size.
//!
//! PyTorch's reader ignores whatever follows the descriptors, and cupool appends a [`Ticket`] there. A
//! receiver that has cupool reads the ticket, which lets it map each page once for all the tensors on it.

mod export;
mod import;

use std::ops::Range;

pub(crate) use self::export::export;
pub(crate) use self::import::{Import, Imports};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The last word of a handle that has a ticket.
const MARK: u64 = u64::from_le_bytes(*b"\0cupool2");

/// A range of addresses that a sender has reserved.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Origin {
    process: u64,
    /// A random number, which tells the sender from a later process with the same id.
    nonce: u64,
    addresses: Range<u64>,
}

/// One of the sender's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct SharedPage {
    /// No other page of the sender's pool has had this number. Descriptors and addresses are reused.
    number: u64,
    descriptor: u64,
}

/// The pages under one block, which lie side by side from `start` on.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    origin: Origin,
    start: u64,
    page_bytes: u64,
    pages: Vec<SharedPage>,
}

impl Ticket {
    /// PyTorch's handle in the format with this `version`, followed by the ticket.
    ///
    /// PyTorch's reader keeps its mappings by the handle's bytes. The pages' numbers make those
    /// differ for new pages that have got the descriptors of old ones.
    fn to_handle(&self, version: u8) -> Vec<u8> {
        const EXPANDABLE_SEGMENT: u8 = b'e';
        const FILE_DESCRIPTORS: u64 = 1;
        let (Origin { process, nonce, addresses }, count) = (&self.origin, self.pages.len() as u64);
        let mut handle = vec![version, EXPANDABLE_SEGMENT];
        // PyTorch pads its 32-bit fields to 64 bits, and every host that CUDA supports is little-endian.
        let header = [*process, self.page_bytes, count].into_iter();
        let header = header.chain((version >= 3).then_some(FILE_DESCRIPTORS));
        handle.extend(header.flat_map(u64::to_le_bytes));
        handle.extend(self.pages.iter().flat_map(|page| (page.descriptor as u32).to_le_bytes()));

        let pages = self.pages.iter().flat_map(|page| [page.number, page.descriptor]);
        let Range { start, end } = *addresses;
        let trailer = [*process, *nonce, start, end, self.start, self.page_bytes, count, MARK];
        handle.extend(pages.chain(trailer).flat_map(u64::to_le_bytes));
        handle
    }

    /// The ticket at the end of a handle, if it has one whose pages lie within their origin.
    pub(crate) fn from_handle(handle: &[u8]) -> Option<Self> {
        let words: Vec<_> =
            handle.as_rchunks().1.iter().map(|&it| u64::from_le_bytes(it)).collect();
        let (rest, &[process, nonce, first, end, start, page_bytes, count, MARK]) =
            words.split_last_chunk()?
        else {
            return None;
        };
        let pairs = rest.as_rchunks().1;
        let pairs = &pairs[pairs.len().checked_sub(count as usize)?..];
        let pages = pairs.iter().map(|&[number, descriptor]| SharedPage { number, descriptor });
        let is_inside = first <= start && start.checked_add(count.checked_mul(page_bytes)?)? <= end;
        let origin = Origin { process, nonce, addresses: first..end };
        is_inside.then(|| Self { origin, start, page_bytes, pages: pages.collect() })
    }

    /// Each page, with its distance from the start of the origin.
    fn placed_pages(&self) -> impl Iterator<Item = (u64, SharedPage)> {
        let first = self.start - self.origin.addresses.start;
        (0..).map(move |index| first + index * self.page_bytes).zip(self.pages.iter().copied())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticket() -> Ticket {
        let pages = [(7, 1024), (9, 1025), (8, 1030)];
        Ticket {
            origin: Origin { process: 42, nonce: 5, addresses: 1 << 30..1 << 31 },
            start: 3 << 29,
            page_bytes: 32 << 20,
            pages: pages.map(|(number, descriptor)| SharedPage { number, descriptor }).into(),
        }
    }

    #[test]
    fn a_ticket_is_read_back_from_each_version_of_the_handle() {
        for version in [2, 3] {
            assert_eq!(Ticket::from_handle(&ticket().to_handle(version)), Some(ticket()));
        }
    }

    #[test]
    fn a_handle_that_is_cut_short_or_is_not_cupools_has_no_ticket() {
        let handle = ticket().to_handle(2);
        assert!((0..handle.len()).all(|end| Ticket::from_handle(&handle[..end]).is_none()));
        assert_eq!(Ticket::from_handle(&handle[handle.len() - 80..]), None);
        let outside = Ticket { start: (1 << 31) - (64 << 20), ..ticket() };
        assert_eq!(Ticket::from_handle(&outside.to_handle(2)), None);
    }
}
