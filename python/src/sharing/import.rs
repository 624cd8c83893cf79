//! The receiver's side: other processes' pages, mapped in this one.
//!
//! The receiver reserves a *mirror* of the sender's range of addresses, and maps each page at the
//! sender's offset. Tensors that share a page then share its mapping, and a tensor that spans two pages
//! finds them side by side. A page is unmapped when its last tensor goes, so that the sender can give
//! its memory back.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use cupool::cudarc::driver::sys::{self, CUmemAllocationHandleType};
use cupool::driver::{DriverResult, RawPage, entered};
use cupool::{Cuda, Driver};
use rustc_hash::{FxBuildHasher, FxHashMap};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::{Origin, Result, SharedPage, Ticket};
use crate::device::{Device, check};
use crate::proxy::{lock, open_to_peers};

/// The mirrors of a process.
pub(crate) struct Imports {
    /// The newest mirror of each origin, for each receiving device.
    newest: FxHashMap<(Origin, usize), Weak<Mirror>>,
    all: Vec<Weak<Mirror>>,
}

struct Mirror {
    cuda: Cuda,
    addresses: Range<u64>,
    /// The sender, as a descriptor.
    process: OwnedFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By their addresses in this process.
    pages: BTreeMap<u64, Mapped>,
    /// How many imports have been dropped.
    drops: u64,
}

struct Mapped {
    number: u64,
    bytes: u64,
    /// The imports that lie on it.
    holders: usize,
}

/// Keeps the pages of one received tensor mapped.
pub(crate) struct Import {
    mirror: Arc<Mirror>,
    /// From the start of its first page to the end of its last.
    pub(crate) addresses: Range<u64>,
}

impl Imports {
    pub(crate) const fn new() -> Self {
        Self { newest: FxHashMap::with_hasher(FxBuildHasher), all: Vec::new() }
    }

    /// Maps a ticket's pages for `cuda`, and for the devices whose ordinals are the bits of `peers`.
    pub(crate) fn open(&mut self, cuda: &Cuda, peers: u64, ticket: &Ticket) -> Result<Import> {
        let key = (ticket.origin.clone(), cuda.number());
        let known = self.newest.get(&key).and_then(Weak::upgrade);
        let mirror = match known.filter(|mirror| mirror.has_room_for(ticket)) {
            Some(mirror) => mirror,
            None => {
                let mirror = Arc::new(Mirror::new(cuda, &ticket.origin)?);
                self.newest.retain(|_, it| it.strong_count() > 0);
                self.all.retain(|it| it.strong_count() > 0);
                self.newest.insert(key, Arc::downgrade(&mirror));
                self.all.push(Arc::downgrade(&mirror));
                mirror
            }
        };
        let addresses = mirror.hold(ticket, peers)?;
        Ok(Import { mirror, addresses })
    }

    /// Opens the pages that the device `ordinal` has received to the devices of `peers`.
    pub(crate) fn open_to(&self, ordinal: usize, peers: u64) -> DriverResult {
        let mirrors = self.all.iter().filter_map(Weak::upgrade);
        mirrors.filter(|it| it.cuda.number() == ordinal).try_for_each(|mirror| {
            // SAFETY: each range is one whole mapping, which the lock keeps.
            let open = |(&start, page): (&u64, &Mapped)| unsafe {
                open_to_peers(&mirror.cuda, start..start + page.bytes, peers)
            };
            entered(&mirror.cuda, || lock(&mirror.state).pages.iter().try_for_each(open))
        })
    }
}

impl Mirror {
    fn new(cuda: &Cuda, origin: &Origin) -> Result<Self> {
        let id = i32::try_from(origin.process).ok().and_then(Pid::from_raw).ok_or(Errno::SRCH);
        let process = id.and_then(|id| pidfd_open(id, PidfdFlags::empty())).map_err(explain)?;
        let bytes = origin.addresses.end - origin.addresses.start;
        let start = entered(cuda, || cuda.reserve_addresses(bytes))?;
        let (addresses, state) = (start..start + bytes, Mutex::default());
        Ok(Self { cuda: cuda.clone(), addresses, process, state })
    }

    /// Whether no other page is mapped where one of a ticket's belongs. That happens only if a receiver
    /// keeps a tensor after its sender was told that the tensor had been dropped.
    fn has_room_for(&self, ticket: &Ticket) -> bool {
        let state = lock(&self.state);
        ticket.placed_pages().all(|(offset, page)| {
            let start = self.addresses.start + offset;
            let last = state.pages.range(..start + ticket.page_bytes).next_back();
            last.is_none_or(|(&at, it)| {
                at + it.bytes <= start || (at, it.number) == (start, page.number)
            })
        })
    }

