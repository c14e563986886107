//! Serves a Triton model repository, each instance in a process of its own.
//!
//! Each layer imports only from the rows above its own.
//!
//! | Layer | Job |
//! |---|---|
//! | `base/` | What `Shared` holds: options, log, traces, cache, memory budgets, clock, shutdown |
//! | `wire/` | The messages between the server and a worker, and the channels that carry them |
//! | `stub/`, `process/`, `shm`, `stats/` | The worker's end, its process, shared memory, counters |
//! | `scheduler/` | Which worker gets which requests, and when |
//! | `model/` | A loaded `Model`, a `Call` to it, and the `Repository` that lists them |
//! | `pipeline/` | Ensembles, and calls from one model to another |
//! | `lifecycle/` | The `ModelManager`, which loads, restarts and unloads |
//! | `service` | The `Service`, which is all that a front end sees |
//! | `frontend/` | The HTTP, gRPC and metrics ports, with OpenAI's routes |
//! | `run` | The server from start to end |
//! | `embedded`, `check` | The server inside another program; a load that runs no model's code |
//!
//! A front end asks the `Service` for a `Model` and starts a `Call`. The model's `Executor` gives
//! the request to its `Scheduler`, or runs it through the steps of an ensemble. The worker's
//! answers come back through its supervisor's thread. Workers reach upward only through the `Host`
//! trait.
//!
//! No interpreter is in the request path. The server and its workers are members of one arena,
//! and talk through its public queues and those of a second, small one. Three rules hold
//! throughout:
//!
//! - **Every request ends exactly once.** The scheduler, not a queue, knows what is in flight, and
//!   one thread for each worker both forwards its replies and handles its exit.
//! - **Sharing never changes a result.** Bytes are used in place only by their sole holder.
//! - **Every buffer is bounded.** A client that reads slowly slows the `send` of its own request.
//!
//! This crate is an implementation detail of the `tensorferry serve` command.

#![forbid(unsafe_code)]

mod base;
mod check;
mod embedded;
mod frontend;
mod lifecycle;
mod model;
mod pipeline;
mod process;
mod run;
mod scheduler;
mod service;
mod shm;
mod stats;
mod stub;
#[cfg(test)]
mod tests;
mod wire;

pub use base::{Level, Options};
pub use check::{Verdict, check_models};
pub use embedded::{Embedded, ModelHandle};
#[doc(hidden)]
pub use frontend::grpc::read_grpc_body;
pub use model::Call;
pub use run::run;
pub use scheduler::Event;
pub use stub::bls_client::{Blocked, BlsClient, Parents};
pub use stub::link::Link;
pub use wire::bls::BlsRequest;
pub use wire::hooks::Hook;
pub use wire::messages::{Answer, Order, Progress, Reply};
pub use wire::payload::{INLINE_BYTES, Payload, datatype_of, dtype_of, failure};
