//! What runs in a model's worker process.

pub mod bls_call;
pub mod link;
pub mod responder;
