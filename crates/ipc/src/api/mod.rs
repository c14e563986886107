//! The types that programs use. The layers beneath know members and holds instead.

mod arena;
mod exclusive;
mod named;
mod queue;
mod spawn;
mod store;
mod usage;
mod value;
mod weak;

pub use arena::{Arena, default_arena};
pub use exclusive::Exclusive;
pub use store::{Lookup, Store};
pub use usage::{Stats, Usage};
pub use value::Value;
pub use weak::upgrade;
