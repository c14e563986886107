//! Waking the futures of `get_async`, which receives without blocking a thread.
//!
//! A message is taken only inside `poll`, which returns it. A future that is dropped therefore has
//! nothing to lose. One thread for each queue sleeps on it and wakes the futures.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::task::Waker;
use std::{mem, ptr};

use tensorferry_core::process::{PerProcess, locked, spawn_quiet};
use tensorferry_core::{Error, Result, Wait};

use super::Queue;

/// The wakers of each queue that has a thread. A forked child has none of those threads, and one
/// of them may have had the lock, so it starts afresh.
#[derive(Default)]
pub struct Watchers {
    pub wakers: Mutex<Wakers>,
    wanted: Condvar,
}

type Wakers = BTreeMap<usize, Vec<Weak<Waker>>>;

pub static WATCHERS: PerProcess<Watchers> = PerProcess::new();

impl Queue {
    fn key(&self) -> usize {
        ptr::from_ref(self.state()) as usize
    }

    /// Wakes `waker` once there is a message, unless it has been dropped by then.
    pub(crate) fn wake_on_message(&self, waker: &Arc<Waker>) -> Result<()> {
        let mut wakers = locked(&WATCHERS.get().wakers);
        if !wakers.contains_key(&self.key()) {
            let queue = self.clone();
            spawn_quiet(move || queue.wake_futures()).map_err(Error::os("start a thread"))?;
        }
        wakers.entry(self.key()).or_default().push(Arc::downgrade(waker));
        WATCHERS.get().wanted.notify_all();
        Ok(())
    }

    fn wake_futures(&self) {
        let Watchers { wakers, wanted } = WATCHERS.get();
        let is_idle = |wakers: &mut Wakers| {
            let ours = wakers.entry(self.key()).or_default();
            ours.retain(|waker| waker.strong_count() > 0);
            ours.is_empty()
        };
        loop {
            drop(wanted.wait_timeout_while(locked(wakers), Wait::MAX_SLEEP, is_idle));
            let mut guard = locked(wakers);
            if is_idle(&mut guard) {
                guard.remove(&self.key());
                return;
            }
            drop(guard);
            if !matches!(self.await_message(Wait::at_most(Wait::MAX_SLEEP)), Err(Error::Timeout(_)))
            {
                let ours = mem::take(locked(wakers).entry(self.key()).or_default());
                ours.iter().filter_map(Weak::upgrade).for_each(|waker| waker.wake_by_ref());
            }
        }
    }
}
