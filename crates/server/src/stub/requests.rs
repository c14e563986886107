//! Which of a worker's requests are open, cancelled, or ahead of their clients.

use std::collections::HashMap;

use super::bls_client::{Blocked, Parents};

#[derive(Default)]
pub struct OpenRequests {
    pub flows: HashMap<u64, Flow>,
    pub latest_batch: u64,
    /// Whether the main thread is still busy with that batch.
    pub is_executing: bool,
}

#[derive(Default)]
pub struct Flow {
    batch: u64,
    pub cancelled: bool,
    /// Whether its caller takes responses even so.
    is_still_read: bool,
    /// Whether the model gets it even so.
    must_run: bool,
    /// Whether it was cancelled before this call of `execute`, which is then its last.
    pub began_cancelled: bool,
    /// Whether the model has been told that it is cancelled.
    pub noticed: bool,
    /// The cost of the responses that the client has yet to take.
    pub ahead: usize,
}

impl Flow {
    pub fn is_read(&self) -> bool {
        !self.cancelled || self.is_still_read
    }
}

impl OpenRequests {
    fn flow(&mut self, request: u64, batch: u64) -> &mut Flow {
        self.flows.entry(request).or_insert(Flow { batch, ..Flow::default() })
    }

    pub fn cancel(&mut self, request: u64, batch: u64, must_run: bool, is_still_read: bool) {
        if batch > self.latest_batch || self.flows.contains_key(&request) {
            let flow = self.flow(request, batch);
            (flow.cancelled, flow.must_run, flow.is_still_read) = (true, must_run, is_still_read);
        }
    }

    /// Returns whether the model is to get the request.
    pub fn begin(&mut self, request: u64, batch: u64) -> bool {
        let flow = self.flow(request, batch);
        (flow.batch, flow.began_cancelled) = (batch, flow.cancelled);
        !flow.cancelled || flow.must_run
    }

    pub fn flows_of(&self, batches: &Parents) -> impl Iterator<Item = &Flow> {
        self.flows.values().filter(|flow| batches.contains(&flow.batch))
    }

    /// Whether some requests of these batches are open, and all of those are cancelled.
    pub fn have_left(&self, batches: &Parents) -> bool {
        let mut flows = self.flows_of(batches).peekable();
        flows.peek().is_some() && flows.all(|flow| flow.cancelled)
    }

    /// The requests that wait while `blocked` does, and all that have begun. `None` if the instance
    /// can take others meanwhile.
    pub fn held_by(&self, blocked: Blocked) -> Option<(Vec<u64>, Vec<u64>)> {
        let latest = self.latest_batch;
        let since = |first| {
            let flows = self.flows.iter().filter(|(_, it)| (first..=latest).contains(&it.batch));
            flows.map(|(&request, _)| request).collect()
        };
        match blocked {
            Blocked::Batch(batch) if batch != latest || !self.is_executing => None,
            Blocked::Batch(batch) => Some((since(batch), since(0))),
            Blocked::Loop => Some((since(0), since(0))),
        }
    }

    pub fn is_ahead(&self, request: u64, most: usize) -> bool {
        self.flows.get(&request).is_some_and(|flow| flow.is_read() && flow.ahead >= most)
    }
}
