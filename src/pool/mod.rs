//! What a pool owns, and the one lock that guards most of it.
//!
//! [`Shared`] has the parts that any thread may use, and [`State`] has the parts under the lock. The
//! operations on a pool are in the later layers. Each starts from a [`Locked`] pool, and borrows only
//! the parts that it needs. Most need just the [`Holdings`]: the memory, and which lane has it.

mod backup;
mod children;
mod config;
mod handlers;
mod holdings;
mod lane_table;
mod locking;
mod origin;
mod shared;
mod sleep;

pub(crate) use self::backup::{Backup, Piece, Sum, leaves};
pub(crate) use self::children::{Child, Children, Rank};
pub(crate) use self::config::{Capacities, Config};
pub use self::handlers::{Event, Recall, Report};
pub(crate) use self::handlers::{Handlers, Owner};
pub(crate) use self::holdings::Holdings;
pub(crate) use self::lane_table::{LaneTable, Role};
pub(crate) use self::origin::{Origin, Share};
pub(crate) use self::shared::{
    Bookmark, Core, Handle, HeldBlock, Lane, Locked, Open, Shared, State,
};
pub(crate) use self::sleep::{Contents, Fate, Sleep};
