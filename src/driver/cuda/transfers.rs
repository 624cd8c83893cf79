//! Reading from a graph which memory its copies and fills touch.

use std::ops::Range;

use super::Cuda;
use super::api::{AllocationNode, CopyNode, CopySide, FillNode, Handle, call, output};
use crate::driver::{DriverResult, Touch};

// Values of `CUgraphNodeType`.
const COPY: u32 = 1;
const FILL: u32 = 2;
const CHILD_GRAPH: u32 = 4;
const ALLOCATION: u32 = 10;
const FREE: u32 = 11;

impl CopyNode {
    /// The addresses of one of its sides. A CUDA array has none, and only unsafe code can copy one.
    fn touch(&self, side: &CopySide, is_written: bool) -> Option<Touch> {
        const HOST: u32 = 1;
        const ARRAY: u32 = 3;
        let base = match side.memory_type {
            HOST => side.host,
            ARRAY => return None,
            _ => side.device,
        };
        let row_start = |z, y| base + (z * side.height + y) * side.pitch + side.x_bytes;
        let last_row = row_start(side.z + self.depth.max(1) - 1, side.y + self.height.max(1) - 1);
        Some(Touch { range: row_start(side.z, side.y)..last_row + self.width_bytes, is_written })
    }
}

impl FillNode {
    fn touch(&self) -> Touch {
        let last_row = self.to + (self.height.max(1) - 1) * self.pitch;
        let row_bytes = self.width * u64::from(self.element_bytes);
        Touch { range: self.to..last_row + row_bytes, is_written: true }
    }
}

impl Cuda {
    /// Adds to `list` what [`Driver::end_capture`](crate::Driver::end_capture) asks for.
    ///
    /// # Safety
    /// The graph is live, and no other thread is using it.
    pub(super) unsafe fn list_transfers(
        &self,
        graph: Handle,
        list: &mut Vec<Touch>,
    ) -> DriverResult {
        let (mut allocations, mut frees) = (Vec::<Range<u64>>::new(), Vec::new());
        let mut graphs = vec![graph];
        while let Some(graph) = graphs.pop() {
            // SAFETY: the caller's promise, which covers child graphs. Each call writes only its local.
            unsafe {
                for node in self.nodes(graph)? {
                    match output(|kind| call!(self, cuGraphNodeGetType(node, kind)))? {
                        COPY => {
                            let copy: CopyNode =
                                output(|it| call!(self, cuGraphMemcpyNodeGetParams(node, it)))?;
                            list.extend(copy.touch(&copy.from, false));
                            list.extend(copy.touch(&copy.to, true));
                        }
                        FILL => {
                            let fill: FillNode =
                                output(|it| call!(self, cuGraphMemsetNodeGetParams(node, it)))?;
                            list.push(fill.touch());
                        }
                        CHILD_GRAPH => graphs.push(output(|it| {
                            call!(self, cuGraphChildGraphNodeGetGraph(node, it))
                        })?),
                        ALLOCATION => {
                            let AllocationNode { address, bytes, .. } =
                                output(|it| call!(self, cuGraphMemAllocNodeGetParams(node, it)))?;
                            allocations.push(address..address + bytes);
                        }
                        FREE => frees
                            .push(output(|it| call!(self, cuGraphMemFreeNodeGetParams(node, it)))?),
                        _ => {}
                    }
                }
            }
        }
        // A graph may allocate one address many times, and must then free it as often.
        let mut unfreed: Vec<_> = allocations.iter().map(|range| range.start).collect();
        for address in frees {
            _ = unfreed.iter().position(|&it| it == address).map(|it| unfreed.swap_remove(it));
        }
        allocations.retain(|range| !unfreed.contains(&range.start));
        list.retain(|Touch { range, .. }| {
            !allocations.iter().any(|own| own.start <= range.start && range.end <= own.end)
        });
        Ok(())
    }
}
