//! Shared memory that survives any of its users being killed: the arena, its queues and its store.
//!
//! The one idea is to record *who* holds a block, not how many do. A dead member's share can then
//! be undone exactly, and every count and free list is a cache that recovery rebuilds.
//! `docs/design.md` gives the whole argument. From the bottom up:
//!
//! | Modules | Job |
//! |---|---|
//! | `word`, `futex`, `lock`, `signal` | Ordered stores, a lock that outlives its owner, wake-ups |
//! | `descriptor`, `courier`, `descriptor store` | Descriptors that outlive whoever opened them |
//! | `schema`, `region`, `block` | What is in the shared file, and checked access to it |
//! | `liveness`, `table` | Who is a member, and who is dead |
//! | `free_list`, `heap`, `segments`, `rebuild`, `guard`, `directory` | All that happens under the lock |
//! | `member`, `hold`, `reserve`, `shortage`, `upkeep` | This process's part in an arena |
//! | `window`, `sharing`, `pressure` | Whose a write is, and keeping room for everybody |
//! | `identity`, `growth`, `mapping`, `fence`, `loan`, `pinning` | The same for its devices |
//! | `fork`, `ticket`, `command` | Bringing children in |
//! | `address`, `door`, `meeting`, `linger` | Bringing in whoever knows the name |
//! | `message`, `value`, `placement`, `repitch`, `copies`, `files`, `entry` | What travels, and what is copied |
//! | `revision`, `claim` | Writing and reading what is under a key |
//! | `arena`, `queue`, `receipt`, `store`, `survey` | The public face |
//!
//! Locks are taken in this order: the list of members, an arena's lock, the table of loans,
//! the table of holds, the table of windows. No driver is called under any of them.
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

pub use api::arena::{Arena, Stats, default_arena};
pub use api::exclusive::Exclusive;
pub use api::store::{Lookup, Store};
pub use api::usage::Usage;
pub use api::value::Value;
pub use api::weak::upgrade;
pub use channel::fence::drain_fences;
pub use channel::queue::Queue;
pub use join::keeper::{run_keeper, set_keeper_command};
pub use join::ticket::{RedeemedTicket, Ticket};
pub use member::growth::can_share;
pub use message::builder::{Flavor, MessageBuilder, Reader, Token};
pub use message::placement::Copying;
pub use storage::loan::{end_loans, lend, lend_as, lent_flavor};
pub use storage::pinning::pin_memory;
pub use storage::sharing::{Sharing, Spill, abandon};
pub use store::init_guard::InitGuard;
pub use store::version::VersionRef;
