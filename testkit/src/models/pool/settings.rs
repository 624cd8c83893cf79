//! The device and the pool that a program runs on.

use std::sync::Arc;
use std::time::Duration;

use cupool::sim::Sim;
use cupool::{Backing, Builder, Checking, GIB, KIB, MIB, Pool, Recorder};

use crate::input::Input;

#[derive(Clone, Debug)]
pub struct Settings {
    seed: u8,
    pub backing: Backing,
    pub checking: Checking,
    /// The device's smallest page.
    pub unit_bytes: u64,
    /// With `None`, blocks from four of the smallest pages on get large pages.
    page_bytes: Option<u64>,
    pub budget_bytes: u64,
    pub device_bytes: u64,
    reserve_bytes: u64,
    pub fixed: bool,
    pub take_from_lanes: bool,
    /// A capacity that is small enough to run out.
    pub tight: Option<(&'static str, u32)>,
    /// Whether each pool's graphs form a group.
    pub grouped: bool,
    recorded: bool,
    /// Whether the pool knows more streams than a word has bits.
    pub crowded: bool,
    pub has_faults: bool,
    /// Whether the program ends by dropping everything as it is, with its work still queued.
    pub ends_abruptly: bool,
}

impl Settings {
    pub fn read(input: &mut Input) -> Self {
        use Backing::{DriverPool, Managed, Pinned, Plain, Virtual};
        let backing = match input.byte() {
            0..160 => Virtual,
            other => [Plain, DriverPool, Pinned, Managed][usize::from(other % 4)],
        };
        let checking = match input.byte() {
            0..224 => Checking::Off,
            224..244 => Checking::Guards,
            _ => Checking::PassThrough,
        };
        let unit_bytes = input.pick(&[4 * KIB, 64 * KIB, 2 * MIB]);
        let budget_bytes = unit_bytes * input.pick(&[16, 4, 8, 40, 200]);
        let (fixed, reserve_bytes, device_bytes) = match input.below(8) {
            4 if checking != Checking::PassThrough => (true, 0, budget_bytes),
            5 => (false, budget_bytes / 2, 2 * budget_bytes),
            6 => (false, 0, budget_bytes / 4 * 3),
            // Such a pool is given no budget.
            7 if backing == Virtual => (false, 0, budget_bytes),
            _ => (false, 0, 2 * budget_bytes),
        };
        let (setting, capacity) = (input.below(16), 1 + input.below(24) as u32);
        let tight = match setting {
            11 | 12 => Some(("blocks", capacity)),
            13 => Some(("pages", capacity)),
            14 => Some(("lanes", capacity.div_ceil(8))),
            15 => Some(("graphs", capacity / 12)),
            _ => None,
        };
        let (options, rare) = (input.byte(), input.byte());
        Self {
            page_bytes: input.pick(&[Some(1), None, Some(2), Some(3)]).map(|it| it * unit_bytes),
            seed: input.byte(),
            backing,
            checking,
            unit_bytes,
            budget_bytes,
            device_bytes,
            reserve_bytes,
            fixed,
            tight,
            take_from_lanes: options & 7 != 7,
            grouped: options >> 3 & 3 == 3,
            has_faults: options >> 5 & 1 == 1,
            ends_abruptly: options >> 6 == 3,
            recorded: rare & 7 == 7,
            crowded: rare >> 3 == 31 && tight.is_none(),
        }
    }

    pub fn is_tight(&self, setting: &str) -> bool {
        self.tight.is_some_and(|(tight, _)| tight == setting)
    }

    pub fn is_roomy(&self) -> bool {
        self.tight.is_none()
    }

    pub fn is_host_visible(&self) -> bool {
        matches!(self.backing, Backing::Pinned | Backing::Managed)
    }

    /// A wait for a held stream fails at once, since no other thread would end it.
    pub fn device(&self) -> Sim {
        let sim = Sim::new(self.device_bytes).with_page_bytes(self.unit_bytes);
        sim.with_seed(self.seed.into())
            .with_patience(Duration::ZERO)
            .opening_gates_for_device_waits()
    }

    /// It has room for all that a program asks of it.
    pub fn pinned(&self, sim: &Sim) -> Pool<Sim> {
        let builder = Pool::builder(sim.clone()).backing(Backing::Pinned).budget(16 * GIB);
        builder.blocks(1024).pages(256).lanes(64).graphs(1).build().unwrap()
    }

    pub fn root(&self, sim: &Sim) -> Builder<Sim> {
        let capacity = |setting, roomy| match self.tight {
            Some((tight, capacity)) if tight == setting => capacity,
            _ => roomy,
        };
        let mut builder = Pool::builder(sim.clone())
            .backing(self.backing)
            .reserve(self.reserve_bytes)
            .huge_from(4 * self.unit_bytes)
            .checking(self.checking)
            .take_from_lanes(self.take_from_lanes)
            .blocks(capacity("blocks", 8192))
            .pages(capacity("pages", 8192))
            .lanes(capacity("lanes", 256))
            .graphs(capacity("graphs", 64));
        if self.fixed || self.device_bytes != self.budget_bytes {
            builder = builder.budget(self.budget_bytes);
        }
        if let Some(bytes) = self.page_bytes {
            builder = builder.page_size(bytes);
        }
        if self.recorded {
            builder = builder.recorder(Arc::new(Recorder::new(16)));
        }
        if self.fixed { builder.fixed() } else { builder }
    }
}
