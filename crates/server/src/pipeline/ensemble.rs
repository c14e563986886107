//! An ensemble: a plan, and the models that are its steps.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tensorferry_protocol::config::{Binding, Config, Plan, Remark};
use tensorferry_protocol::{Request, Result};

use super::ensemble_run;
use super::sequence_gate::SequenceGate;
use crate::model::{Executor, Host, Labels, Model, Submitted};
use crate::scheduler::Caller;
use crate::wire::Payload;

pub struct Ensemble {
    pub plan: Plan,
    /// One for each of the plan's steps, which was checked against it. They stay loaded for as long
    /// as the ensemble does.
    pub models: Vec<Arc<Model>>,
    pub gate: SequenceGate,
}

impl Ensemble {
    /// Checks the config against its steps, which have been loaded.
    pub fn new(config: &mut Config, host: &dyn Host, gate: SequenceGate) -> Result<Self, Remark> {
        let mut found = HashMap::new();
        let plan = config.plan(|name, version| {
            let model = host.resolve(name, version).map_err(|it| it.message)?;
            let model = found.entry((name.to_owned(), version.to_owned())).or_insert(model);
            Ok(model.signature.clone())
        })?;
        let models =
            plan.steps.iter().map(|it| found[&(it.model.clone(), it.version.clone())].clone());
        Ok(Self { models: models.collect(), plan, gate })
    }

    /// Each output has the labels of the step that writes it.
    pub fn labels(&self) -> Labels {
        let of = |(name, tensor): &Binding| {
            let labels = self.plan.steps.iter().find_map(|step| {
                let (theirs, _) = step.outputs.iter().find(|it| it.1 == *tensor)?;
                self.models[step.number].labels.get(theirs)
            });
            Some((name.clone(), labels?.clone()))
        };
        self.plan.outputs.iter().filter_map(of).collect()
    }
}

impl Executor for Arc<Ensemble> {
    fn submit(
        &self,
        model: &Arc<Model>,
        request: Request<Payload>,
        caller: Caller,
    ) -> Result<Submitted> {
        Ok(ensemble_run::start(model, self, request, caller))
    }

    fn has_worker(&self) -> bool {
        self.models.iter().all(|step| step.executor.has_worker())
    }

    fn is_ready(&self) -> BoxFuture<'_, bool> {
        let steps = self.models.iter().map(|step| step.executor.is_ready());
        join_all(steps).map(|answers| !answers.contains(&false)).boxed()
    }

    fn steps(&self) -> &[Arc<Model>] {
        &self.models
    }
}
