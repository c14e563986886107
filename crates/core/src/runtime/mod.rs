//! Devices, their streams and their memory. A device owns its streams and its allocator, and each
//! of those knows its device, so these modules are one layer.

pub mod allocator;
pub mod current;
pub mod deferred;
pub mod device;
pub mod event;
pub mod registry;
pub mod storage;
pub mod stream;
pub mod worker;
