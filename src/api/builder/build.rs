//! Checking a pool's settings, and building it.

use std::sync::Arc;

use super::{Budget, Builder};
use crate::MIB;
use crate::api::Pool;
use crate::api::ending::give_up_free_memory;
use crate::api::retry::{Effort, request};
use crate::arena::MAX_BYTES;
use crate::backing::{self, Checking, Setup, Supply, Traits};
use crate::block::ALIGN;
use crate::driver::{Driver, Scope};
use crate::error::Error;
use crate::policy::{Heuristic, PINNED_SEGMENT_BYTES, Tuning};
use crate::pool::{Capacities, Config, Origin, Owner, Shared};
use crate::{family, lifetime};

/// The most of any one capacity.
const MAX_CAPACITY: u32 = 1 << 28;
const MAX_LANES_OR_GRAPHS: u32 = 1 << 16;
/// A shortage of addresses lowers the default budget no further than this.
const LEAST_DEFAULT_BUDGET_BYTES: u64 = 64 * MIB;

/// A new pool's sizes, once they are checked and rounded.
struct Sizes {
    /// What the backing gives is a multiple of this.
    unit_bytes: u64,
    budget_bytes: u64,
    floor_bytes: u64,
    reserve_bytes: u64,
}

impl<D: Driver> Builder<D> {
    /// Builds the pool.
    ///
    /// # Errors
    /// If a setting is invalid, the initial reservation cannot be had, or there is no usable driver.
    pub fn build(mut self) -> Result<Pool<D>, Error> {
        let mut most_bytes = u64::MAX;
        loop {
            match self.build_within(most_bytes) {
                // With no budget, the pool makes do with what the driver has addresses for.
                Err(Error::NoAddresses { bytes, .. })
                    if matches!(self.budget, Budget::Device)
                        && bytes / 2 >= self.reserve_bytes.max(LEAST_DEFAULT_BUDGET_BYTES) =>
                {
                    most_bytes = bytes / 2;
                }
                built => return built,
            }
        }
    }

    /// Builds the pool as if the device had at most `most_bytes`.
    fn build_within(&mut self, most_bytes: u64) -> Result<Pool<D>, Error> {
        let driver = self.driver.clone()?;
        let owner = Arc::new(Owner::new(self.handlers.clone()));
        let (config, sizes) = self.config(&driver, &owner, most_bytes)?;
        let Sizes { unit_bytes, budget_bytes, floor_bytes, reserve_bytes } = sizes;
        let is_fixed = self.fixed || config.memory.is_inside;
        let origin = self.region.take().map_or(Origin::Driver, |(range, owner)| {
            Origin::Region(range.start..range.start + budget_bytes, owner)
        });
        let (share_bytes, peers) =
            self.parent.as_ref().map_or((budget_bytes, 0), |it| (0, it.peers()));
        let budget = backing::Budget::new(share_bytes, unit_bytes);
        let handle = Shared::create(driver, config, (budget, peers), origin)?;
        handle.set_bounds(share_bytes, budget_bytes);
        if let Some(parent) = &self.parent {
            family::join(parent, &handle, self.recall_order)?;
            request(parent, &Effort::for_child(&handle), |parent| {
                family::set_floor(parent, &handle, floor_bytes, reserve_bytes)
            })?;
        }
        handle.locked(|pool| pool.state.memory.start(pool.scope, is_fixed))?;
        let mut available_bytes = 0;
        let filled = request(&handle, &Effort::ONCE, |pool| {
            let filled = lifetime::fill(pool, reserve_bytes, is_fixed);
            available_bytes = pool.state.memory.budget().obtainable_bytes();
            filled
        });
        if let Err(Error::OutOfMemory(_)) = filled {
            let limit = "what the driver gave";
            return Err(Error::ReservationTooLarge {
                bytes: reserve_bytes,
                available_bytes,
                limit,
            });
        }
        filled.and_then(|()| family::announce(&handle))?;
        let watch = handle.watch();
        owner.on_drop.get_or_init(|| Box::new(move || give_up_free_memory(&watch)));
        Ok(Pool { owner, handle })
    }

