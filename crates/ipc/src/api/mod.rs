//! The types that programs use. The layers beneath know members and holds instead.

mod arena;
mod exclusive;
mod keyed;
mod named;
mod pipe;
mod queue;
mod spawn;
mod store;
mod topic;
mod usage;
mod value;
mod wait;
mod weak;

pub use arena::{Arena, default_arena};
pub use exclusive::Exclusive;
pub use pipe::Connection;
pub use store::{Lookup, Store};
pub use topic::{Subscription, Topic};
pub use usage::{Stats, Usage};
pub use value::Value;
pub use wait::{Waitable, wait};
pub use weak::upgrade;
