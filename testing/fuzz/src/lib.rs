//! What must hold for any bytes that we parse ourselves.
//!
//! `cargo test` tries seeded mutations of each target's seeds, and `make fuzz` lets libFuzzer
//! choose them. Besides its own properties, no target may panic, or allocate by what its input
//! claims.

mod allocator;
mod config;
mod grpc;
mod http;
mod ticket;

use tensorferry_protocol::{Code, Result};

/// One parser and its properties.
pub struct Target {
    /// Its name for `make fuzz ONLY=...`.
    pub name: &'static str,
    /// Inputs that it accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics if a property fails, and returns whether the input was accepted.
    check: fn(&[u8]) -> bool,
    /// The most bytes of the heap for each byte of input.
    growth: usize,
}

/// Every target.
pub const TARGETS: [Target; 7] = [
    http::JSON,
    http::INFER,
    http::GENERATE,
    grpc::FRAMING,
    grpc::MESSAGE,
    config::CONFIG,
    ticket::TICKET,
];

/// The heap that any input may take, which covers what is built on first use.
const BASE_BYTES: usize = 2 << 20;

impl Target {
    /// Panics if a property fails, and returns whether the input was accepted.
    pub fn run(&self, input: &[u8]) -> bool {
        let (accepted, peak) = allocator::measure_peak(|| (self.check)(input));
        let most = BASE_BYTES + self.growth * input.len();
        assert!(peak <= most, "{} bytes of input took {peak} of the heap", input.len());
        accepted
    }
}

/// A request is only ever refused as the client's fault.
fn is_accepted<T>(outcome: Result<T>) -> bool {
    outcome.inspect_err(|failure| assert_eq!(failure.code, Code::InvalidArgument)).is_ok()
}

fn owned(seeds: &[&str]) -> Vec<Vec<u8>> {
    seeds.iter().map(|&seed| seed.into()).collect()
}