    /// Checks the settings.
    fn config(
        &mut self,
        driver: &D,
        owner: &Arc<Owner>,
        most_bytes: u64,
    ) -> Result<(Config, Sizes), Error> {
        let traits = self.traits(driver)?;
        let (free_bytes, total_bytes) = match &self.region {
            Some((range, _)) => (range.end - range.start, range.end - range.start),
            None => Scope::enter(driver)?.driver().memory(traits.backing)?,
        };
        self.fixed |= traits.supply == Supply::Nothing && self.parent.is_none();
        let is_inside = self.parent.as_ref().is_some_and(|parent| parent.is_frozen());
        let page_bytes =
            driver.capabilities().page_bytes.filter(|_| traits.supply == Supply::Pages);
        let unit_bytes = page_bytes.unwrap_or(ALIGN);
        let share_unit_bytes = if is_inside { ALIGN } else { unit_bytes };
        let budget_bytes =
            self.budget_bytes(free_bytes, total_bytes.min(most_bytes), share_unit_bytes)?;
        let floor_bytes = self.floor_bytes(budget_bytes, share_unit_bytes)?;
        let reserve_bytes = self.reserve_bytes(budget_bytes, share_unit_bytes)?;
        // A parent may free memory for its child, and managed memory may exceed the card.
        if reserve_bytes > free_bytes && self.parent.is_none() && !traits.migrates {
            let limit = if self.region.is_some() { "the region" } else { "free memory" };
            return Err(Error::ReservationTooLarge {
                bytes: reserve_bytes,
                available_bytes: free_bytes,
                limit,
            });
        }
        if self.checking == Checking::PassThrough
            && (self.fixed || is_inside || driver.capabilities().synchronous)
        {
            return Err(Error::Invalid(
                "pass-through checking needs a GPU driver to allocate each buffer: not a fixed or host pool",
            ));
        }
        let parents = self.parent.as_ref().map(|parent| &parent.config);
        let usable = |bytes: u64| if traits.migrates { bytes } else { bytes.min(total_bytes) };
        // A child's budget may be raised later, so its tables are sized for the whole family's.
        let family_bytes = parents.map_or(budget_bytes, |it| it.memory.family_bytes);
        let mut tuning = self.tuning(driver, traits, (usable(budget_bytes), unit_bytes));
        let mut guests =
            if self.open_to_peers { Scope::enter(driver)?.driver().neighbours()?.peers } else { 0 };
        if let Some(parent) = parents.filter(|_| is_inside) {
            tuning =
                Tuning { page_bytes: parent.tuning.page_bytes, has_large_pages: false, ..tuning };
            guests = parent.memory.guests;
        }
        if let Some(parent) =
            parents.filter(|_| floor_bytes < budget_bytes && self.page_bytes.is_none())
        {
            // Pages pass only between pools that agree on their size.
            tuning.page_bytes = parent.tuning.page_bytes;
            tuning.has_large_pages &= parent.tuning.has_large_pages;
        }
        let has_same_pages = |parent: &Config| {
            page_bytes.is_some()
                && parent.tuning.page_bytes == tuning.page_bytes
                && !(self.has_own_kind_of_pages
                    || self.has_even_pages
                    || parent.memory.has_even_pages)
        };
        let config = Config {
            name: self.name.clone(),
            memory: Setup {
                traits,
                is_inside,
                family_bytes,
                usable_bytes: usable(family_bytes),
                release_threshold_bytes: self.release_threshold_bytes.unwrap_or(reserve_bytes),
                is_checked: self.checking != Checking::Off,
                page_bytes: tuning.page_bytes,
                largest_page_bytes: tuning.largest_page_bytes(),
                has_even_pages: self.has_even_pages,
                pages: self
                    .check_capacities(page_bytes.map_or(0, |it| usable(family_bytes) / it))?,
                blocks: self.blocks,
                guests,
            },
            share_unit_bytes,
            takes_leases: is_inside || parents.is_some_and(has_same_pages),
            // A budget says how much a pool may have. On the host, each use of a view costs page faults.
            has_ceiling: self.heuristics.has(Heuristic::Ceiling)
                && matches!(self.budget, Budget::Device)
                && !driver.capabilities().synchronous,
            tuning,
            capacities: Capacities { lanes: self.lanes, graphs: self.graphs },
            may_steal: self.take_from_lanes,
            checking: self.checking,
            is_host_visible: driver.capabilities().synchronous
                || (self.host_access && traits.is_host_memory),
            recorder: self.recorder.clone(),
            owner: Arc::downgrade(owner),
            has_event_handler: self.handlers.on_report.is_some(),
            labels: parents.map_or_else(Arc::default, |it| it.labels.clone()),
            capture_gate: self.capture_gate.clone(),
        };
        Ok((config, Sizes { unit_bytes, budget_bytes, floor_bytes, reserve_bytes }))
    }

    fn floor_bytes(&self, budget_bytes: u64, unit_bytes: u64) -> Result<u64, Error> {
        let bytes = self.floor_bytes.map_or(budget_bytes, |bytes| bytes - bytes % unit_bytes);
        if self.floor_bytes.is_some() && self.parent.is_none() {
            Err(Error::Invalid("only a child has a floor: start from `Pool::child`"))
        } else if self.fixed && bytes < budget_bytes {
            Err(Error::Invalid(
                "a child that is built with `fixed` has its whole budget, and no lower floor",
            ))
        } else {
            Ok(bytes)
        }
    }

