//! Tensors, devices, streams, events and futures, and backends that are written in Python.

pub mod adapter;
pub mod blob;
pub mod device;
pub mod device_type;
pub mod event;
pub mod future;
pub mod stream;
pub mod tensor;
