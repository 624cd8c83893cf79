//! Pinning a backup, and keeping it from one sleep to the next.

use crate::api::{Lane, Pool};
use crate::driver::Driver;
use crate::error::Error;
use crate::policy::PINNED_SEGMENT_BYTES;
use crate::pool::{Backup, State};
use crate::sleep::{Source, check_can_sleep, finish_wake, used_bytes};

/// Gets a backup's memory from a lane of a pinned pool. The pieces are small, since the driver holds up every
/// other thread's launches while it pins one.
pub(super) fn pinned_source<D: Driver>(lane: &Lane<D>) -> Source<'_> {
    let mut has_asked = false;
    let get = move |lacking_bytes: u64| {
        // A backup that cannot fit is asked for whole, so that it is refused before anything has been pinned.
        let fits = std::mem::replace(&mut has_asked, true)
            || lane.pool().available_bytes()? >= lacking_bytes;
        let bytes = if fits { lacking_bytes.min(PINNED_SEGMENT_BYTES) } else { lacking_bytes };
        let buffer = lane.alloc_host::<u8>(bytes as usize)?;
        let address = buffer.host_address()?;
        Ok((address..address + bytes, Box::new(buffer) as _))
    };
    // SAFETY: each piece is a new buffer of host memory, so no work uses it, and it comes with its owner.
    unsafe { Source::new(get, false) }
}

impl<D: Driver> Pool<D> {
    /// Has the pool keep its backup from one sleep to the next, and pins enough for the memory that is in use now.
    /// `keep_in` is a lane of a pinned pool. Other threads can go on using the pool meanwhile.
    ///
    /// A later sleep copies out only what has changed. It finds that out from checksums that it computes on the GPU,
    /// so it does not matter how the bytes were written. If more memory is in use by then, the backup grows.
    ///
    /// ```
    /// use cupool::{Backing, GIB, Pool, sim::Sim};
    ///
    /// let sim = Sim::new(GIB);
    /// let stream = sim.stream();
    /// let pool = Pool::builder(sim.clone()).build()?;
    /// let host = pool.companion(Backing::Pinned).build()?.lane(&stream)?;
    /// let _weights = pool.lane(&stream)?.alloc_zeros::<u8>(100 << 20)?;
    /// pool.keep_backup(&host)?;
    /// pool.sleep(Some(&host))?;
    /// pool.wake()?;
    ///
    /// let copies = sim.calls("copy");
    /// pool.sleep(Some(&host))?;
    /// assert_eq!(sim.calls("copy"), copies);
    /// # Ok::<(), cupool::Error>(())
    /// ```
    ///
    /// # Errors
    /// Unless the pool is awake and of a kind that can sleep, or if `keep_in` has no room. The pool is then as it was.
    pub fn keep_backup(&self, keep_in: &Lane<D>) -> Result<(), Error> {
        check_can_sleep(&self.handle)?;
        let pinned_bytes = self.with_backup(|backup| backup.bytes())?;
        let lacking_bytes = used_bytes(&self.handle)?.saturating_sub(pinned_bytes);
        let mut pieces = pinned_source(keep_in).get(lacking_bytes)?;
        self.with_backup(|backup| {
            backup.is_lasting = true;
            backup.add(pieces.drain(..));
        })
    }

    /// Frees the backup that [`keep_backup`](Self::keep_backup) or a [switch](Self::switch_to) has left, into
    /// its pinned pool. Each wake then frees the backup, until one of those two is called again.
    ///
    /// # Errors
    /// [`Error::Asleep`], since a sleeping pool needs its backup.
    pub fn drop_backup(&self) -> Result<(), Error> {
        self.with_backup(std::mem::take).map(drop)
    }

    /// Runs `work` under the lock, at a time when the pool is awake and no copy is using its backup.
    fn with_backup<R>(&self, mut work: impl FnMut(&mut Backup) -> R) -> Result<R, Error> {
        loop {
            finish_wake(&self.handle)?;
            let try_now = |State { sleep, .. }: &mut State<D>| {
                let is_idle = !self.handle.streams.arrivals().is_pending();
                self.handle.check_awake().map(|()| is_idle.then(|| work(&mut sleep.backup)))
            };
            if let Some(result) = self.handle.with_state(try_now)?? {
                return Ok(result);
            }
        }
    }
}
