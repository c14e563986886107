//! What Triton's clients and model repositories say, and what they expect back. No I/O.
//!
//! Each encoding turns its bytes into one [`Request`], and one [`Response`] into its bytes. Both
//! are generic over what holds a tensor's elements, so a request can be checked against a
//! [`Signature`] while its elements are still unread.
//!
//! Programs match on Triton's status codes and on the key phrases of its errors, so those are kept.
//!
//! | Layer | Job |
//! |---|---|
//! | `schema` | The protobuf messages |
//! | `types/` | What all encodings share: requests, responses, tensors, failures and JSON |
//! | `signature` | Which requests a model takes |
//! | `sequence` | Correlation ids and control inputs |
//! | `config/`, `encoding/` | `config.pbtxt`; HTTP, gRPC, OpenAI's API, and tensors in other forms |
//!
//! This crate is an implementation detail of the `tensorferry serve` command.

#![forbid(unsafe_code)]

pub mod config;
mod encoding;
pub mod schema;
pub mod sequence;
mod signature;
mod types;

pub use encoding::classification::classify;
pub use encoding::control;
pub use encoding::generate;
pub use encoding::grpc;
pub use encoding::http;
pub use encoding::openai;
pub use encoding::shared_memory;
pub use signature::{Port, Signature};
pub use types::datatype::DataType;
pub use types::extras::{Delivery, Extras, Span};
pub use types::failure::{Code, Failure, Result};
pub use types::message::{Origin, Parameter, Parameters, Request, Response, TraceContext};
pub use types::tensor::{Tensor, strings};
