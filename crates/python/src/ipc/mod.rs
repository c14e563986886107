//! Arenas, and the channels, store and tickets by which processes share them.

pub mod arena;
pub mod atomics;
pub mod file;
pub mod pipe;
pub mod queue;
pub mod store;
pub mod ticket;
pub mod topic;
pub mod workers;
