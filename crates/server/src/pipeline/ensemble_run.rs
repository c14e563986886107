//! One request's way through the steps of an ensemble.
//!
//! A tensor passes from step to step as a handle. A step may write into its inputs, so where
//! several read one tensor, only the last gets the original.

use std::future::ready;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, Either};
use futures_util::stream::{self, FuturesUnordered};
use futures_util::{FutureExt, Stream, StreamExt};
use tensorferry_protocol::config::{Binding, Plan, Step};
use tensorferry_protocol::sequence::SequenceId;
use tensorferry_protocol::{
    Failure, Parameter, Parameters, Request, Response, Result, Tensor, invalid,
};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::ensemble::Ensemble;
use super::sequence_gate::GateEntry;
use crate::base::{CreditWindow, Shared, inline_task, locked};
use crate::model::{Call, Location, Model, Submitted};
use crate::scheduler::{Caller, Event};
use crate::wire::{Answer, Payload};

/// How far a stream is read ahead, in stream buffers, for a later step that needs its instance.
const READ_AHEAD_WINDOWS: usize = 16;

struct EnsembleRun {
    model: Arc<Model>,
    ensemble: Arc<Ensemble>,
    /// It has no inputs or outputs. Each step gets its id, parameters and so on.
    request: Request<Payload>,
    /// The outputs asked for.
    outputs: Vec<Binding>,
    /// How often each tensor is read on the way to them.
    readers: Vec<usize>,
    caller: Caller,
    window: Arc<CreditWindow>,
    location: Arc<Location>,
}

/// The tensors of the request, or of one response of a decoupled step.
struct Frame {
    stage: usize,
    slots: Vec<Slot>,
    /// For the stage's steps that keep state and have not been started, by their numbers.
    gate_entries: Vec<(usize, GateEntry)>,
    /// The decoupled step that ends the stage, if it has been started.
    stream: Option<Started>,
}

/// A step counts as running for as long as its location is kept.
type Started = (Call<Payload>, Arc<Location>);

#[derive(Clone)]
struct Slot {
    /// Also `None` if its writer left it out.
    tensor: Option<Tensor<Payload>>,
    is_settled: bool,
    readers_left: usize,
}

/// Starts a request that the ensemble's signature has admitted.
pub fn start(
    model: &Arc<Model>,
    ensemble: &Arc<Ensemble>,
    request: Request<Payload>,
    caller: Caller,
) -> Submitted {
    let plan = &ensemble.plan;
    let window = Arc::new(CreditWindow::new(model.shared.options.stream_buffer_size));
    let location = Arc::new(Location::Steps(Mutex::default()));
    let batch_size = model.signature.batch_size(&request);
    let (mut request, inputs) = request.take_inputs();
    request.outputs.sort();
    let is_wanted =
        |it: &&Binding| request.outputs.is_empty() || request.outputs.binary_search(&it.0).is_ok();
    let outputs: Vec<_> = plan.outputs.iter().filter(is_wanted).cloned().collect();
    request.outputs.clear();
    let run = EnsembleRun {
        model: model.clone(),
        ensemble: ensemble.clone(),
        readers: plan.readers(&outputs),
        window: window.clone(),
        location: location.clone(),
        request,
        outputs,
        caller,
    };
    let slot = |&readers_left| Slot { tensor: None, is_settled: false, readers_left };
    let mut frame = run.frame(0, run.readers.iter().map(slot).collect());
    frame.settle(&plan.inputs, inputs);
    let _task = inline_task::spawn(&model.shared.runtime, run.run(frame, batch_size));
    Submitted::Task { _task, window, location }
}

impl EnsembleRun {
    fn plan(&self) -> &Plan {
        &self.ensemble.plan
    }

    fn model_of(&self, step: &Step) -> &Arc<Model> {
        &self.ensemble.models[step.number]
    }

    fn steps(&self, stage: usize) -> impl Iterator<Item = &Step> {
        self.plan().steps.iter().filter(move |it| it.stage == stage && it.is_needed(&self.readers))
    }

    /// The frames of a sequence reach each step that keeps state in the order of their making.
    fn frame(&self, stage: usize, slots: Vec<Slot>) -> Frame {
        let mut gate_entries = Vec::new();
        if let Some(id) = self.request.correlation_id.as_ref().and_then(SequenceId::of) {
            for step in self.steps(stage).filter(|it| keeps_state(self.model_of(it))) {
                let key = (self.model.signature.model.clone(), step.number, id.clone());
                gate_entries.push((step.number, self.ensemble.gate.join(key)));
            }
        }
        Frame { stage, slots, gate_entries, stream: None }
    }

