//! Holding a message back until its sender's streams have written it.
//!
//! The fence is one word of the entry's record: the sender's id, until a callback on each busy
//! stream has run. No reader takes the entry before then unless the sender is dead, so the sender
//! may write that word without holding the entry. It needs nothing of a backend but callbacks, and
//! nothing on the receiver's device ever waits for a process that may die.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::AcqRel;
use std::sync::{Arc, Condvar, Mutex, Once};

use tensorferry_core::process::{PerProcess, at_exit, locked};
use tensorferry_core::{Error, Result, Stream, Wait};

use super::Queue;
use crate::layout::{Block, MemberId, Region};

// A member's id has 31 bits, and is never zero.
const PASSED: u32 = 0;
const FAILED: u32 = u32::MAX;
const WITHDRAWN: u32 = u32::MAX - 1;

/// What a reader finds of an entry's fence.
pub enum FenceState {
    Ready,
    Pending,
    /// The message is to be dropped, with this error for the reader, or with none if its sender
    /// was told.
    Failed(Option<Error>),
}

#[inline]
pub fn fence_state(region: &Region, entry: Block) -> FenceState {
    if entry.stamp.get() == PASSED { FenceState::Ready } else { examine(region, entry) }
}

#[cold]
fn examine(region: &Region, entry: Block) -> FenceState {
    let (table, sender) = (region.members(), MemberId(entry.stamp.get()));
    let lives = table.lives(sender);
    // Read again: the sender may have signalled, and then died.
    match entry.stamp.get() {
        PASSED => FenceState::Ready,
        WITHDRAWN => FenceState::Failed(None),
        FAILED => FenceState::Failed(Some(Error::Device(
            "a message is lost: its sender's device failed before it had written it".into(),
        ))),
        _ if lives => FenceState::Pending,
        _ => FenceState::Failed(Some(Error::PeerDied(
            "a message is lost: its sender died before its device had written it".into(),
        ))),
    }
}

#[derive(Default)]
struct Outstanding {
    count: Mutex<usize>,
    decreased: Condvar,
}

static OUTSTANDING: PerProcess<Outstanding> = PerProcess::new();

/// Signals when the last callback has let go of it.
struct Fence {
    queue: Queue,
    entry: u32,
    /// Streams that have not reported success.
    unconfirmed: AtomicUsize,
    is_withdrawn: Mutex<bool>,
}

impl Drop for Fence {
    fn drop(&mut self) {
        let outcome = match (*self.unconfirmed.get_mut(), *locked(&self.is_withdrawn)) {
            (0, _) => PASSED,
            (_, false) => FAILED,
            (_, true) => WITHDRAWN,
        };
        if let Ok(entry) = self.queue.member().region.block(self.entry) {
            entry.stamp.set(outcome);
        }
        // Messages behind this one may each have had a reader woken in vain.
        self.queue.announce_to_all();
        let outstanding = OUTSTANDING.get();
        *locked(&outstanding.count) -= 1;
        outstanding.decreased.notify_all();
    }
}

/// Clears an entry's fence, which has our id, once `streams` have finished their work. If this
/// fails, no reader gets the message.
pub fn signal_after(streams: &[Stream], queue: &Queue, entry: u32) -> Result<()> {
    *locked(&OUTSTANDING.get().count) += 1;
    let (queue, unconfirmed) = (queue.clone(), streams.len().into());
    let fence = Arc::new(Fence { queue, entry, unconfirmed, is_withdrawn: false.into() });
    let launched = streams.iter().try_for_each(|stream| {
        let fence = fence.clone();
        stream.launch_callback(move |outcome| {
            fence.unconfirmed.fetch_sub(outcome.is_ok().into(), AcqRel);
        })
    });
    launched.inspect_err(|_| *locked(&fence.is_withdrawn) = true)
}

/// Waits until every message that this process has sent is written.
pub fn drain_fences(wait: Wait) -> Result<()> {
    let Outstanding { count, decreased } = OUTSTANDING.get();
    while *locked(count) > 0 {
        let timeout =
            wait.next_sleep().ok_or(Error::Timeout("a device is still writing".into()))?;
        wait.sleep(|| {
            drop(decreased.wait_timeout_while(locked(count), timeout, |count| *count > 0))
        })?;
    }
    Ok(())
}

/// Has `exit` drain the fences.
pub fn drain_fences_at_exit() {
    static REGISTERED: Once = Once::new();
    extern "C" fn drain() {
        let _ = drain_fences(Wait::FOREVER);
    }
    REGISTERED.call_once(|| at_exit(drain));
}
