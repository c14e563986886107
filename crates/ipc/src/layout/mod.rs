//! What is in an arena's file, and checked access to it.

mod block;
mod fd_store;
mod identity;
mod limit;
mod lookup;
mod member_table;
mod region;
mod schema;

pub use block::{Block, Kind, QUARANTINE, Sharing};
pub use fd_store::FdStore;
pub use identity::Identity;
pub use limit::{PageBudget, default_limit};
pub use member_table::{MemberId, MemberTable, OVERFLOW_SLOT, Role};
pub use region::{ADDRESSES_PER_BYTE, ALIGNMENT, Region, check_layout, check_limit, page_size};
pub use schema::{
    BUCKETS, CLASSES, FreeLists, HOLDER_WORDS, Header, LAYOUT_VERSION, POOLS, Pool, QueueState,
    ReadMostly, Record, SEGMENT_SHIFT, SEGMENTS, SLOTS, Segment, Slot,
};
