//! What every layer uses: options, the log, memory budgets, the clock and the shutdown.

pub mod access;
pub mod inline_task;
pub mod log;
pub mod memory;
pub mod options;
pub mod sync;
pub mod throttle;
