//! Requests and responses as HTTP and gRPC carry them.

pub mod classification;
pub mod control;
pub mod elements;
pub mod footprint;
pub mod generate;
pub mod grpc;
pub mod http;
pub mod openai;
pub mod shared_memory;
