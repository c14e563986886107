pub mod deadlock;
pub mod fence;
pub mod get_future;
pub mod pressure;
pub mod queue;
