//! Which of PyTorch's allocations go to which private pool.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use cupool::driver::{GraphWatch, RawStream, entered};
use cupool_capi::{Error, Result};

use crate::device::Device;
use crate::private::PrivateId;

/// Says whether an allocation on a stream, by the calling thread, takes a route.
pub type Filter = Box<dyn Fn(u64) -> bool + Send>;

struct Route {
    pool: PrivateId,
    filter: Filter,
    thread: ThreadId,
    /// Whether it serves one capture, and should end with it.
    is_for_capture: bool,
    /// The last capture that it began in or has served, with a watch on the graph if that is its one capture.
    capture: Option<(u64, Arc<GraphWatch>)>,
}

impl Route {
    /// PyTorch 2.11 never ends the route of a capture that fails. The driver destroys its graph.
    fn has_failed(&self) -> bool {
        self.capture.as_ref().is_some_and(|(_, watch)| watch.is_finished())
    }
}

/// The newest comes last, and is asked first.
#[derive(Default)]
pub(crate) struct Routes(Vec<Route>);

impl Routes {
    /// PyTorch begins a capture's route before the capture, so only that refuses the current `stream`.
    /// That may be in a `capture` already.
    pub(crate) fn begin(
        &mut self,
        pool: PrivateId,
        filter: Filter,
        stream: u64,
        capture: Option<u64>,
    ) {
        let (thread, is_for_capture) = (thread::current().id(), !filter(stream));
        let capture = capture.map(|id| (id, Arc::default()));
        self.0.push(Route { pool, filter, thread, is_for_capture, capture });
    }

    /// Ends the newest route to a pool, and the calling thread's if it has one.
    pub(crate) fn end(&mut self, pool: PrivateId) -> Result {
        let thread = thread::current().id();
        let position = (self.0.iter().rposition(|it| it.pool == pool && it.thread == thread))
            .or_else(|| self.0.iter().rposition(|it| it.pool == pool));
        self.0.remove(position.ok_or(Error::Invalid("no allocation is routed to this pool"))?);
        Ok(())
    }

    /// The private pool for work on `stream`, which may be in a `capture`.
    ///
    /// # Safety
    /// The stream is alive.
    #[inline]
    pub(crate) unsafe fn find(
        &mut self,
        device: &impl Device,
        stream: u64,
        capture: Option<u64>,
    ) -> Result<Option<PrivateId>> {
        let Some(route) = self.0.iter_mut().rfind(|it| !it.has_failed() && (it.filter)(stream))
        else {
            return Ok(None);
        };
        if let Some(id) = capture.filter(|&id| route.capture.as_ref().is_none_or(|it| it.0 != id)) {
            let watch = Arc::default();
            if route.is_for_capture {
                // SAFETY: the stream is alive, and has just been seen capturing.
                entered(device, || unsafe { device.watch_graph(RawStream(stream), &watch) })
                    .map_err(cupool::Error::from)?;
            }
            route.capture = Some((id, watch));
        }
        Ok(Some(route.pool))
    }

    /// Whether a route is known to serve a capture, which is then under way.
    pub(crate) fn has_capture(&self) -> bool {
        self.0.iter().any(|it| (it.is_for_capture || it.capture.is_some()) && !it.has_failed())
    }

    /// How many of a pool's uses are those of captures that failed.
    pub(crate) fn failures(&self, pool: PrivateId) -> u32 {
        self.0.iter().filter(|route| route.pool == pool && route.has_failed()).count() as u32
    }
}
