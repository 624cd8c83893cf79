//! The public types.

mod buffer;
mod builder;
mod ending;
mod family;
mod graph;
mod lane;
mod pool;
mod region;
mod retry;
pub mod slab;
mod sleep;

pub use self::buffer::{
    Buffer, Growable, HostBuffer, Imported, IpcHandle, KernelArg, Launch, Plain, RawBuffer,
    SharedBuffer, View, ViewMut,
};
pub use self::builder::Builder;
pub use self::family::WeakPool;
pub use self::graph::Graph;
pub use self::lane::Lane;
pub use self::pool::Pool;
pub use self::sleep::Waking;
