//! Flow control for streams. A sender may be one window ahead of its reader, who sends credit for
//! what it has taken. Both count in [`crate::Answer::cost`].

use std::future::poll_fn;
use std::mem;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;

/// A client that reads slowly sends credit this often, which shows that it has not stopped.
const CREDIT_INTERVAL: Duration = Duration::from_secs(1);

/// The sender's side: how far it is ahead of its reader.
pub struct CreditWindow {
    size: usize,
    ahead: AtomicUsize,
    sender: AtomicWaker,
}

impl CreditWindow {
    pub fn new(size: usize) -> Self {
        Self { size, ahead: AtomicUsize::new(0), sender: AtomicWaker::new() }
    }

    /// Call this before the response is sent, or its credit could come first.
    pub fn charge(&self, cost: usize) {
        self.ahead.fetch_add(cost, SeqCst);
    }

    pub fn credit(&self, cost: usize) {
        let _ = self.ahead.fetch_update(SeqCst, SeqCst, |ahead| Some(ahead.saturating_sub(cost)));
        self.sender.wake();
    }

    pub async fn room(&self) {
        poll_fn(|context| {
            self.sender.register(context.waker());
            if self.ahead.load(SeqCst) < self.size { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

/// The reader's side: what it has taken and not yet sent credit for.
pub struct CreditOwed {
    cost: usize,
    since: Instant,
}

impl CreditOwed {
    pub fn new(now: Instant) -> Self {
        Self { cost: 0, since: now }
    }

    /// Notes a response that was taken, and returns the credit to send if it is time to.
    pub fn add(&mut self, cost: usize, window: usize, now: Instant) -> Option<usize> {
        self.cost += cost;
        let is_due = self.cost >= window / 4 || now - self.since > CREDIT_INTERVAL;
        is_due.then(|| mem::replace(self, Self::new(now)).cost)
    }
}
