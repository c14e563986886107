//! The order of one sequence's requests on their way through an ensemble.
//!
//! One may overtake another in a step that has several instances. So each joins a queue on arrival,
//! for every step that keeps state, and is handed to that step only from the queue's front.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use futures_util::task::AtomicWaker;
use tensorferry_protocol::sequence::SequenceId;

use crate::base::locked;

/// An ensemble's name, which a reload keeps, the number of its step, and a sequence.
pub type GateKey = (String, usize, SequenceId);

/// No queue in the map is empty.
#[derive(Clone, Default)]
pub struct SequenceGate(Arc<Mutex<HashMap<GateKey, VecDeque<Arc<AtomicWaker>>>>>);

/// A request's position in a queue of the gate, until it is dropped.
pub struct GateEntry {
    gate: SequenceGate,
    key: GateKey,
    waker: Arc<AtomicWaker>,
}

impl SequenceGate {
    pub fn join(&self, key: GateKey) -> GateEntry {
        let waker = Arc::<AtomicWaker>::default();
        locked(&self.0).entry(key.clone()).or_default().push_back(waker.clone());
        GateEntry { gate: self.clone(), key, waker }
    }
}

impl GateEntry {
    /// Waits until those before it have been dropped.
    pub async fn wait(&self) {
        poll_fn(|context| {
            self.waker.register(context.waker());
            let is_first = Arc::ptr_eq(&locked(&self.gate.0)[&self.key][0], &self.waker);
            if is_first { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

impl Drop for GateEntry {
    fn drop(&mut self) {
        let mut gate = locked(&self.gate.0);
        let Some(queue) = gate.get_mut(&self.key) else { return };
        if let Some(index) = queue.iter().position(|it| Arc::ptr_eq(it, &self.waker)) {
            queue.remove(index);
        }
        let Some(next) = queue.front().cloned() else { return drop(gate.remove(&self.key)) };
        drop(gate);
        next.wake();
    }
}
