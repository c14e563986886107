//! This process's part in an arena: its slot, the blocks that it holds, its mappings and threads.

mod files;
mod fork;
mod growth;
mod heap_mapping;
mod hold;
mod janitor;
mod listener;
mod loans;
mod pinned;
mod reserve;
mod segment_mapping;
mod shortage;
mod state;
mod tenant;

pub use fork::install_fork_handlers;
pub use growth::can_share;
pub use heap_mapping::{HeapMapping, HeapMappings};
pub use hold::{Hold, Holds};
pub use janitor::settle_devices;
pub use listener::{Acceptor, Answer, Listener};
pub use loans::{BorrowKey, Loans, end_loans, end_loans_at_exit};
pub use pinned::Pinned;
pub use reserve::{LARGE, Reservation};
pub use shortage::{Shortage, stored_blocks};
pub use state::{Member, Members};
