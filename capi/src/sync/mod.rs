//! What the table needs of the platform. With `--cfg loom` it comes from loom, so that the models
//! run the table that ships.

#[cfg(loom)]
mod modelled;
#[cfg(not(loom))]
mod native;

#[cfg(loom)]
pub(crate) use modelled::*;
#[cfg(not(loom))]
pub(crate) use native::*;