    /// Adds a holder to each of a ticket's pages, mapping those that are new, and returns their
    /// addresses. After an error nothing has changed.
    fn hold(&self, ticket: &Ticket, peers: u64) -> Result<Range<u64>> {
        let (state, bytes) = (&mut *lock(&self.state), ticket.page_bytes);
        let start = self.addresses.start + (ticket.start - ticket.origin.addresses.start);
        let mut held = start..start;
        for &page in &ticket.pages {
            if !state.pages.contains_key(&held.end) {
                self.map(held.end..held.end + bytes, page, peers)
                    .inspect_err(|_| self.let_go(state, held.clone()))?;
            }
            let mapped = Mapped { number: page.number, bytes, holders: 0 };
            state.pages.entry(held.end).or_insert(mapped).holders += 1;
            held.end += bytes;
        }
        Ok(held)
    }

    fn map(&self, range: Range<u64>, page: SharedPage, peers: u64) -> Result<()> {
        let (cuda, bytes, mut handle) = (&self.cuda, range.end - range.start, 0);
        let file = pidfd_getfd(&self.process, page.descriptor as _, PidfdGetfdFlags::empty());
        let file = file.map_err(explain)?;
        let kind = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        // SAFETY: the driver checks the descriptor and the page's size, and the addresses are the
        // mirror's and vacant. A mapping keeps its page, so the handle is not needed again.
        Ok(entered(cuda, || unsafe {
            let descriptor = file.as_raw_fd() as usize as _;
            let code = sys::cuMemImportFromShareableHandle(&mut handle, descriptor, kind);
            check("cuMemImportFromShareableHandle", code)?;
            let mapped = cuda.map(range.start, bytes, RawPage(handle));
            _ = cuda.release_page(RawPage(handle));
            mapped?;
            (cuda.set_access(range.start, bytes, None))
                .and_then(|()| open_to_peers(cuda, range.clone(), peers))
                .inspect_err(|_| _ = cuda.unmap(range.start, bytes))
        })?)
    }

    /// Takes a holder off each page in `range`, and unmaps those that have no other. The caller
    /// guarantees that no queued work uses a page that this unmaps.
    fn let_go(&self, state: &mut State, range: Range<u64>) {
        let mut unheld = Vec::new();
        for (&start, page) in state.pages.range_mut(range) {
            page.holders -= 1;
            unheld.extend((page.holders == 0).then_some((start, page.bytes)));
        }
        for (start, bytes) in unheld {
            // SAFETY: it is one whole mapping, and the caller says that no work uses it.
            if entered(&self.cuda, || unsafe { self.cuda.unmap(start, bytes) }).is_ok() {
                state.pages.remove(&start);
            }
        }
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        let (cuda, Range { start, end }) = (&self.cuda, self.addresses.clone());
        if !cuda.forked() && lock(&self.state).pages.is_empty() {
            // SAFETY: the addresses are the mirror's, and nothing is mapped in them.
            _ = entered(cuda, || unsafe { cuda.free_addresses(start, end - start) });
        }
    }
}

impl Drop for Import {
    /// It waits for the device only before it unmaps a page, as PyTorch does before it closes a segment.
    /// In a forked child, or if the device cannot be waited for, the pages stay with the process.
    fn drop(&mut self) {
        let Self { mirror, addresses } = self;
        if mirror.cuda.forked() {
            return;
        }
        let (mut state, mut covered_drops) = (lock(&mirror.state), None);
        // Another holder may queue work during the wait and then be dropped, which takes another wait.
        while covered_drops != Some(state.drops)
            && state.pages.range(addresses.clone()).any(|(_, page)| page.holders == 1)
        {
            covered_drops = Some(state.drops);
            drop(state);
            if entered(&mirror.cuda, || mirror.cuda.synchronize_device()).is_err() {
                return;
            }
            state = lock(&mirror.state);
        }
        state.drops += 1;
        mirror.let_go(&mut state, addresses.clone());
    }
}

/// Says why the sender's descriptors cannot be had.
fn explain(error: Errno) -> String {
    match error {
        Errno::SRCH => "its sender has ended, or is in another PID namespace".into(),
        Errno::BADF => "its sender no longer has it".into(),
        _ => format!(
            "this process may not take the sender's file descriptors with pidfd_getfd: {error}. Give it \
             the right to trace the sender (CAP_SYS_PTRACE, or kernel.yama.ptrace_scope=0), or have the \
             sender allocate the tensor with expandable_segments:False"
        ),
    }
}
