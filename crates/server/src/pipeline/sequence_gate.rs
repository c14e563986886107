//! The order of one sequence's requests on their way through an ensemble.
//!
//! One may overtake another in a step that has several instances. So each joins a lane on arrival,
//! for every step that keeps state, and is handed to that step only from the lane's front.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use futures_util::task::AtomicWaker;
use tensorferry_protocol::sequence::SequenceId;

use crate::base::sync::locked;

/// An ensemble's name, which a reload keeps, the number of its step, and a sequence.
pub type Lane = (String, usize, SequenceId);

/// None is empty.
#[derive(Clone, Default)]
pub struct Lanes(Arc<Mutex<HashMap<Lane, VecDeque<Arc<AtomicWaker>>>>>);

/// A place in a lane, until it is dropped.
pub struct Ticket {
    lanes: Lanes,
    lane: Lane,
    waker: Arc<AtomicWaker>,
}

impl Lanes {
    pub fn join(&self, lane: Lane) -> Ticket {
        let waker = Arc::<AtomicWaker>::default();
        locked(&self.0).entry(lane.clone()).or_default().push_back(waker.clone());
        Ticket { lanes: self.clone(), lane, waker }
    }
}

impl Ticket {
    /// Waits until those before it have been dropped.
    pub async fn turn(&self) {
        poll_fn(|context| {
            self.waker.register(context.waker());
            let is_first = Arc::ptr_eq(&locked(&self.lanes.0)[&self.lane][0], &self.waker);
            if is_first { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut lanes = locked(&self.lanes.0);
        let Some(lane) = lanes.get_mut(&self.lane) else { return };
        if let Some(index) = lane.iter().position(|it| Arc::ptr_eq(it, &self.waker)) {
            lane.remove(index);
        }
        let Some(next) = lane.front().cloned() else { return drop(lanes.remove(&self.lane)) };
        drop(lanes);
        next.wake();
    }
}
