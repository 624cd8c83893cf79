//! Where a pool's memory comes from, and how it moves between lanes and back to the driver.

pub mod budgets;
mod family;
pub mod host;
pub mod lanes;
mod pages;
mod resizing;
mod sleep;
mod switch;
pub mod views;
