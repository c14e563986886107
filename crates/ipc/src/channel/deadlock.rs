//! Noticing that a sender waits for room which nobody will make.
//!
//! A program may put all its tasks before it gets any result, as `multiprocessing` allows. Once
//! those fill the arena, it waits for its workers and they wait for it.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::process::getpid;
use rustix::thread::gettid;
use tensorferry_core::Result;

use super::Queue;
use crate::sys::now;

/// A sender counts as stalled once its queue has not been read for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(3);

/// A stalled sender renews its mark after each sleep. An older mark is of a wait that has ended.
const STALL_MARK_LIFETIME: Duration = Duration::from_millis(500);

/// The threads of this process that have ever received a message.
static READERS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_READER: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub fn note_reader() {
    if !IS_READER.replace(true) {
        READERS.fetch_add(1, Relaxed);
    }
}

/// Whether no other thread is likely to read a queue while this one waits.
fn is_the_only_reader() -> bool {
    gettid() == getpid() && READERS.load(Relaxed) == usize::from(IS_READER.get())
}

/// One sender's wait for room: the queue's oldest entry, and since when it has been that.
#[derive(Default)]
pub struct Stall(Option<(u32, Instant)>);

impl Stall {
    /// Whether every process that has the queue is itself stalled. It is always false for a named
    /// arena, which a new reader may join at any time.
    #[cold]
    pub fn is_deadlock(&mut self, queue: &Queue) -> Result<bool> {
        let (member, head) = (queue.member(), queue.state().head.get());
        self.0.take_if(|(oldest, _)| *oldest != head);
        let (_, since) = *self.0.get_or_insert_with(|| (head, Instant::now()));
        let (Some(ours), None) = (member.slot(), member.listener.get()) else {
            return Ok(false);
        };
        if since.elapsed() < STALL_TIMEOUT || !is_the_only_reader() {
            return Ok(false);
        }
        let (slots, now) = (&member.region.header().slots, now());
        slots[ours].stalled_at.set(now.as_millis() as u64);
        let is_stalled = |slot: usize| {
            now.abs_diff(Duration::from_millis(slots[slot].stalled_at.get())) < STALL_MARK_LIFETIME
        };
        let block = queue.hold().block()?;
        Ok(block.queued.get() == 0 && block.holders().all(is_stalled))
    }
}
