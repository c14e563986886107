//! The ports: HTTP, gRPC and metrics.

pub mod connection;
pub mod connection_table;
pub mod grpc;
pub mod http;
pub mod listener;
mod metrics;
pub mod ports;
pub mod tls;
