//! Requests that go from one model to another: ensembles, and business logic scripting (BLS).

pub mod bls_server;
pub mod deadlock;
pub mod ensemble;
pub mod sequence_gate;
