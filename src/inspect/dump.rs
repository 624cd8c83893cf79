//! A pool's state, as plain data that prints well.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use crate::driver::Backing;
use crate::error::Bytes;
use crate::meter::Stats;

/// What a block is being kept for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockState {
    /// A buffer has it.
    Live,
    /// Freed, and waiting for other streams or the GPU.
    Pending,
    /// Freed, and kept for a graph.
    Graph,
    /// Free.
    Free,
}

/// One block in a [`Dump`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockInfo {
    /// Its first address.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
    /// The size of its buffer, or zero if it is free.
    pub requested_bytes: u64,
    /// What it is being kept for.
    pub state: BlockState,
    /// The handle of its lane's stream, with zero for the legacy one. `None` if no lane has it.
    pub stream: Option<u64>,
    /// Its buffer's label.
    pub label: Option<String>,
}

/// The live buffers under one label.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    /// The label, or `None` for buffers that have none.
    pub label: Option<String>,
    /// How many there are.
    pub buffers: u64,
    /// Their requested sizes in all.
    pub bytes: u64,
}

/// A pool's state, from [`Pool::dump`](crate::Pool::dump). `{}` prints a summary, and `{:#}` adds every block.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Dump {
    /// The pool's name.
    pub name: String,
    /// Its kind of memory.
    pub backing: Backing,
    /// Its figures.
    pub stats: Stats,
    /// Its pages or segments, in address order.
    pub pages: Vec<Range<u64>>,
    /// Its blocks, in address order. A fixed pool's children are the gaps between them. A buffer in a
    /// view is listed at the view's address, outside `pages`.
    pub blocks: Vec<BlockInfo>,
    /// Each child's name and budget.
    pub children: Vec<(String, u64)>,
}

impl Dump {
    /// What is still live, the largest holder first.
    pub fn live_by_label(&self) -> Vec<Holder> {
        let mut totals = BTreeMap::<_, (u64, u64)>::new();
        for block in self.blocks.iter().filter(|block| block.state == BlockState::Live) {
            let (buffers, bytes) = totals.entry(&block.label).or_default();
            (*buffers, *bytes) = (*buffers + 1, *bytes + block.requested_bytes);
        }
        let mut holders: Vec<_> = totals
            .into_iter()
            .map(|(label, (buffers, bytes))| Holder { label: label.clone(), buffers, bytes })
            .collect();
        holders.sort_by_key(|holder| std::cmp::Reverse(holder.bytes));
        holders
    }
}

impl fmt::Display for Dump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stats = &self.stats;
        writeln!(
            f,
            "pool {:?} on {:?} memory, budget {}",
            self.name,
            self.backing,
            Bytes(stats.budget_bytes)
        )?;
        for (what, now, peak) in [
            ("requested", stats.requested_bytes, stats.peak_requested_bytes),
            ("allocated", stats.allocated_bytes, stats.peak_allocated_bytes),
            ("pending", stats.pending_bytes, stats.peak_pending_bytes),
            ("for graphs", stats.graph_bytes, stats.peak_graph_bytes),
            ("reserved", stats.reserved_bytes, stats.peak_reserved_bytes),
        ] {
            writeln!(f, "  {what:<11}{} (peak {})", Bytes(now), Bytes(peak))?;
        }
        if stats.sleeping_bytes > 0 {
            writeln!(f, "  {:<11}{}", "asleep", Bytes(stats.sleeping_bytes))?;
        }
        writeln!(
            f,
            "  largest free run {}, {} pages, {} slots",
            Bytes(stats.largest_free_bytes),
            stats.pages_used,
            stats.slots_used
        )?;
        let Stats { allocations, misses, growths, page_moves, takes, failures, .. } = stats;
        writeln!(
            f,
            "  {allocations} allocations, {misses} misses, {growths} growths, {page_moves} page moves, {takes} takes, {failures} failures"
        )?;
        for (name, bytes) in &self.children {
            writeln!(f, "  child {name:?}: budget {}", Bytes(*bytes))?;
        }
        for Holder { label, buffers, bytes } in self.live_by_label() {
            let label = label.map_or("unlabelled".into(), |label| format!("{label:?}"));
            writeln!(f, "  live {label}: {} in {buffers} buffers", Bytes(bytes))?;
        }
        let blocks = if f.alternate() { &self.blocks[..] } else { &[] };
        for block in blocks {
            let stream = block.stream.map_or("idle".into(), |stream| format!("stream {stream:#x}"));
            let label = block.label.as_ref().map_or(String::new(), |label| format!(" {label:?}"));
            writeln!(
                f,
                "  {:#014x} {:>12} {:?}, {stream}{label}",
                block.address, block.bytes, block.state
            )?;
        }
        Ok(())
    }
}
