//! Arenas, and the queues, store and tickets by which processes share them.

pub mod arena;
pub mod atomics;
pub mod file;
pub mod queue;
pub mod store;
pub mod ticket;
pub mod workers;
