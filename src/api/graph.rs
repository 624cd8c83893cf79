//! Graphs that the pool owns.

use super::Lane;
use crate::capture::{CaptureAttempt, OwnedGraph};
use crate::driver::{Cuda, Driver};
use crate::error::Error;
use crate::graph::GraphGroup;

/// A CUDA graph from [`Lane::capture`](crate::Lane::capture).
///
/// It keeps the blocks of all buffers that it uses, and their pools. Dropping it does not wait for
/// the GPU, unless it is the last thing that keeps a pool alive. Its memory returns once its last
/// launch has finished.
pub struct Graph<D: Driver = Cuda>(OwnedGraph<D>);

impl<D: Driver> Graph<D> {
    /// Queues the graph on a stream of its context.
    ///
    /// The launch comes after earlier uses of its buffers that conflict with it, by other streams,
    /// by the host and by other such graphs, and later ones come after it. It makes at most one wait
    /// for each stream that has made such a use since its last launch, however many buffers it has.
    /// Once those uses and the launches come from several threads, each launch waits for every stream
    /// that has made one. It always waits for those on which the caller has captured a conflicting
    /// graph. A launch and a use that two threads make at once are in no order.
    ///
    /// # Errors
    /// If the stream is capturing or of another context, or if the host is inside
    /// [`read_with`](crate::HostBuffer::read_with) or [`write_with`](crate::HostBuffer::write_with)
    /// on a buffer for which the two conflict.
    pub fn launch(&self, stream: &D::Stream) -> Result<(), Error> {
        self.0.launch(stream)
    }
}

impl<D: Driver> std::fmt::Debug for Graph<D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Graph").field("pools", &self.0.pool_names()).finish_non_exhaustive()
    }
}

impl<D: Driver> Lane<D> {
    /// Captures what `body` queues on the lane's stream, and on streams forked from it, as a graph
    /// that the pool owns. Returns the graph and the body's result.
    ///
    /// The body may use buffers of any pool, and allocate and free. Buffers that it returns are the
    /// graph's inputs and outputs, as good as any allocated before. If one of them lands on memory
    /// that held a temporary, **the body is run a second time**, with memory set apart for them. So
    /// it should do nothing but queue work, and allocate the same way each time.
    ///
    /// The graph can keep only pools' buffers alive. So a copy or memset of other memory, such as a `Vec`
    /// or a `CudaSlice`, gives [`Error::UnheldMemory`]. A kernel's arguments cannot be checked: any such
    /// memory that a kernel uses must outlive the graph.
    ///
    /// ```
    /// use cupool::{Error, Pool, sim::Sim};
    ///
    /// let sim = Sim::new(1 << 30);
    /// let (stream, other) = (sim.stream(), sim.stream());
    /// let mut lane = Pool::builder(sim).build()?.lane(&stream)?;
    /// let mut input = lane.alloc::<u32>(2)?;
    /// let (graph, output) = lane.capture(|lane| {
    ///     let mut output = lane.alloc::<u32>(2)?;
    ///     output.copy_from(lane.stream(), &input)?;
    ///     Ok::<_, Error>(output)
    /// })?;
    /// input.upload(&stream, &[1, 2])?;
    /// graph.launch(&other)?;
    /// assert_eq!(output.to_vec(&stream)?, [1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    /// The body's, or the driver's if it refuses the capture. The stream is then no longer
    /// capturing, nor is it after a panic.
    pub fn capture<T, E: From<Error>>(
        &mut self,
        body: impl FnMut(&mut Self) -> Result<T, E>,
    ) -> Result<(Graph<D>, T), E> {
        self.capture_with(None, true, body)
    }

    /// As [`capture`](Self::capture), for a graph that shares its temporaries in this pool with the
    /// rest of `group`. The pool runs a group's launches one at a time, whatever their streams.
    pub fn capture_in<T, E: From<Error>>(
        &mut self,
        group: GraphGroup,
        body: impl FnMut(&mut Self) -> Result<T, E>,
    ) -> Result<(Graph<D>, T), E> {
        self.capture_with(Some(group), true, body)
    }

    /// As [`capture`](Self::capture), or with a `group` as [`capture_in`](Self::capture_in), for a body
    /// whose copies or memsets touch memory that is no pool's, such as a library's own workspace.
    ///
    /// # Safety
    /// That memory must stay valid, and must not be borrowed in conflict, whenever a launch runs.
    pub unsafe fn capture_unchecked<T, E: From<Error>>(
        &mut self,
        group: Option<GraphGroup>,
        body: impl FnMut(&mut Self) -> Result<T, E>,
    ) -> Result<(Graph<D>, T), E> {
        self.capture_with(group, false, body)
    }

    fn capture_with<T, E: From<Error>>(
        &mut self,
        group: Option<GraphGroup>,
        is_checked: bool,
        mut body: impl FnMut(&mut Self) -> Result<T, E>,
    ) -> Result<(Graph<D>, T), E> {
        let mut earlier = Vec::new();
        for _ in 0..2 {
            let run = CaptureAttempt::begin(self.lane(), group, earlier)?;
            let value = body(self)?;
            let (graph, lasting) = run.finish(is_checked)?;
            if !lasting.iter().any(|lasting| lasting.any_on_scratch()) {
                return Ok((Graph(graph), value));
            }
            earlier = lasting;
        }
        Err(E::from(Error::Invalid(
            "the capture's body had to run again, and allocated differently the second time",
        )))
    }
}
