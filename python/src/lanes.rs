//! A lane and a proxy for each stream that a framework has allocated on lately.

use std::sync::Arc;

use cupool::driver::RawStream;
use cupool::{Buffer, Lane, Pool};
use cupool_capi::Result;
use rustc_hash::FxHashMap;

use crate::device::Device;
use crate::proxy::{MUST_WAIT, Proxy, ProxyDriver};

/// The alignment of every address, as with the frameworks' own allocators. Textures need it.
pub const ALIGN: u64 = 512;

pub(crate) type Block<D> = Buffer<u8, ProxyDriver<D>>;

/// A stream's handle, with the thread if it is the per-thread stream. The driver and the system
/// give both to a new owner once the old one is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Name(RawStream, usize);

impl Name {
    #[inline]
    pub(crate) fn of(stream: RawStream) -> Self {
        // SAFETY: the call has no conditions.
        let thread = (stream == RawStream::PER_THREAD).then(|| unsafe { libc::pthread_self() });
        Self(stream, thread.unwrap_or_default() as usize)
    }

    /// The handle as the frameworks write it, with zero for the legacy stream.
    pub(crate) fn handle(self) -> u64 {
        if self.0 == RawStream::LEGACY { 0 } else { self.0.0 }
    }
}

/// Who shares a lane's free memory, with no wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    /// The stream with this id.
    Stream(u64),
    /// Streams that cannot be told apart. What they free is quarantined.
    Unknown,
    /// A stream, in the capture with this id.
    Capture(Name, u64),
}

impl Key {
    pub(crate) fn is_captured(self) -> bool {
        matches!(self, Self::Capture(..))
    }
}

pub(crate) struct Entry<D: Device> {
    pub(crate) lane: Lane<ProxyDriver<D>>,
    pub(crate) proxy: RawStream,
    /// The number of waits before the proxy was last marked busy, which spares most frees the call.
    pub(crate) busy_since: Option<u64>,
    name: Name,
    last_use: u64,
}

/// Up to `capacity` lanes for captures, and as many for the rest. When they run out, those that
/// were used longest ago are closed.
///
/// A closed lane's blocks may live on, and each proxy with blocks takes one of the pool's tracks. So
/// outside captures a proxy passes to a new stream, once the device has been waited for.
pub(crate) struct Lanes<D: Device> {
    entries: FxHashMap<Key, Entry<D>>,
    capacity: usize,
    /// Gives segments to the private pools that have no allocator of their own. A segment comes back
    /// only after a wait, so this lane's proxy is never busy.
    pub(crate) for_segments: Lane<ProxyDriver<D>>,
    /// Each proxy that has no stream, with the number of waits before it lost it.
    spare: Vec<(RawStream, Option<u64>)>,
    last_proxy: u64,
    clock: u64,
    /// The free bytes of the lanes that were closed since the last wait.
    pub(crate) abandoned_bytes: u64,
}

impl<D: Device> Lanes<D> {
    pub(crate) fn new(pool: &Pool<ProxyDriver<D>>, capacity: u32) -> Result<Self> {
        let handle = RawStream(RawStream::PER_THREAD.0 + 1);
        let proxies = handle.0 + 1..handle.0 + 1 + u64::from(capacity);
        Ok(Self {
            for_segments: pool.lane(&Arc::new(Proxy { handle, is_captured: false }))?,
            entries: FxHashMap::default(),
            capacity: capacity as usize,
            last_proxy: proxies.end,
            spare: proxies.rev().map(|proxy| (RawStream(proxy), None)).collect(),
            clock: 0,
            abandoned_bytes: 0,
        })
    }

    /// Takes a block from the memory that the lane of `key` has at hand, with no driver call. A
    /// capture's lane has none.
    #[inline]
    pub(crate) fn take_warm(&mut self, key: Key, bytes: usize) -> Option<(u64, Block<D>)> {
        let entry = self.entries.get_mut(&key).filter(|_| !key.is_captured())?;
        self.clock += 1;
        entry.last_use = self.clock;
        let taken = with_address(entry.lane.try_alloc(rounded(bytes)).ok()?);
        taken.0.is_multiple_of(ALIGN).then_some(taken)
    }

    #[inline]
    pub(crate) fn get(&mut self, key: Key) -> Option<&mut Entry<D>> {
        self.entries.get_mut(&key)
    }

    /// The lane for `key`, which is opened for `stream` if need be.
    pub(crate) fn find_or_open(
        &mut self,
        pool: &Pool<ProxyDriver<D>>,
        key: Key,
        stream: RawStream,
    ) -> Result<&mut Entry<D>> {
        if !self.entries.contains_key(&key) {
            self.open(pool, key, Name::of(stream))?;
        }
        let entry = self.entries.get_mut(&key).expect("it was there, or has just been opened");
        self.clock += 1;
        entry.last_use = self.clock;
        Ok(entry)
    }

