//! The memory that the driver gives to allocations inside a capture, as CUDA's guide describes
//! graph memory nodes.
//!
//! An allocation gets addresses of its own at once, and pages only when its graph is uploaded or
//! launched. One that the graph also frees is mapped onto the launching stream's pages, which all
//! graphs on that stream share. One that outlives the graph has pages to itself.

use std::collections::HashMap;
use std::thread::{self, ThreadId};

use cupool::driver::{DriverResult, RawPage, RawStream};
use cupool::sim::Sim;
use cupool::{Driver, DriverError};

use crate::failure;

/// The unit in which driver 580 was seen to take graph memory.
const PAGE_BYTES: u64 = 32 << 20;

/// Whose pages an allocation is mapped onto.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Owner {
    /// The per-thread stream is another stream on each thread.
    Stream(u64, Option<ThreadId>),
    Allocation(u64),
}

struct Node {
    /// The id of its capture.
    graph: u64,
    address: u64,
    pages: u64,
    /// The stream on which its own capture freed it.
    freed_on: Option<RawStream>,
    /// Whether a launch has left it allocated.
    is_allocated: bool,
    mapped: Option<Owner>,
}

impl Node {
    fn addresses(&self) -> impl Iterator<Item = u64> {
        (0..self.pages).map(|page| self.address + page * PAGE_BYTES)
    }

    fn unmap(&mut self, sim: &Sim) -> DriverResult {
        if self.mapped.take().is_some() {
            sim.synchronize_device()?;
            // SAFETY: the simulated device checks its arguments.
            self.addresses().try_for_each(|address| unsafe { sim.unmap(address, PAGE_BYTES) })?;
        }
        Ok(())
    }
}

/// One device's. Each method's caller has entered that device.
#[derive(Default)]
pub(crate) struct GraphMemory {
    nodes: Vec<Node>,
    pages: HashMap<Owner, Vec<RawPage>>,
}

impl GraphMemory {
    pub(crate) fn allocate(
        &mut self,
        sim: &Sim,
        (graph, stream): (u64, RawStream),
        bytes: u64,
    ) -> DriverResult<u64> {
        let pages = bytes.div_ceil(PAGE_BYTES);
        let suits =
            |it: &&mut Node| (it.graph, it.pages, it.freed_on) == (graph, pages, Some(stream));
        if let Some(node) = self.nodes.iter_mut().find(suits) {
            node.freed_on = None;
            return Ok(node.address);
        }
        let address = sim.reserve_addresses(pages * PAGE_BYTES)?;
        let (freed_on, is_allocated, mapped) = Default::default();
        self.nodes.push(Node { graph, address, pages, freed_on, is_allocated, mapped });
        Ok(address)
    }

    /// Frees on a stream that is in the capture `graph`, or in none. Gives `None` for other memory.
    pub(crate) fn free(
        &mut self,
        (graph, stream): (Option<u64>, RawStream),
        address: u64,
    ) -> Option<DriverResult> {
        let node = self.nodes.iter_mut().find(|node| node.address == address)?;
        let is_valid = if graph == Some(node.graph) {
            node.freed_on.replace(stream).is_none()
        } else {
            std::mem::take(&mut node.is_allocated)
        };
        Some(if is_valid { Ok(()) } else { failure(DriverError::INVALID_VALUE) })
    }

    /// Maps a graph's allocations for launches on `stream`.
    pub(crate) fn upload(&mut self, sim: &Sim, graph: u64, stream: RawStream) -> DriverResult {
        let thread = (stream == RawStream::PER_THREAD).then(|| thread::current().id());
        let mut taken = HashMap::<Owner, usize>::new();
        for node in self.nodes.iter_mut().filter(|node| node.graph == graph) {
            let owner = match node.freed_on {
                Some(_) => Owner::Stream(stream.0, thread),
                None => Owner::Allocation(node.address),
            };
            let (pages, taken) =
                (self.pages.entry(owner).or_default(), taken.entry(owner).or_default());
            let first = std::mem::replace(taken, *taken + node.pages as usize);
            while pages.len() < *taken {
                pages.push(sim.create_page(PAGE_BYTES)?);
            }
            if node.mapped != Some(owner) {
                node.unmap(sim)?;
                // SAFETY: the simulated device checks its arguments.
                unsafe {
                    for (address, &page) in node.addresses().zip(&pages[first..]) {
                        sim.map(address, PAGE_BYTES, page)?;
                    }
                    sim.set_access(node.address, node.pages * PAGE_BYTES, None)?;
                }
                node.mapped = Some(owner);
            }
        }
        Ok(())
    }

    /// Notes a launch. It is refused while the last one's allocations live, unless it frees them.
    pub(crate) fn launch(&mut self, graph: u64, frees_on_launch: bool) -> DriverResult {
        for node in self.nodes.iter_mut().filter(|it| it.graph == graph && it.freed_on.is_none()) {
            if std::mem::replace(&mut node.is_allocated, true) && !frees_on_launch {
                return failure(DriverError::INVALID_VALUE);
            }
        }
        Ok(())
    }

    /// Releases every page that holds no live allocation.
    pub(crate) fn trim(&mut self, sim: &Sim) -> DriverResult {
        self.nodes.iter_mut().filter(|it| !it.is_allocated).try_for_each(|it| it.unmap(sim))?;
        let is_unused =
            |owner: &Owner, _: &mut _| self.nodes.iter().all(|it| it.mapped != Some(*owner));
        let mut pages = self.pages.extract_if(is_unused).flat_map(|(_, pages)| pages);
        // SAFETY: the simulated device checks its arguments.
        pages.try_for_each(|page| unsafe { sim.release_page(page) })
    }

    pub(crate) fn reserved_bytes(&self) -> u64 {
        self.pages.values().map(|pages| pages.len() as u64 * PAGE_BYTES).sum()
    }
}