    async fn run(self, frame: Frame, batch_size: usize) {
        let started = Instant::now();
        let outcome = match self.complete(frame).await {
            Ok(frame) if self.model.signature.decoupled => self.stream(frame).await.map(|()| None),
            Ok(frame) => self.response(frame).map(Some),
            Err(failure) => Err(failure),
        };
        if outcome.is_ok() {
            self.model.counters.executed(batch_size, &[Duration::ZERO], started, Instant::now());
        }
        let outcome = outcome.map_err(|Failure { code, message }| {
            code.because(format_args!("in ensemble '{}', {message}", self.model.signature.model))
        });
        self.caller.send(Event { outcome: outcome.transpose(), last: true, cost: 0 });
    }

    /// Runs the steps of the frame's stage that are not decoupled, each as soon as it can.
    ///
    /// The request's own frame starts its decoupled step so too. A later one must not: its unread
    /// stream could hold the instance that the frame before it needs.
    async fn complete(&self, mut frame: Frame) -> Result<Frame> {
        let is_due = |it: &&Step| !it.decoupled || it.stage == 0;
        let mut waiting: Vec<_> = self.steps(frame.stage).filter(is_due).collect();
        let mut running = FuturesUnordered::new();
        loop {
            let is_ready =
                |step: &mut &Step| step.inputs.iter().all(|it| frame.slots[it.1].is_settled);
            for step in waiting.extract_if(.., is_ready).collect::<Vec<_>>() {
                let (request, gate_entry) = self.prepare(step, &mut frame)?;
                running.push(async move {
                    let mut started = self.call(step, request, gate_entry).await?;
                    Result::<_>::Ok(match step.decoupled {
                        true => Either::Left(started),
                        false => Either::Right((step, started.0.only_response().await?)),
                    })
                });
            }
            match running.next().await.transpose()? {
                Some(Either::Left(stream)) => frame.stream = Some(stream),
                Some(Either::Right((step, it))) => frame.settle(&step.outputs, it.outputs),
                None => return Ok(frame),
            }
        }
    }

    /// Sends the responses that come of a completed frame, in the order of their causes.
    fn stream(&self, mut frame: Frame) -> BoxFuture<'_, Result<()>> {
        let work = async move {
            let step = self.steps(frame.stage).find(|it| it.decoupled);
            let Some(step) = step else { return self.send(frame).await };
            let (call, _place) = match frame.stream.take() {
                Some(started) => started,
                None => {
                    let (request, gate_entry) = self.prepare(step, &mut frame)?;
                    self.call(step, request, gate_entry).await?
                }
            };
            // Its `send` must not wait for a later step that needs the same instance.
            let recurs = |it: &Step| {
                it.stage > step.stage && shares_workers(self.model_of(it), self.model_of(step))
            };
            let events = match self.plan().steps.iter().any(recurs) {
                true => {
                    let Shared { runtime, options, .. } = &*self.model.shared;
                    let most = READ_AHEAD_WINDOWS * options.stream_buffer_size;
                    read_ahead(runtime, call, most).boxed()
                }
                false => call.boxed(),
            };
            let follow = move |event: Event<Payload>| {
                let is_empty =
                    |it: &Result<Response<_>>| it.as_ref().is_ok_and(|it| it.outputs.is_empty());
                let next = event.outcome.filter(|it| !is_empty(it)).map(|response| {
                    let mut next = self.frame(frame.stage + 1, frame.slots.clone());
                    let next =
                        response.map(|it| next.settle(&step.outputs, it.outputs)).map(|()| next);
                    async move { self.complete(next?).await }.boxed()
                });
                ready(next)
            };
            let mut frames = events.filter_map(follow).buffered(self.plan().most_in_flight).boxed();
            while let Some(frame) = frames.next().await {
                self.stream(frame?).await?;
            }
            Ok(())
        };
        work.boxed()
    }

    async fn send(&self, frame: Frame) -> Result<()> {
        let answer = Answer { request: 0, outcome: Some(Ok(self.response(frame)?)), last: false };
        let cost = answer.cost();
        self.window.charge(cost);
        self.caller.send(Event { outcome: answer.outcome, last: false, cost });
        self.window.room().await;
        Ok(())
    }

    /// Takes from the frame what it has for a step.
    fn prepare(
        &self,
        step: &Step,
        frame: &mut Frame,
    ) -> Result<(Request<Payload>, Option<GateEntry>)> {
        let model = self.model_of(step);
        let mut request = self.request.clone();
        let outputs = step.outputs.iter().filter(|it| self.readers[it.1] > 0);
        request.outputs = outputs.map(|it| it.0.clone()).collect();
        for binding in &step.inputs {
            let Some(mut input) = self.take(frame, binding)? else { continue };
            model.signature.input(&input.name).inspect(|port| port.adapt(&mut input.shape));
            request.inputs.push(input);
        }
        let gate_entry = frame.gate_entries.extract_if(.., |it| it.0 == step.number).next();
        Ok((request, gate_entry.map(|it| it.1)))
    }

    async fn call(
        &self,
        step: &Step,
        request: Request<Payload>,
        gate_entry: Option<GateEntry>,
    ) -> Result<Started> {
        if let Some(gate_entry) = &gate_entry {
            gate_entry.wait().await;
        }
        let call = self.model_of(step).clone().call_in_arena(request)?;
        let location = call.location();
        if let Location::Steps(steps) = &*self.location {
            let mut steps = locked(steps);
            steps.retain(|step| step.strong_count() > 0);
            steps.push(Arc::downgrade(&location));
        }
        Ok((call, location))
    }

    fn response(&self, mut frame: Frame) -> Result<Response<Payload>> {
        let (signature, mut outputs) = (&self.model.signature, Vec::new());
        for binding in &self.outputs {
            match self.take(&mut frame, binding)? {
                Some(mut output) => {
                    signature.output(&output.name).inspect(|port| port.adapt(&mut output.shape));
                    outputs.push(output);
                }
                None if signature.decoupled => {}
                None => return Err(invalid!("output '{}' is not set by its step", binding.0)),
            }
        }
        Ok(Response { parameters: self.sequence(), outputs })
    }

    /// Triton puts these in every response of an ensemble, in a sequence or not.
    fn sequence(&self) -> Parameters {
        let Request { correlation_id, flags, .. } = &self.request;
        vec![
            ("sequence_id".into(), correlation_id.clone().unwrap_or(Parameter::Int(0))),
            ("sequence_start".into(), Parameter::Bool(flags & 1 != 0)),
            ("sequence_end".into(), Parameter::Bool(flags & 2 != 0)),
        ]
    }

    /// The tensor for one reader alone.
    fn take(&self, frame: &mut Frame, (name, number): &Binding) -> Result<Option<Tensor<Payload>>> {
        let slot = &mut frame.slots[*number];
        slot.readers_left -= 1;
        // One from an earlier stage is in every frame of this one.
        let is_last = slot.readers_left == 0 && self.plan().stages[*number] == frame.stage;
        let tensor = if is_last { slot.tensor.take() } else { slot.tensor.clone() };
        let Some(mut tensor) = tensor else { return Ok(None) };
        if !is_last {
            tensor.data = tensor.data.duplicate(&self.model.shared.arena, None)?;
        }
        Ok(Some(Tensor { name: name.clone(), ..tensor }))
    }
}

