//! What all encodings share: requests, responses, tensors, failures, and JSON.

pub mod datatype;
pub mod extras;
pub mod failure;
pub mod json;
pub mod message;
pub mod tensor;

/// The most inputs, outputs, parameters or dimensions in one request. Each takes far more memory
/// decoded than encoded.
pub const MOST_ITEMS: usize = 4096;
