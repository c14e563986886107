//! Reading a model's folder.

pub mod backend;
pub mod initial_state;
pub mod labels;
pub mod layout;
pub mod snapshot;
pub mod source;
pub mod tokenizer;
