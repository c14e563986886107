//! Versions under keys.

mod init_guard;
mod version;

pub use init_guard::InitGuard;
pub use version::{VersionRef, find_version, publish_first, publish_next};