    fn reserve_bytes(&self, budget_bytes: u64, unit_bytes: u64) -> Result<u64, Error> {
        if self.reserve_bytes > budget_bytes
            && !matches!(self.budget, Budget::Bytes(asked) if self.reserve_bytes <= asked)
        {
            return Err(Error::ReservationTooLarge {
                bytes: self.reserve_bytes,
                available_bytes: budget_bytes,
                limit: "the budget",
            });
        }
        let bytes = if self.fixed { budget_bytes } else { self.reserve_bytes.min(budget_bytes) };
        Ok(bytes.next_multiple_of(unit_bytes))
    }

    /// What the pool's memory is.
    fn traits(&self, driver: &D) -> Result<Traits, Error> {
        let given = self
            .parent
            .as_ref()
            .map(|parent| parent.config.memory.traits)
            .or(self.region.as_ref().map(|_| Traits::GIVEN));
        let fixed_bytes = if let (Budget::Bytes(bytes), true) = (self.budget, self.fixed) {
            Some(bytes)
        } else {
            None
        };
        backing::choose(driver, self.backing, given.map(|traits| traits.backing), fixed_bytes)
    }

    fn budget_bytes(
        &self,
        free_bytes: u64,
        total_bytes: u64,
        unit_bytes: u64,
    ) -> Result<u64, Error> {
        let budget_bytes = match self.budget {
            Budget::Device if self.fixed && self.region.is_none() => {
                return Err(Error::Invalid(
                    "a fixed pool needs `Builder::budget` or `Builder::budget_fraction`",
                ));
            }
            Budget::Device => total_bytes,
            Budget::Bytes(bytes) => bytes,
            Budget::Fraction(fraction) if (0.0..=1.0).contains(&fraction) => {
                free_bytes.min((total_bytes as f64 * fraction) as u64)
            }
            Budget::Fraction(_) => {
                return Err(Error::Invalid("the budget's fraction must lie between 0 and 1"));
            }
        };
        if budget_bytes < unit_bytes {
            return Err(Error::BudgetTooSmall { budget_bytes, min_bytes: unit_bytes });
        }
        Ok(budget_bytes.min(MAX_BYTES) / unit_bytes * unit_bytes)
    }

    /// The sizes that the policy works in, for a pool of `usable_bytes` whose smallest page is `unit_bytes`.
    fn tuning(&self, driver: &D, traits: Traits, (usable_bytes, unit_bytes): (u64, u64)) -> Tuning {
        let (is_host, step_bytes) = (
            driver.capabilities().synchronous,
            1 << (usable_bytes / 128).clamp(ALIGN, 2 * MIB).ilog2(),
        );
        let usual_bytes = match (self.fixed, is_host) {
            (true, _) => 32 * MIB,
            // The host's smallest page is far smaller than a GPU's, and a large pool would have too many.
            (false, true) => (usable_bytes / 1536).min(2 * MIB) / unit_bytes * unit_bytes,
            (false, false) => unit_bytes,
        };
        let page_bytes =
            self.page_bytes.unwrap_or(usual_bytes).clamp(1, MAX_BYTES).next_multiple_of(unit_bytes);
        // A freed block's large pages leave its lane, so lanes that may not share get none. In a checking
        // mode no block could come back from a shelf, since each needs its guard zones written.
        let has_large_pages = traits.supply == Supply::Pages
            && (self.page_bytes.is_none() && !self.fixed && !is_host)
            && (self.take_from_lanes && self.checking == Checking::Off);
        Tuning {
            step_bytes,
            page_bytes,
            has_large_pages,
            huge_bytes: self.huge_bytes,
            most_segment_bytes: match traits.is_host_memory && !traits.migrates {
                true => PINNED_SEGMENT_BYTES,
                false => u64::MAX,
            },
            heuristics: self.heuristics,
        }
    }

    /// Checks the capacities of a pool that may map so many of the smallest pages, and returns `pages`.
    fn check_capacities(&self, units: u64) -> Result<u32, Error> {
        let Self { blocks, lanes, graphs, .. } = *self;
        let pages = self.pages.unwrap_or(2 * units.min(1 << 20) as u32 + (1 << 16));
        if blocks.max(pages) > MAX_CAPACITY || lanes.max(graphs) > MAX_LANES_OR_GRAPHS {
            return Err(Error::Invalid(
                "`blocks` and `pages` may be at most 268,435,456, and `lanes` and `graphs` 65,536",
            ));
        }
        if blocks.min(lanes).min(pages) == 0 {
            return Err(Error::Invalid("`blocks`, `lanes` and `pages` must each be at least 1"));
        }
        Ok(pages)
    }
}
