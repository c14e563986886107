//! Errors, hooks into the Python package, and calling or blocking with the GIL.

pub mod attach;
pub mod blocking;
pub mod errors;
pub mod lazy;
