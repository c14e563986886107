//! What runs a model's requests: its own workers, or the steps of an ensemble.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use async_task::Task;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tensorferry_protocol::{Code, Request, Result};

use super::Model;
use crate::base::{Charge, CreditWindow, locked};
use crate::scheduler::{Caller, Scheduler};
use crate::wire::{Payload, host_bytes};

/// Triton's limit on a model's `is_ready`.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

pub trait Executor: Send + Sync {
    /// Starts a request that the model's signature has admitted. `caller` gets its events.
    fn submit(
        &self,
        model: &Arc<Model>,
        request: Request<Payload>,
        caller: Caller,
    ) -> Result<Submitted>;

    /// Whether it has a worker, or each of its steps does.
    fn has_worker(&self) -> bool;

    /// Whether it has a worker, and none says that it is not ready.
    fn is_ready(&self) -> BoxFuture<'_, bool>;

    /// The scheduler of its own workers, if it has any.
    fn scheduler(&self) -> Option<&Scheduler> {
        None
    }

    /// The models that it passes requests on to.
    fn steps(&self) -> &[Arc<Model>] {
        &[]
    }
}

/// How a request that was started is cancelled, and given credit.
pub enum Submitted {
    /// Through the executor's scheduler, which knows it by this number.
    Scheduled(u64),
    /// The cache has answered it.
    Answered,
    /// A task runs it, and is cancelled when this is dropped.
    Task { _task: Task<()>, window: Arc<CreditWindow>, location: Arc<Location> },
}

/// Where a request is being served.
pub enum Location {
    /// By the workers of a model, under this number.
    Model(Weak<Model>, u64),
    /// By an ensemble's steps that are running.
    Steps(Mutex<Vec<Weak<Location>>>),
}

impl Location {
    /// Tells each model that works on the request that its client is still reading.
    pub fn report_progress(self: &Arc<Self>) {
        let mut requests = Vec::new();
        Self::for_each_request(&Arc::downgrade(self), &mut |model, number| {
            requests.extend(model.upgrade().map(|model| (model, number)));
        });
        for (model, number) in requests {
            model.scheduler().inspect(|scheduler| scheduler.credit(number, 0));
        }
    }

    pub fn for_each_request(location: &Weak<Self>, visit: &mut impl FnMut(&Weak<Model>, u64)) {
        match location.upgrade().as_deref() {
            Some(Self::Model(model, number)) => visit(model, *number),
            Some(Self::Steps(steps)) => {
                locked(steps).iter().for_each(|step| Self::for_each_request(step, visit));
            }
            None => {}
        }
    }
}

/// Runs requests on the model's own workers.
pub struct WorkerPool {
    pub scheduler: Arc<Scheduler>,
    /// Whether the model's class has an `is_ready`.
    pub has_is_ready: bool,
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        self.scheduler.wake();
    }
}

impl Executor for WorkerPool {
    fn submit(
        &self,
        model: &Arc<Model>,
        request: Request<Payload>,
        caller: Caller,
    ) -> Result<Submitted> {
        let charges = charges(model, &request)?;
        self.scheduler.submit(request, caller, charges).map(Submitted::Scheduled)
    }

    fn has_worker(&self) -> bool {
        self.scheduler.has_worker()
    }

    fn is_ready(&self) -> BoxFuture<'_, bool> {
        let is_ready = async {
            if self.has_is_ready {
                let answers = tokio::time::timeout(PROBE_TIMEOUT, join_all(self.scheduler.probe()));
                if answers.await.map_or(true, |answers| answers.contains(&Ok(false))) {
                    return false;
                }
            }
            self.has_worker()
        };
        is_ready.boxed()
    }

    fn scheduler(&self) -> Option<&Scheduler> {
        Some(&self.scheduler)
    }
}

/// Stands in for the workers of a model that is only being checked.
pub struct Unstarted;

impl Executor for Unstarted {
    fn submit(&self, _: &Arc<Model>, _: Request<Payload>, _: Caller) -> Result<Submitted> {
        Err(Code::Unavailable.because("the model is only being checked"))
    }

    fn has_worker(&self) -> bool {
        true
    }

    fn is_ready(&self) -> BoxFuture<'_, bool> {
        async { true }.boxed()
    }
}

/// What a request holds of the arena and of the heap until a worker begins it.
fn charges(model: &Model, request: &Request<Payload>) -> Result<[Charge; 2]> {
    let inline = request.inputs.iter().filter(|input| matches!(input.data, Payload::Inline(_)));
    let heap = inline.map(|input| input.data.nbytes()).sum::<usize>()
        + postcard::experimental::serialized_size(&(
            &request.id,
            &request.parameters,
            &request.correlation_id,
            &request.outputs,
        ))
        .unwrap_or(0);
    model.check_heap(heap)?;
    Ok([model.share.charge(host_bytes(&request.inputs)), model.charge_heap(heap)])
}
