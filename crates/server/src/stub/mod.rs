//! The worker's end of its connection to the server. It runs in the worker's process.

pub mod bls_client;
pub mod link;
mod parent;
mod requests;
