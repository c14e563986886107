//! The ports: HTTP, gRPC and metrics.

mod access_log;
pub mod connection;
pub mod connection_table;
pub mod grpc;
mod headers;
pub mod http;
pub mod listener;
mod metrics;
pub mod ports;
pub mod tls;
mod upload;