impl Frame {
    /// Takes in what a writer gave for its `bindings`.
    fn settle(&mut self, bindings: &[Binding], mut given: Vec<Tensor<Payload>>) {
        given.sort_by(|a, b| a.name.cmp(&b.name));
        for (name, number) in bindings {
            let slot = &mut self.slots[*number];
            let index = given
                .binary_search_by(|it| it.name.cmp(name))
                .ok()
                .filter(|_| slot.readers_left > 0);
            (slot.tensor, slot.is_settled) = (index.map(|it| given[it].clone()), true);
        }
    }
}

/// Takes events from `source` ahead of their reader, until `most` of their cost is waiting to be
/// read.
fn read_ahead(
    runtime: &Handle,
    mut source: impl Stream<Item = Event<Payload>> + Send + Unpin + 'static,
    most: usize,
) -> impl Stream<Item = Event<Payload>> + Send {
    let ((sender, mut events), window) =
        (mpsc::unbounded_channel(), Arc::new(CreditWindow::new(most)));
    let reader_window = window.clone();
    let reader = inline_task::spawn(runtime, async move {
        while let Some(event) = source.next().await {
            reader_window.charge(event.cost);
            let _ = sender.send(event);
            reader_window.room().await;
        }
    });
    let events = stream::poll_fn(move |context| {
        let _keeps_reading = &reader;
        events.poll_recv(context)
    });
    events.inspect(move |event| window.credit(event.cost))
}

/// Whether a request to `model` can reach a model that has sequences.
fn keeps_state(model: &Arc<Model>) -> bool {
    model.config.sequences().is_some() || model.executor.steps().iter().any(keeps_state)
}

/// Whether a request to `one` can reach one of the workers that a request to `other` does.
fn shares_workers(one: &Arc<Model>, other: &Arc<Model>) -> bool {
    match (one.executor.steps(), other.executor.steps()) {
        ([], []) => Arc::ptr_eq(one, other),
        ([], _) => shares_workers(other, one),
        (steps, _) => steps.iter().any(|step| shares_workers(step, other)),
    }
}
