//! What passes between the server and a worker. Both ends are built from these files.

pub mod bls;
pub mod channel;
pub mod lazy_input;
pub mod messages;
pub mod payload;
pub mod spin_wait;
