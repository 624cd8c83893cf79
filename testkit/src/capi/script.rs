//! Reads bytes as calls of the C interface, right and wrong, and checks each against a model.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;

use cupool_capi::ffi::Status::*;
use cupool_capi::ffi::*;

use super::{CPool, MIB, OK, c, host_config};

const BUDGET_BYTES: usize = 16 * MIB;
/// The three default streams' handles, ordinary ones, and one that no driver gives out.
const STREAMS: [usize; 8] = [0, 1, 2, 0x1000, 0x2000, 0x3000, 0x4001, usize::MAX];

/// Panics if any call breaks its promise.
pub fn run(bytes: &[u8]) {
    let Some((&[settings, capacity], steps)) = bytes.split_first_chunk() else { return };
    let config = Config {
        flags: u32::from(settings & 3),
        max_streams: 1 + u32::from(settings >> 2 & 7),
        initial_bytes: usize::from(settings >> 6) * 4 * MIB,
        max_allocations: 1 + u32::from(capacity),
        ..host_config(BUDGET_BYTES)
    };
    let mut model = Model { pool: CPool::new(&config).unwrap(), live: BTreeMap::new(), stale: 0 };
    steps.as_chunks().0.iter().for_each(|&step| model.step(step));
    // Otherwise the release has to free what is left.
    if settings & 32 == 0 {
        model.prove_nothing_is_lost();
    }
}

struct Model {
    pool: CPool,
    /// Each allocation's size, and the tag in its first and last bytes.
    live: BTreeMap<usize, (usize, u8)>,
    /// The address freed last.
    stale: usize,
}

impl Model {
    fn step(&mut self, [action, stream, low, high]: [u8; 4]) {
        let (pool, stream) = (&self.pool, STREAMS[usize::from(stream) % STREAMS.len()]);
        let (bytes, address) = (size(low, high), self.address(low, high));
        match action % 16 {
            0..=4 => self.allocated(pool.malloc(bytes, stream), bytes, action),
            5 => self.allocated(pool.malloc_wait(bytes, stream, 0), bytes, action),
            6..=8 => self.free(address, None),
            9 => self.free(address, Some(stream)),
            10 => self.check(address, c!(cupool_record_stream(pool, address as _, stream as _))),
            11 => expect_no_fault(c!(cupool_register_stream(pool, stream as _, bytes))),
            12 => expect_no_fault(c!(cupool_forget_stream(pool, stream as _))),
            13 => expect_no_fault(c!(cupool_trim(pool, bytes))),
            14 => self.use_a_group(stream, bytes),
            // Host memory cannot sleep, and later steps show that asking has changed nothing.
            _ if high % 4 == 0 => {
                assert_eq!(pool.sleep(address, bytes), (CupoolErrorInvalidArgument, 0));
                let (itself, flags) = (pool.handle().filter(|_| low % 2 == 0), u32::from(low / 64));
                let refused = [
                    c!(cupool_sleep_to_backup(pool)),
                    c!(cupool_keep_backup(pool)),
                    c!(cupool_switch(pool, itself, flags)),
                    c!(cupool_begin_switch(pool, itself, flags)),
                    c!(cupool_sleep_family(pool, flags)),
                ];
                assert_eq!(refused, [CupoolErrorInvalidArgument; 5]);
                for wake in [cupool_begin_wake, cupool_wake, cupool_wake_family, cupool_drop_backup]
                {
                    assert_eq!(c!(wake(pool)), OK);
                }
                self.check(address, c!(cupool_wait_for_contents(pool, address as _, stream as _)));
            }
            _ => self.inspect(usize::from(low)),
        }
    }

    /// Mostly a live address. Else a stale one, one inside a block, or one from nowhere.
    fn address(&self, which: u8, kind: u8) -> usize {
        let nth = usize::from(which) % self.live.len().max(1);
        let live = self.live.keys().nth(nth).copied().unwrap_or(0);
        match kind % 8 {
            0 => self.stale,
            1 => live + usize::from(which) * usize::from(kind),
            2 => live ^ (1 << (u32::from(which) % usize::BITS)),
            _ => live,
        }
    }

