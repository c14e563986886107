//! Python objects as messages and back.

pub mod decode;
pub mod encode;
pub mod record;
pub mod torch_storage;
