//! Queues, topics and pipes, and when their senders and receivers wait.

mod deadlock;
mod fence;
mod pipe;
mod pressure;
mod queue;
mod receive;
mod reuse;
mod select;
mod send;
mod topic;
mod wakers;

pub use deadlock::{Stall, note_reader};
pub use fence::{FenceState, drain_fences, drain_fences_at_exit, fence_state, signal_after};
pub use pipe::HalfPipe;
pub use pressure::should_spill;
pub use queue::Queue;
pub use reuse::{Reuse, SentBlocks};
pub use select::{Source, select};
pub use send::ROOM_TIMEOUT;
#[cfg(test)]
pub use wakers::WATCHERS;
