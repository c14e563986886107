//! Reading a model's folder.

pub mod labels;
pub mod layout;
pub mod snapshot;
pub mod source;
