//! A pool's figures, as plain data.

/// A pool's or a lane's figures. Reading them takes no lock and holds up no other thread.
///
/// All are exact when no other thread is using the pool, but for those that say otherwise. While
/// one is, each figure is recent, and they need not agree with one another. Empty buffers are not
/// counted, and a parent counts what is inside its children only in `Pool::total_stats`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The pool's budget.
    pub budget_bytes: u64,
    /// What a child can always have. For any other pool it is the budget.
    pub floor_bytes: u64,
    /// The sizes of live buffers, as asked for.
    pub requested_bytes: u64,
    /// The same, with rounding and guard zones.
    pub allocated_bytes: u64,
    /// What the pool has from its backing, or what the lane has from the pool.
    pub reserved_bytes: u64,
    /// What `Pool::sleep` has given back, and a wake needs again. It is not part of `reserved_bytes`.
    pub sleeping_bytes: u64,
    /// Freed, and not yet seen to be finished with. A miss or `Pool::reclaim` looks.
    pub pending_bytes: u64,
    /// Kept for graphs: freed buffers that they use, and all that was set aside during their
    /// captures. A miss or `Pool::reclaim` notices graphs that are gone.
    pub graph_bytes: u64,
    /// The part of the budget that child pools have.
    pub child_bytes: u64,
    /// The peak of `requested_bytes`. A pool adds up its lanes' peaks, so with several lanes this
    /// and the other peaks, but for the reserved one, are upper bounds.
    pub peak_requested_bytes: u64,
    /// The peak of `allocated_bytes`.
    pub peak_allocated_bytes: u64,
    /// The peak of `reserved_bytes`.
    pub peak_reserved_bytes: u64,
    /// The peak of `pending_bytes`.
    pub peak_pending_bytes: u64,
    /// The peak of `graph_bytes`.
    pub peak_graph_bytes: u64,
    /// The largest request served since the peaks were reset.
    pub largest_allocation_bytes: u64,
    /// The largest free run of one heap, or of the memory that no lane owns. It is current for lanes on which
    /// the calling thread allocated last, outside a capture and with no recorder. For others it dates from a miss or `Pool::reclaim`.
    /// Among more than 32 runs of nearly that size, it may be 3% low.
    pub largest_free_bytes: u64,
    /// Buffers allocated.
    pub allocations: u64,
    /// Buffers dropped.
    pub frees: u64,
    /// Allocations that took the pool's lock.
    pub misses: u64,
    /// Times that the backing was asked for more, and gave it.
    pub growths: u64,
    /// Free pages mapped into a view or a growable buffer. Reusing a view maps none.
    pub page_moves: u64,
    /// Allocations that took free memory from another open lane.
    pub takes: u64,
    /// Allocations that failed, apart from `try_` calls and invalid arguments.
    pub failures: u64,
    /// The pool's block slots that lanes hold, out of `Builder::blocks`.
    pub slots_used: u64,
    /// The pool's pages and segments, out of `Builder::pages`.
    pub pages_used: u64,
    /// The part of its address range in which the pool places pages. It doubles, up to the whole
    /// range, if no vacancy in it is large enough.
    pub address_bytes: u64,
}

/// One figure of [`Stats`], for a metrics exporter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metric {
    /// The name of its field.
    pub name: &'static str,
    /// The figure.
    pub value: u64,
    /// Whether it only ever rises, as a counter does. The others are gauges.
    pub is_counter: bool,
}

impl Stats {
    /// Each figure with its name.
    ///
    /// ```
    /// let pool = cupool::Pool::host().name("llm").budget(cupool::MIB).build()?;
    /// let line = |it: cupool::Metric| format!("cupool_{}{{pool={:?}}} {}", it.name, pool.name(), it.value);
    /// let lines: Vec<_> = pool.stats().metrics().map(line).collect();
    /// assert_eq!(lines[0], r#"cupool_budget_bytes{pool="llm"} 1048576"#);
    /// # Ok::<(), cupool::Error>(())
    /// ```
    pub fn metrics(self) -> impl Iterator<Item = Metric> {
        // The pattern has no `..`, so a new field cannot be left out.
        macro_rules! list {
            ($($gauge:ident)*; $($counter:ident)*) => {{
                let Self { $($gauge,)* $($counter,)* } = self;
                [
                    $(Metric { name: stringify!($gauge), value: $gauge, is_counter: false },)*
                    $(Metric { name: stringify!($counter), value: $counter, is_counter: true },)*
                ]
            }};
        }
        list!(
            budget_bytes floor_bytes requested_bytes allocated_bytes reserved_bytes sleeping_bytes
            pending_bytes graph_bytes child_bytes peak_requested_bytes peak_allocated_bytes
            peak_reserved_bytes peak_pending_bytes peak_graph_bytes largest_allocation_bytes
            largest_free_bytes slots_used pages_used address_bytes;
            allocations frees misses growths page_moves takes failures
        )
        .into_iter()
    }

    /// Buffers not yet dropped.
    pub fn live_buffers(&self) -> u64 {
        self.allocations.saturating_sub(self.frees)
    }

    pub(super) fn peaks(&mut self) -> [&mut u64; 5] {
        [
            &mut self.peak_requested_bytes,
            &mut self.peak_allocated_bytes,
            &mut self.peak_pending_bytes,
            &mut self.peak_graph_bytes,
            &mut self.largest_allocation_bytes,
        ]
    }

    /// The figures that only ever rise.
    fn counts(&mut self) -> [&mut u64; 7] {
        [
            &mut self.allocations,
            &mut self.frees,
            &mut self.misses,
            &mut self.growths,
            &mut self.page_moves,
            &mut self.takes,
            &mut self.failures,
        ]
    }

    /// Counts from `start` instead of from zero. Buffers live at `start` count as allocated.
    pub(crate) fn since(mut self, mut start: Self) -> Self {
        start.allocations = start.frees;
        for (count, earlier) in self.counts().into_iter().zip(start.counts()) {
            *count = count.saturating_sub(*earlier);
        }
        self
    }

    /// Adds a child's totals. The peak of one that `is_inside` its parent's memory is counted already.
    pub(crate) fn include_child(&mut self, child: Self, is_inside: bool) {
        self.include(child);
        self.slots_used += child.slots_used;
        self.reserved_bytes += child.reserved_bytes;
        self.sleeping_bytes += child.sleeping_bytes;
        self.pages_used += child.pages_used;
        self.peak_reserved_bytes += if is_inside { 0 } else { child.peak_reserved_bytes };
    }

    pub(super) fn include(&mut self, mut lane: Self) {
        for (count, part) in self.counts().into_iter().zip(lane.counts()) {
            *count += *part;
        }
        self.requested_bytes += lane.requested_bytes;
        self.allocated_bytes += lane.allocated_bytes;
        self.pending_bytes += lane.pending_bytes;
        self.graph_bytes += lane.graph_bytes;
        self.peak_requested_bytes += lane.peak_requested_bytes;
        self.peak_allocated_bytes += lane.peak_allocated_bytes;
        self.peak_pending_bytes += lane.peak_pending_bytes;
        self.peak_graph_bytes += lane.peak_graph_bytes;
        self.largest_allocation_bytes =
            self.largest_allocation_bytes.max(lane.largest_allocation_bytes);
        self.largest_free_bytes = self.largest_free_bytes.max(lane.largest_free_bytes);
    }
}
