//! What a kind of device implements, and the host's implementation.

pub mod backend;
pub mod host;
