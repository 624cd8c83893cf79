//! Memory that goes to no lane's heap: a child's lease, and a slab's chunk.

pub(super) mod chunks;
pub(super) mod leases;
