pub mod arena;
pub mod command;
pub mod exclusive;
pub mod host_usage;
pub mod store;
pub mod usage;
pub mod value;
pub mod weak;
