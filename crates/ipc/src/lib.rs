//! Shared memory that survives any of its users being killed: the arena, its queues and its store.
//!
//! The one idea is to record *who* holds a block, not how many do. A dead member's share can then
//! be undone exactly, and every count and free list is a cache that recovery rebuilds.
//! `docs/design.md` gives the whole argument. From the bottom up:
//!
//! | Modules | Job |
//! |---|---|
//! | `word`, `futex`, `lock`, `signal` | Ordered stores, a lock that outlives its owner, wake-ups |
//! | `descriptor`, `courier`, `shelf` | Descriptors that outlive whoever opened them |
//! | `schema`, `region`, `block` | What is in the shared file, and checked access to it |
//! | `liveness`, `roster` | Who is a member, and who is dead |
//! | `free_list`, `heap`, `segments`, `rebuild`, `ledger`, `directory` | All that happens under the lock |
//! | `member`, `hold`, `reserve`, `shortage`, `upkeep` | This process's part in an arena |
//! | `window`, `sharing`, `pressure` | Whose a write is, and keeping room for everybody |
//! | `identity`, `growth`, `mapping`, `fence`, `loan`, `pinning` | The same for its devices |
//! | `fork`, `ticket`, `command` | Bringing children in |
//! | `address`, `door`, `meeting`, `linger` | Bringing in whoever knows the name |
//! | `message`, `value`, `placement`, `squeeze`, `cargo`, `files`, `entry` | What travels, and what is copied |
//! | `edition`, `claim` | Writing and reading what is under a key |
//! | `arena`, `queue`, `receipt`, `store`, `survey` | The public face |
//!
//! Locks are taken in this order: the list of members, an arena's lock, the table of loans,
//! the table of holds, the table of windows. No driver is called under any of them.
//!
//! This crate is an implementation detail. Only what the `tensorferry` crate re-exports is stable.

mod address;
mod arena;
mod block;
mod cargo;
mod claim;
mod command;
mod courier;
mod deadlock;
mod descriptor;
mod directory;
mod door;
mod edition;
mod entry;
mod exclusive;
mod fence;
mod files;
mod fork;
mod free_list;
mod futex;
mod growth;
mod heap;
mod hold;
mod identity;
mod ledger;
mod limit;
mod linger;
mod liveness;
mod loan;
mod lock;
mod mapping;
mod meeting;
mod member;
mod message;
mod pinning;
mod placement;
mod pressure;
mod queue;
mod rebuild;
mod receipt;
mod region;
mod reserve;
mod roster;
mod schema;
mod segments;
mod sharing;
mod shelf;
mod shortage;
mod signal;
mod squeeze;
mod store;
mod survey;
#[cfg(test)]
mod tests;
mod ticket;
mod upkeep;
mod usage;
mod value;
mod weak;
mod window;
mod word;

pub use arena::{Arena, Stats, default_arena};
pub use claim::InitGuard;
pub use edition::VersionRef;
pub use exclusive::Exclusive;
pub use fence::drain_fences;
pub use growth::can_share;
pub use linger::{run_keeper, set_keeper_command};
pub use loan::{end_loans, lend, lend_as, lent_flavor};
pub use message::{Flavor, MessageBuilder, Reader, Token};
pub use pinning::pin_memory;
pub use placement::Copying;
pub use queue::Queue;
pub use sharing::{Sharing, Spill, abandon};
pub use store::{Lookup, Store};
pub use survey::Usage;
pub use ticket::{RedeemedTicket, Ticket};
pub use value::Value;
pub use weak::upgrade;
