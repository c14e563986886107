//! A response's way out: from a worker's reply to the client that waits for it.

use std::collections::HashSet;

use tensorferry_protocol::Response;

use super::Model;
use crate::base::{Level, locked};
use crate::scheduler::{Event, Scheduler};
use crate::wire::{Answer, Payload, Progress, host_bytes};

/// A model could make up a new output name for each response.
const MAX_WARNINGS: usize = 256;

impl Model {
    /// Passes a worker's reply on.
    pub fn deliver(
        &self,
        scheduler: &Scheduler,
        instance: usize,
        mut answers: Vec<Answer>,
        progress: Option<Progress>,
    ) {
        let (callers, execution) = scheduler.receive(instance, &mut answers, progress);
        if let Some((it, now)) = execution {
            self.counters.executed(it.batch_size, &it.waits, it.since, now);
        }
        for (answer, caller) in answers.into_iter().zip(callers) {
            let Some(caller) = caller.filter(|caller| !caller.has_left()) else { continue };
            let (cost, last) = (answer.cost(), answer.last);
            let present = |response| self.present(response, caller.wants_all_outputs);
            let outcome = answer.outcome.map(|outcome| outcome.map(present));
            let bytes = outcome.iter().flatten().map(|it| host_bytes(&it.outputs)).sum();
            match self.check_backlog(bytes).and_then(|()| self.check_heap(cost)) {
                Ok(()) => {
                    caller.send_charged(Event { outcome, last, cost }, self.share.charge(bytes))
                }
                Err(failure) => {
                    // A stream must not go on with a response missing.
                    scheduler.cancel(answer.request);
                    caller.fail(failure);
                }
            }
        }
    }

    /// Triton passes on outputs that are not as declared, and drops those that are not declared.
    fn present(&self, response: Response<Payload>, wants_all: bool) -> Response<Payload> {
        let declared = &self.signature.outputs;
        let mut outputs = Vec::with_capacity(response.outputs.len());
        for mut output in response.outputs {
            let Some(port) = self.signature.output(&output.name) else {
                self.warn_once(&output.name, "is not in its config, so it is dropped");
                continue;
            };
            if let Err(difference) = port.present(&mut output) {
                self.warn_once(&output.name, &format!("{difference} as its config says"));
            }
            outputs.push(output);
        }
        if wants_all && !self.signature.decoupled && outputs.len() < declared.len() {
            let given = HashSet::<_>::from_iter(outputs.iter().map(|output| &output.name));
            let missing = declared.iter().filter(|port| !given.contains(&port.name));
            missing.for_each(|port| self.warn_once(&port.name, "is missing from a response"));
        }
        Response { parameters: response.parameters, outputs }
    }

    fn warn_once(&self, output: &str, problem: &str) {
        let mut warned = locked(&self.warned);
        if warned.len() < MAX_WARNINGS && !warned.contains(output) {
            warned.insert(output.into());
            let message =
                format!("output '{output}' of model '{}' {problem}", self.signature.model);
            self.shared.log.write(Level::Warning, message);
        }
    }
}