    fn allocated(&mut self, result: Result<usize, Status>, bytes: usize, tag: u8) {
        let address = match result {
            Ok(address) if bytes == 0 => return assert_eq!(address, 0),
            Ok(address) => address,
            Err(status) => return expect_no_fault(status),
        };
        assert!(address != 0 && address % 256 == 0 && bytes <= BUDGET_BYTES);
        if let Some((before, (length, _))) = self.live.range(..address + bytes).next_back() {
            assert!(before + length <= address, "{address:#x} overlaps {before:#x}");
        }
        // SAFETY: both ends are inside the new allocation.
        ends(address, bytes).iter().for_each(|end| unsafe { end.write(tag) });
        self.live.insert(address, (bytes, tag));
    }

    fn free(&mut self, address: usize, stream: Option<usize>) {
        if let Some(&(bytes, tag)) = self.live.get(&address) {
            // SAFETY: both ends are inside a live allocation.
            assert_eq!(ends(address, bytes).map(|end| unsafe { end.read() }), [tag; 2]);
        }
        let status = match stream {
            Some(stream) => c!(cupool_free_on_stream(self.pool, address as _, stream as _)),
            None => self.pool.free(address),
        };
        self.check(address, status);
        assert!(stream.is_some() || status == OK || !self.live.contains_key(&address));
        if status == OK && self.live.remove(&address).is_some() {
            self.stale = address;
        }
    }

    fn check(&self, address: usize, status: Status) {
        if address == 0 {
            assert_eq!(status, OK);
        } else if self.live.contains_key(&address) {
            expect_no_fault(status);
        } else {
            assert_eq!(status, CupoolErrorUnknownAddress);
        }
    }

    fn use_a_group(&mut self, stream: usize, bytes: usize) {
        let mut group = MaybeUninit::uninit();
        // SAFETY: the pool is live.
        assert_eq!(unsafe { cupool_group_create(self.pool.0, Some(&mut group)) }, OK);
        // SAFETY: the group was made, and is released once.
        unsafe {
            let group = group.assume_init();
            let begun = cupool_group_begin(group.as_ref(), stream as _);
            expect_no_fault(begun);
            self.allocated(self.pool.malloc(bytes, stream), bytes, 0);
            assert_eq!(cupool_group_end(group.as_ref(), stream as _) == OK, begun == OK);
            assert_eq!(cupool_group_release(group), OK);
        }
    }

    fn inspect(&self, capacity: usize) {
        let (stats, (free, total)) = (self.pool.stats(), self.pool.mem_info(None));
        let requested: usize = self.live.values().map(|(bytes, _)| bytes).sum();
        assert_eq!(stats.requested_bytes, requested as u64);
        assert_eq!(stats.allocations - stats.frees, self.live.len() as u64);
        assert!(free + requested <= total && total <= BUDGET_BYTES);

        let mut text = [0xFF_u8; 256];
        let length = c!(cupool_last_error(self.pool, text.as_mut_ptr().cast(), capacity));
        let written = capacity.min(length + 1);
        assert!(written == 0 || text[written - 1] == 0);
        assert!(text[written..].iter().all(|&byte| byte == 0xFF));
    }

    fn prove_nothing_is_lost(mut self) {
        while let Some((&address, _)) = self.live.first_key_value() {
            self.free(address, None);
        }
        self.inspect(0);
        for stream in STREAMS {
            expect_no_fault(c!(cupool_forget_stream(self.pool, stream as _)));
        }
        let all = self.pool.malloc(BUDGET_BYTES, 0);
        assert!(all.is_ok(), "{}", self.pool.last_error());
    }
}

/// From nothing to twice the budget, or close to where a size wraps.
fn size(low: u8, high: u8) -> usize {
    match high {
        255 => usize::MAX - usize::from(low),
        _ => usize::from(low) << (high % 18),
    }
}

fn ends(address: usize, bytes: usize) -> [*mut u8; 2] {
    [address as *mut u8, (address + bytes - 1) as *mut u8]
}

/// The pool may refuse a call for want of room, or for the impossible stream.
#[track_caller]
fn expect_no_fault(status: Status) {
    let allowed = [OK, CupoolErrorOutOfMemory, CupoolErrorCapacity, CupoolErrorInvalidArgument];
    assert!(allowed.contains(&status), "{status:?}");
}
