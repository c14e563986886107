//! Queues, and when their senders and receivers wait.

mod deadlock;
mod fence;
mod pressure;
mod queue;
mod receive;
mod send;
mod wakers;

pub use deadlock::{Stall, note_reader};
pub use fence::{FenceState, drain_fences, drain_fences_at_exit, fence_state, signal_after};
pub use pressure::should_spill;
pub use queue::Queue;
pub use send::ROOM_TIMEOUT;
#[cfg(test)]
pub use wakers::WATCHERS;
