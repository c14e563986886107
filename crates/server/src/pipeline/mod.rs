//! Requests that go from one model to another: ensembles, and business logic scripting (BLS).

pub mod bls_server;
pub mod deadlock;
pub mod ensemble;
mod ensemble_run;
pub mod sequence_gate;

pub use self::bls_server::BlsServer;
pub use self::deadlock::DeadlockDetector;
pub use self::ensemble::Ensemble;
pub use self::sequence_gate::SequenceGate;
