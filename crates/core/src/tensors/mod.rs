//! Tensors, and copies between them.

pub mod blob;
pub mod copy;
pub mod strided;
pub mod tensor;
pub mod transfer;
