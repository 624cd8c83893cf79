//! What the pool does to a CUDA graph while it is captured.
//!
//! # Safety
//! In every function here, a stream is live, and no other thread is ending its capture.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use super::Cuda;
use super::api::{Handle, HostNode, call, output};
use crate::driver::{DriverResult, GraphWatch, RawStream, Touch};

/// Runs on a driver thread, where CUDA may not be called.
unsafe extern "system" fn graph_gone(watch: *mut c_void) {
    // SAFETY: `watch_graph` gave this callback one reference, and it runs once.
    unsafe { Arc::from_raw(watch.cast_const().cast::<GraphWatch>()) }.finish();
}

/// The function of the host node that carries a capture's mark. It does nothing, but its body keeps a
/// linker from merging it with somebody's empty callback.
#[inline(never)]
unsafe extern "system" fn marker(mark: *mut c_void) {
    std::hint::black_box(("cupool's marker", mark));
}

impl Cuda {
    /// Status, id and graph.
    pub(super) unsafe fn capture_info(
        &self,
        stream: RawStream,
    ) -> DriverResult<(u32, u64, Handle)> {
        let (mut status, mut id, mut graph, none) = (0, 0, 0, null_mut());
        // SAFETY: the caller's stream is live; the outputs are locals, or null where optional.
        unsafe {
            call!(
                self,
                cuStreamGetCaptureInfo_v2(
                    stream.0 as _,
                    &mut status,
                    &mut id,
                    &mut graph,
                    none,
                    none
                )
            )?
        };
        Ok((status, id, graph))
    }

    pub(super) unsafe fn attach_watch(
        &self,
        stream: RawStream,
        watch: &Arc<GraphWatch>,
    ) -> DriverResult {
        const NO_DESTRUCTOR_SYNC: u32 = 1;
        const MOVE_REFERENCE: u32 = 1;
        // SAFETY: the stream is live. The object owns the reference in `given` once it exists,
        // and the graph owns the object's one reference once it is retained.
        unsafe {
            let (_, _, graph) = self.capture_info(stream)?;
            let given = Arc::into_raw(watch.clone());
            let data = given.cast_mut().cast();
            let object = output(|object| {
                call!(self, cuUserObjectCreate(object, data, graph_gone, 1, NO_DESTRUCTOR_SYNC))
            })
            .inspect_err(|_| drop(Arc::from_raw(given)))?;
            call!(self, cuGraphRetainUserObject(graph, object, 1, MOVE_REFERENCE))
                .inspect_err(|_| _ = call!(self, cuUserObjectRelease(object, 1)))
        }
    }

    pub(super) unsafe fn begin_marked_capture(
        &self,
        stream: RawStream,
        mark: usize,
    ) -> DriverResult {
        const THREAD_LOCAL: u32 = 1;
        // SAFETY: the stream is live, and the driver only stores the mark.
        unsafe {
            call!(self, cuStreamBeginCapture_v2(stream.0 as _, THREAD_LOCAL))?;
            call!(self, cuLaunchHostFunc(stream.0 as _, marker, mark as _)).inspect_err(|_| {
                _ = self
                    .end_marked_capture(stream, None)
                    .map(|it| call!(self, cuGraphExecDestroy(it)));
            })
        }
    }

    /// The marker's node, and its mark. All that a marked capture adds comes after that node.
    pub(super) unsafe fn find_marker(
        &self,
        graph: Handle,
    ) -> DriverResult<Option<(Handle, usize)>> {
        const HOST_NODE: u32 = 3;
        let (mut first, mut count) = (0, 1);
        // SAFETY: the graph is live, and the pointers are to locals with room for what is asked.
        unsafe {
            call!(self, cuGraphGetRootNodes(graph, &mut first, &mut count))?;
            if count == 0
                || output(|kind| call!(self, cuGraphNodeGetType(first, kind)))? != HOST_NODE
            {
                return Ok(None);
            }
            let HostNode { function, data } =
                output(|node| call!(self, cuGraphHostNodeGetParams(first, node)))?;
            Ok((function == marker as *const () as usize).then_some((first, data)))
        }
    }

    /// Returns the executable graph.
    pub(super) unsafe fn end_marked_capture(
        &self,
        stream: RawStream,
        transfers: Option<&mut Vec<Touch>>,
    ) -> DriverResult<Handle> {
        // SAFETY: the graph is ours from the capture's end until it is destroyed here.
        unsafe {
            let graph = output(|graph| call!(self, cuStreamEndCapture(stream.0 as _, graph)))?;
            let executable = self.find_marker(graph).and_then(|marker| {
                transfers.map_or(Ok(()), |list| self.list_transfers(graph, list))?;
                // CUDA removes no node from a graph that allocates from the driver's pool, as cuBLAS
                // may. The marker then stays, and costs each launch a callback.
                _ = marker.map(|(node, _)| call!(self, cuGraphDestroyNode(node)));
                output(|made| call!(self, cuGraphInstantiateWithFlags(made, graph, 0)))
            });
            _ = call!(self, cuGraphDestroy(graph));
            executable
        }
    }

    pub(super) unsafe fn nodes(&self, graph: Handle) -> DriverResult<Vec<Handle>> {
        // SAFETY: the graph is live, and the vector has `count` entries.
        unsafe {
            let mut count = output(|count| call!(self, cuGraphGetNodes(graph, null_mut(), count)))?;
            let mut nodes = vec![0; count];
            if count > 0 {
                call!(self, cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count))?;
            }
            nodes.truncate(count);
            Ok(nodes)
        }
    }

    /// Makes the stream's next node depend on each node that has no dependent yet.
    pub(super) unsafe fn depend_on_leaves(&self, stream: RawStream) -> DriverResult {
        const SET_DEPENDENCIES: u32 = 1;
        // SAFETY: the graph lives for as long as its capture, and `leaves` has `count` entries.
        unsafe {
            let (_, _, graph) = self.capture_info(stream)?;
            let (nodes, mut leaves) = (self.nodes(graph)?, Vec::new());
            if nodes.is_empty() {
                return Ok(());
            }
            for node in nodes {
                let ask = |count: &mut usize| {
                    call!(self, cuGraphNodeGetDependentNodes(node, null_mut(), count))
                };
                if output(ask)? == 0 {
                    leaves.push(node);
                }
            }
            // The stream's present dependencies are leaves, or come before one.
            let (first, count) = (leaves.as_ptr(), leaves.len());
            call!(
                self,
                cuStreamUpdateCaptureDependencies(stream.0 as _, first, count, SET_DEPENDENCIES)
            )
        }
    }
}
