//! From a `cupool_config` to a pool's builder.

use std::ffi::CStr;

use cupool::{ALIGN, Backing, Builder, Cuda, Driver, Pool};

use crate::ffi::*;
use crate::{Capacities, Error, Result};

/// A [`Config`] that has been checked, and that owns its name.
#[derive(Clone, Debug)]
pub struct Settings {
    name: Option<String>,
    /// The GPU's ordinal, or `None` for ordinary host memory.
    pub device: Option<usize>,
    /// The kind of memory, unless the pool may choose.
    pub backing: Option<Backing>,
    /// The most that the pool may hold.
    pub budget: Budget,
    /// What it takes at creation.
    pub initial_bytes: u64,
    /// Whether `CUPOOL_CANNOT_GROW` is set.
    pub is_fixed: bool,
    pub(crate) is_shareable: bool,
    /// Whether `CUPOOL_CANNOT_STEAL` is clear.
    pub may_steal: bool,
    /// The capacities, with defaults in place of zeros.
    pub capacities: Capacities,
}

/// The most that a pool may hold.
#[derive(Clone, Copy, Debug)]
pub enum Budget {
    /// All of the device.
    Device,
    /// So many bytes.
    Bytes(u64),
    /// This share of the device.
    Fraction(f64),
}

impl Settings {
    /// Checks a config without touching the GPU.
    ///
    /// # Safety
    /// `config.name` is null or a string.
    pub unsafe fn read(config: &Config) -> Result<Self> {
        if config.flags & !(CUPOOL_CANNOT_GROW | CUPOOL_CANNOT_STEAL | CUPOOL_SHAREABLE) != 0 {
            return Err(Error::Invalid("`flags` has a bit that this version does not know"));
        }
        let is_shareable = config.flags & CUPOOL_SHAREABLE != 0;
        let backing = match config.memory {
            CUPOOL_MEMORY_DEVICE if is_shareable => Some(Backing::Virtual),
            _ if is_shareable => {
                return Err(Error::Invalid("CUPOOL_SHAREABLE needs CUPOOL_MEMORY_DEVICE"));
            }
            CUPOOL_MEMORY_DEVICE | CUPOOL_MEMORY_HOST => None,
            CUPOOL_MEMORY_DEVICE_PLAIN => Some(Backing::Plain),
            CUPOOL_MEMORY_MANAGED => Some(Backing::Managed),
            CUPOOL_MEMORY_PINNED => Some(Backing::Pinned),
            _ => return Err(Error::Invalid("`memory` is not one of CUPOOL_MEMORY_*")),
        };
        let device = (config.memory != CUPOOL_MEMORY_HOST).then(|| usize::try_from(config.device));
        let device = device.transpose().map_err(|_| Error::Invalid("`device` is negative"))?;
        let (initial_bytes, is_fixed) =
            (config.initial_bytes as u64, config.flags & CUPOOL_CANNOT_GROW != 0);
        let budget = match (config.budget_bytes, config.budget_fraction) {
            (0, 0.0) if is_fixed && initial_bytes == 0 => {
                return Err(Error::Invalid("CUPOOL_CANNOT_GROW needs `initial_bytes` or a budget"));
            }
            (0, 0.0) if !is_fixed => Budget::Device,
            (0, 0.0) => Budget::Bytes(initial_bytes),
            (0, fraction) => Budget::Fraction(fraction),
            (bytes, 0.0) => Budget::Bytes(bytes as u64),
            _ => return Err(Error::Invalid("set `budget_bytes` or `budget_fraction`, not both")),
        };
        // SAFETY: the caller's promise.
        let name = (!config.name.is_null()).then(|| unsafe { CStr::from_ptr(config.name) });
        let (defaults, or) =
            (Capacities::default(), |set, default| if set == 0 { default } else { set });
        Ok(Self {
            name: name.map(|name| name.to_string_lossy().into_owned()),
            device,
            backing,
            budget,
            initial_bytes,
            is_fixed,
            is_shareable,
            may_steal: config.flags & CUPOOL_CANNOT_STEAL == 0,
            capacities: Capacities {
                allocations: or(config.max_allocations, defaults.allocations),
                streams: or(config.max_streams, defaults.streams),
                graphs: or(config.max_graphs, defaults.graphs),
            },
        })
    }

    /// Opens its GPU, if it names one.
    pub fn open_device(&self) -> Result<Option<Cuda>> {
        self.device.map(open_device).transpose()
    }

    /// A builder with all the settings but the capacities and `CUPOOL_SHAREABLE`. The callers hold bare
    /// addresses, and turn on peer access by themselves, so the memory is open to every peer.
    pub fn builder<D: Driver>(&self, driver: D) -> Builder<D> {
        let capabilities = driver.capabilities();
        let mut builder = Pool::builder(driver).open_to_peers(true);
        builder = match self.budget {
            Budget::Device => builder,
            Budget::Fraction(fraction) => builder.budget_fraction(fraction),
            Budget::Bytes(bytes) if !self.is_fixed => builder.budget(bytes),
            // A fixed pool holds all that was asked for. It moves no pages, so unless it must share
            // them, one segment serves, and can be of any size.
            Budget::Bytes(bytes) => {
                let page_bytes = capabilities.page_bytes.unwrap_or(ALIGN);
                let needs_pages = capabilities.synchronous || self.is_shareable;
                let unit_bytes = if needs_pages { page_bytes } else { ALIGN };
                let bytes = bytes.checked_next_multiple_of(unit_bytes).unwrap_or(bytes);
                if !bytes.is_multiple_of(page_bytes) && !needs_pages {
                    builder = builder.backing(Backing::Plain);
                }
                builder.budget(bytes)
            }
        };
        if self.is_fixed {
            builder = builder.fixed();
        }
        builder = self.name.iter().fold(builder, |builder, name| builder.name(name));
        builder = self.backing.into_iter().fold(builder, Builder::backing);
        builder.reserve(self.initial_bytes).take_from_lanes(self.may_steal)
    }
}

/// Opens a GPU's primary context. cudarc makes a context current as it opens it, which would change
/// the caller's current device, so a short-lived thread does the opening.
pub fn open_device(ordinal: usize) -> Result<Cuda> {
    let opener = std::thread::Builder::new().spawn(move || Cuda::new(&cupool::context(ordinal)?));
    Ok(opener.map_err(|_| Error::NoHostMemory)?.join().map_err(|_| Error::Panicked)??)
}
