//! Serves a Triton repository of Python models, each instance in a process of its own.
//!
//! No interpreter is in the request path. The server and its workers are members of one arena,
//! and talk through its public queues and those of a second, small one. Three rules hold throughout:
//!
//! - **Every request ends exactly once.** The scheduler, not a queue, knows what is in flight, and
//!   one thread a worker both relays its answers and mourns it.
//! - **Sharing never changes a result.** Bytes are used in place only by their sole holder.
//! - **Every buffer is bounded.** A client that reads slowly slows the `send` of its own request.
//!
//! | Modules | Job |
//! |---|---|
//! | `payload`, `wire`, `channel`, `vigil`, `link`, `questions` | What passes between server and worker, and the worker's end |
//! | `environment`, `process`, `supervisor` | Starting workers, and starting them again |
//! | `scheduler`, `stand_ins`, `model`, `call` | A request from its admission to its end |
//! | `memory`, `share` | Who may hold how much of the heap and of the arena |
//! | `regions`, `delivery` | Clients' shared memory, and classification |
//! | `calls`, `ensemble`, `lanes`, `relay` | From one model to the next |
//! | `instances`, `loading`, `warmup`, `control`, `repository` | From folders to models |
//! | `net`, `http`, `grpc`, `metrics` | The three ports |
//! | `tls`, `access` | Who may use them |
//! | `options`, `log`, `throttle`, `run` | The program |
//! | `embedded` | The same inside another program |
//!
//! This crate is an implementation detail of the `tensorferry serve` command.

#![forbid(unsafe_code)]

mod access;
mod call;
mod calls;
mod channel;
mod control;
mod delivery;
mod embedded;
mod ensemble;
mod environment;
mod grpc;
mod http;
mod instances;
mod lanes;
mod link;
mod loading;
mod log;
mod memory;
mod metrics;
mod model;
mod net;
mod options;
mod payload;
mod process;
mod questions;
mod regions;
mod relay;
mod repository;
mod run;
mod scheduler;
mod share;
mod stand_ins;
mod supervisor;
mod throttle;
mod tls;
mod vigil;
mod warmup;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use call::{Call, Event};
pub use calls::{Blocked, BlsClient, BlsRequest, Parents};
pub use embedded::Embedded;
#[doc(hidden)]
pub use grpc::read_grpc_body;
pub use link::Link;
pub use log::Level;
pub use options::Options;
pub use payload::{INLINE_BYTES, Payload, datatype_of, dtype_of, failure};
pub use run::run;
pub use wire::{Answer, Order, Progress, Reply};

/// A panic in one request must not fail all the others.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs work on `bytes` bytes from an async task, without holding up other tasks if they are many.
fn in_proportion<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes < 256 << 10 { work() } else { tokio::task::block_in_place(work) }
}