    /// Closes the lanes that must go before `key` can have one, and says whether its lane can then be
    /// opened only after a wait for the device.
    pub(crate) fn make_room(&mut self, driver: &ProxyDriver<D>, key: Key, name: Name) -> bool {
        if self.entries.contains_key(&key) {
            return false;
        }
        // A new stream under an old name shows that the old one is gone. The legacy stream's handle
        // names one stream in each green context.
        if matches!(key, Key::Stream(_)) && name.0 != RawStream::LEGACY {
            self.forget(driver, name);
        }
        let is_captured = key.is_captured();
        let alike = self.entries.iter().filter(|(other, _)| other.is_captured() == is_captured);
        let mut last_uses: Vec<_> = alike.map(|(_, entry)| entry.last_use).collect();
        if last_uses.len() >= self.capacity {
            // Closing half of them makes the wait that must follow rare.
            let (_, &mut median, _) = last_uses.select_nth_unstable((self.capacity - 1) / 2);
            self.close(driver, |key, it| key.is_captured() == is_captured && it.last_use <= median);
        }
        !is_captured && self.idle_spare(driver).is_none()
    }

    #[cold]
    fn open(&mut self, pool: &Pool<ProxyDriver<D>>, key: Key, name: Name) -> Result {
        let (driver, is_captured) = (pool.driver(), key.is_captured());
        self.make_room(driver, key, name);
        let proxy = if is_captured {
            self.last_proxy += 1;
            RawStream(self.last_proxy)
        } else {
            let position = self.idle_spare(driver).ok_or(cupool::Error::from(MUST_WAIT))?;
            self.spare.swap_remove(position).0
        };
        let opened = pool.lane(&Arc::new(Proxy { handle: proxy, is_captured }));
        let lane =
            opened.inspect_err(|_| self.spare.extend((!is_captured).then_some((proxy, None))))?;
        self.entries.insert(key, Entry { lane, proxy, busy_since: None, name, last_use: 0 });
        Ok(())
    }

    /// The position of a spare proxy that has had no stream since the last wait.
    fn idle_spare(&self, driver: &ProxyDriver<D>) -> Option<usize> {
        let waits = Some(driver.waits());
        self.spare.iter().rposition(|&(_, lost_at)| lost_at != waits)
    }

    /// Keeps each open stream's free memory with it until the next wait.
    pub(crate) fn mark_open_busy(&self, driver: &ProxyDriver<D>) {
        let open = self.entries.iter().filter(|(key, _)| matches!(key, Key::Stream(_)));
        open.for_each(|(_, entry)| driver.mark_busy(entry.proxy));
    }

    /// Closes the lane of a stream that is gone, or soon will be.
    pub(crate) fn forget(&mut self, driver: &ProxyDriver<D>, name: Name) {
        self.close(driver, |key, entry| matches!(key, Key::Stream(_)) && entry.name == name);
    }

    fn close(&mut self, driver: &ProxyDriver<D>, chosen: impl Fn(Key, &Entry<D>) -> bool) {
        for (key, entry) in self.entries.extract_if(|key, entry| chosen(*key, entry)) {
            if !key.is_captured() {
                let stats = entry.lane.stats();
                self.abandoned_bytes += stats.reserved_bytes.saturating_sub(stats.allocated_bytes);
                self.spare.push((entry.proxy, Some(driver.waits())));
            }
        }
    }

    /// The handle of the stream that each proxy stands for.
    pub(crate) fn handles(&self) -> FxHashMap<u64, u64> {
        self.entries.values().map(|entry| (entry.proxy.0, entry.name.handle())).collect()
    }

    /// Says which of the framework's streams each proxy stands for.
    pub(crate) fn legend(&self) -> String {
        let mut entries: Vec<_> = self.entries.iter().collect();
        entries.sort_unstable_by_key(|(_, entry)| entry.proxy.0);
        let line = |(key, entry): (&Key, &Entry<D>)| {
            let (proxy, Name(RawStream(stream), _)) = (entry.proxy.0, entry.name);
            let when = if key.is_captured() { " in a capture" } else { "" };
            format!("stream {proxy:#x} stands for the caller's {stream:#x}{when}\n")
        };
        entries.into_iter().map(line).collect()
    }
}

pub(crate) fn rounded(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(ALIGN as usize).unwrap_or(bytes)
}

/// Allocates at a multiple of [`ALIGN`]. With every size such a multiple, the first try nearly always
/// is one, and unlike an aligned search it can use a hole of just that size.
pub(crate) fn take<D: Device>(
    lane: &Lane<ProxyDriver<D>>,
    bytes: usize,
) -> std::result::Result<(u64, Block<D>), cupool::Error> {
    let taken = with_address(lane.alloc(rounded(bytes))?);
    if taken.0.is_multiple_of(ALIGN) {
        return Ok(taken);
    }
    drop(taken);
    lane.alloc_aligned(rounded(bytes), ALIGN).map(with_address)
}

/// A block's address, with no use recorded: the framework orders its uses itself.
#[inline]
fn with_address<D: Device>(block: Block<D>) -> (u64, Block<D>) {
    let raw = block.into_raw();
    // SAFETY: it was given up on the line above.
    (raw.address(), unsafe { Buffer::from_raw(raw) })
}
