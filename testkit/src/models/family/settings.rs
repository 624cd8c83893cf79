//! The device and the root pool that a program runs on.

use std::time::Duration;

use cupool::sim::Sim;
use cupool::{Backing, Builder, Checking, GIB, KIB, MIB, Pool};

use crate::input::Input;

#[derive(Clone, Debug)]
pub struct Settings {
    seed: u8,
    pub backing: Backing,
    pub checking: Checking,
    /// The device's smallest page.
    pub unit_bytes: u64,
    /// With `None`, blocks from four of the smallest pages on get large pages.
    pub page_bytes: Option<u64>,
    pub budget_bytes: u64,
    pub device_bytes: u64,
    pub start: Start,
    /// A capacity that is small enough to run out.
    pub tight: Option<(&'static str, u32)>,
    pub has_faults: bool,
    /// Whether the program ends by dropping everything as it is, with its work still queued.
    pub ends_abruptly: bool,
    pub is_switching: bool,
}

/// What the root has when its first children are built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Empty,
    HalfReserved,
    Fixed,
    /// It has reserved three quarters of its budget, and has been frozen.
    Frozen,
}

impl Settings {
    pub fn read(input: &mut Input, is_switching: bool) -> Self {
        use Backing::{DriverPool, Pinned, Plain, Virtual};
        use Start::{Empty, Fixed, Frozen, HalfReserved};
        let backing = input
            .pick(&[[Virtual; 6], [Virtual, Virtual, Virtual, Plain, DriverPool, Pinned]].concat());
        let unit_bytes = input.pick(&[2 * MIB, 64 * KIB, 4 * KIB]);
        let budget_bytes = unit_bytes * input.pick(&[16, 8, 24, 48]);
        let start = input.pick(&[Empty, Empty, Empty, HalfReserved, Fixed, Fixed, Fixed, Frozen]);
        let page_bytes = input.pick(&[Some(1), None, Some(1), Some(3)]).map(|it| it * unit_bytes);
        let (setting, capacity) = (input.below(16), 6 + input.below(24) as u32);
        let tight = match setting {
            14 => Some(("blocks", capacity)),
            // The root must have the entries for its first memory.
            15 => Some((
                "pages",
                capacity.max((budget_bytes / unit_bytes) as u32 * u32::from(start != Empty)),
            )),
            _ => None,
        };
        let options = input.byte();
        let is_card_short = options & 3 == 3 && start != Fixed;
        Self {
            seed: input.byte(),
            backing: if is_switching { Virtual } else { backing },
            checking: if options >> 2 & 7 == 7 { Checking::Guards } else { Checking::Off },
            unit_bytes,
            page_bytes,
            budget_bytes,
            device_bytes: if is_card_short { budget_bytes / 4 * 3 } else { 2 * budget_bytes },
            start,
            tight,
            has_faults: options >> 5 & 1 == 1,
            ends_abruptly: options >> 6 == 3,
            is_switching,
        }
    }

    pub fn is_tight(&self, setting: &str) -> bool {
        self.tight.is_some_and(|(tight, _)| tight == setting)
    }

    /// What a request takes beyond its own size.
    pub fn guard_bytes(&self) -> u64 {
        if self.checking == Checking::Guards { 512 } else { 0 }
    }

    /// A wait for a held stream fails at once, since no other thread would end it.
    pub fn device(&self) -> Sim {
        let sim = Sim::new(self.device_bytes).with_page_bytes(self.unit_bytes);
        sim.with_seed(self.seed.into())
            .with_patience(Duration::ZERO)
            .opening_gates_for_device_waits()
    }

    /// It has room for all that a program asks of it.
    pub fn pinned(sim: &Sim) -> Pool<Sim> {
        let builder = Pool::builder(sim.clone()).backing(Backing::Pinned).budget(16 * GIB);
        builder.blocks(1024).pages(256).lanes(2).graphs(1).build().unwrap()
    }

    pub fn root(&self, sim: &Sim) -> Builder<Sim> {
        let builder = Pool::builder(sim.clone())
            .backing(self.backing)
            .budget(self.budget_bytes)
            .checking(self.checking)
            .lanes(32)
            .graphs(16);
        let builder = self.sized(builder, true);
        match self.start {
            Start::Empty => builder,
            Start::HalfReserved => builder.reserve(self.budget_bytes / 2),
            Start::Fixed => builder.fixed(),
            Start::Frozen => builder.reserve(self.budget_bytes / 4 * 3),
        }
    }

    /// Sets a member's capacities and pages. A growing child gets only credit if its pages are unlike its parent's.
    pub fn sized(&self, builder: Builder<Sim>, has_usual_pages: bool) -> Builder<Sim> {
        let capacity = |setting| self.tight.filter(|it| it.0 == setting).map_or(1024, |it| it.1);
        let builder = builder.blocks(capacity("blocks")).pages(capacity("pages"));
        match if has_usual_pages { self.page_bytes } else { Some(2 * self.unit_bytes) } {
            Some(bytes) => builder.page_size(bytes),
            None => builder.huge_from(4 * self.unit_bytes),
        }
    }
}
