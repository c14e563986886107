//! From a held block to a tensor's storage and back, on the host or a device.

mod convert;
mod loan;
mod pinning;
mod sharing;

pub use convert::{find_hold, hold_of, into_storage};
pub use loan::{borrow_storage, borrowed_loan, lend, lend_as, lent_flavor, offer_loan};
pub use pinning::pin_memory;
pub use sharing::{
    Flavor, Spill, VersionView, abandon, freeze_block, hold_behind_mapping, into_received,
    unwritten_hold,
};
