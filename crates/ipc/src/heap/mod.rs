//! All that happens under the arena's locks. Nothing here copies a payload, calls a driver or
//! blocks.

mod allocate;
mod collect;
mod directory;
mod extents;
mod files;
mod free_list;
mod guard;
mod queue;
mod rebuild;
mod retention;
mod segments;
mod topic;

pub use allocate::{Allocated, PoolId, Request};
pub use directory::{Key, Label, Listed, Space};
pub use extents::Heap;
pub use files::file_tag;
pub use free_list::FreeList;
pub use guard::{ArenaGuard, QueueGuard};
pub use queue::home_of;
pub use rebuild::rebuild;
pub use retention::IDLE_AFTER;
pub use topic::{NUMBER_LEN, subscriptions};
