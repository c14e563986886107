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
//! | `payload`, `wire`, `channel`, `spin`, `link`, `questions` | What passes between server and worker, and the worker's end |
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

mod base;
mod embedded;
mod frontend;
mod lifecycle;
mod model;
mod pipeline;
mod process;
mod run;
mod scheduler;
mod shm;
mod stats;
mod stub;
mod wire;

pub use base::log::Level;
pub use base::options::Options;
pub use embedded::Embedded;
#[doc(hidden)]
pub use frontend::grpc::read_grpc_body;
pub use model::call::{Call, Event};
pub use run::run;
pub use stub::bls_client::{Blocked, BlsClient, Parents};
pub use stub::link::Link;
pub use wire::bls::BlsRequest;
pub use wire::messages::{Answer, Order, Progress, Reply};
pub use wire::payload::{INLINE_BYTES, Payload, datatype_of, dtype_of, failure};
