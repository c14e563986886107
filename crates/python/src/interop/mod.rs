//! Python values as our types and back: arguments, DLPack, buffers, NumPy, torch and CuPy.

pub mod arguments;
pub mod buffer;
pub mod contents;
pub mod cupy;
pub mod current_device;
pub mod dlpack;
pub mod dlpack_device;
pub mod framework;
pub mod ndarray;
pub mod protocols;
pub mod torch;
