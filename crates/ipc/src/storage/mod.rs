pub mod loan;
pub mod pinning;
pub mod sharing;
