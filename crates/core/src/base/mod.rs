//! Errors, element types, layouts, waits, and what belongs to one process.

pub mod dtype;
pub mod error;
pub mod layout;
pub mod parallel;
pub mod process;
pub mod wait;
