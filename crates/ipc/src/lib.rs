//! Shared memory that survives any of its users being killed: the arena, its channels and its store.
//!
//! | Layer | Job |
//! |---|---|
//! | `sys/` | Ordered stores, a lock that outlives its owner, signals, sockets and the clock |
//! | `layout/` | What is in the shared file, and checked access to it |
//! | `heap/` | All that happens under the arena's lock: allocating, linking, freeing, recovering |
//! | `member/` | This process's part in an arena: its slot, holds, mappings and threads |
//! | `storage/` | From a held block to a tensor's storage and back, on the host or a device |
//! | `message/` | What travels, what is copied, and how it is written and read |
//! | `join/` | Bringing another process in, by a ticket or by name |
//! | `channel/`, `store/` | Queues, topics and pipes; versions under keys |
//! | `api/` | `Arena`, `Store`, `Value`, and the methods that take or return them |
//!
//! A folder imports only from the rows above its own, and its `mod.rs` lists what it offers.
//!
//! The one idea is to record *who* holds a block, not how many do. A dead member's share can then
//! be undone exactly, and every count and free list is a cache that recovery rebuilds.
//! `docs/design.md` gives the whole argument.
//!
//! Locks are taken in this order: the list of members, an arena's lock, the table of loans,
//! the table of holds, the table of heap mappings. No driver is called under any of them.
//!
//! This crate is an implementation detail. Only what the `tensorferry` crate re-exports is stable.

mod api;
mod channel;
mod heap;
mod join;
mod layout;
mod member;
mod message;
mod storage;
mod store;
mod sys;
#[cfg(test)]
mod tests;

pub use api::{
    Arena, Connection, Exclusive, Lookup, Stats, Store, Subscription, Topic, Usage, Value,
    Waitable, default_arena, upgrade, wait,
};
pub use channel::{HalfPipe, Queue, ROOM_TIMEOUT, Source, drain_fences, select};
pub use join::{RedeemedTicket, Ticket, run_keeper, set_keeper_command};
pub use layout::Sharing;
pub use member::{can_share, end_loans};
pub use message::{Copying, MessageBuilder, Reader, Token};
pub use storage::{Flavor, Spill, abandon, lend, lend_as, lent_flavor, pin_memory};
pub use store::{InitGuard, VersionRef};
