//! Requests that make no progress: their model has fallen silent, or their client has stopped
//! reading while others wait for the same instance.
//!
//! Time in which a model waits for a client never counts against the model.

use std::mem;
use std::time::{Duration, Instant};

use super::worker::Worker;
use crate::base::Options;

/// How long others wait for a client that takes nothing.
const BLOCKING_TIMEOUT: Duration = Duration::from_secs(10);

/// The time since the first call that found `since` clear.
fn elapsed(since: &mut Option<Instant>, now: Instant) -> Duration {
    now - *since.get_or_insert(now)
}

impl Worker {
    /// Returns for how long the worker has been silent in a call of `execute`, and the requests
    /// that must end, each with the cause. `has_backlog` is whether any wait to be begun.
    pub fn find_stalls(
        &mut self,
        options: &Options,
        has_backlog: bool,
        now: Instant,
    ) -> (Duration, Vec<(u64, String)>) {
        let (window, current) =
            (options.stream_buffer_size, self.current.as_ref().map(|it| it.number));
        let mut stalled = Vec::new();

        // A plain `execute` blocks at one window, and the event loop of an async one at two.
        let in_current = self.open.values().filter(|it| Some(it.batch) == current).count();
        let is_loop_wanted = self.open.len() > 1 && self.quiet_since.is_some();
        let mut is_loop_blocked = false;
        for (&request, open) in &mut self.open {
            let blocks_call = open.unread >= window && Some(open.batch) == current;
            let blocks_loop = open.unread >= 2 * window && is_loop_wanted;
            is_loop_blocked |= blocks_loop;
            if !(blocks_loop || blocks_call && (has_backlog || in_current > 1)) {
                open.blocking_since = None;
            } else if elapsed(&mut open.blocking_since, now) > BLOCKING_TIMEOUT {
                let cause =
                    format!("its client took nothing for {BLOCKING_TIMEOUT:?} while others waited");
                stalled.push((request, cause));
            }
        }

        for open in self.open.values_mut() {
            if mem::take(&mut open.has_moved) || is_loop_blocked || open.unread >= window {
                open.quiet_since = None;
                let batch = self.current.as_mut().filter(|it| it.number == open.batch);
                if let Some(batch) = batch.or(self.detached.get_mut(&open.batch)) {
                    batch.quiet_since = None;
                }
            }
        }
        // One silent coroutine among others that answer is no reason to replace the worker.
        let coroutines = self.detached.values_mut().map(|it| elapsed(&mut it.quiet_since, now));
        let coroutines =
            coroutines.max().unwrap_or_default().min(elapsed(&mut self.quiet_since, now));
        let call = self.current.as_mut().map(|it| elapsed(&mut it.quiet_since, now));
        let silence = call.unwrap_or_default().max(coroutines);

        let (limit, first_unbegun) = (options.execute_timeout(), self.first_unbegun());
        for (&request, open) in self.open.iter_mut().filter(|it| it.1.batch < first_unbegun) {
            let quiet = elapsed(&mut open.quiet_since, now);
            // A request of the running call may only be waiting for its turn in the batch.
            if let Some(limit) = limit.filter(|&limit| quiet > limit && silence <= limit)
                && Some(open.batch) != current
            {
                let cause = format!(
                    "execute timed out after {limit:?} with no response (--execute-timeout-secs)"
                );
                stalled.push((request, cause));
            }
        }
        (silence, stalled)
    }
}
