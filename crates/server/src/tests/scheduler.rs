//! One scheduler, on one thread. The test plays its workers and its clients.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tensorferry_protocol::config::Config;
use tensorferry_protocol::sequence::{END, START};
use tensorferry_protocol::{Code, Parameter, Request, Response, Result};
use tokio::sync::mpsc::UnboundedReceiver;

use super::{Base, MILLISECOND, PORTS, SECOND, WINDOW, request};
use crate::scheduler::Scheduler;
use crate::scheduler::caller::{Caller, CallerMessage, Event};
use crate::wire::channel::Channel;
use crate::wire::messages::{Answer, Notice, Order, Progress, WorkerAddress};
use crate::wire::payload::Payload;

const NOTHING: [&str; 0] = [];

struct Rig {
    base: Base,
    scheduler: Scheduler,
    workers: Vec<WorkerAddress>,
    /// Each request's number and events, by its id.
    clients: HashMap<String, (u64, UnboundedReceiver<CallerMessage>)>,
}

impl Rig {
    fn new(instances: usize, config: &str) -> Self {
        Self::with_options(instances, config, json!({}))
    }

    fn with_options(instances: usize, config: &str, options: Value) -> Self {
        let base = Base::new(options);
        let config = Config::parse("m", &format!("{PORTS} {config}")).unwrap();
        let signature = Arc::new(config.signature().unwrap());
        let scheduler = Scheduler::new(&config, signature, <_>::default(), base.shared.clone());
        let mut rig = Self { base, scheduler, workers: Vec::new(), clients: HashMap::new() };
        rig.workers =
            (0..instances).map(|_| rig.add_worker(rig.scheduler.add_instance())).collect();
        rig
    }

    fn add_worker(&self, instance: usize) -> WorkerAddress {
        let shared = &self.base.shared;
        let channel = || Channel::new(&shared.control_arena, &shared.arena, 0).unwrap();
        let address =
            WorkerAddress { pid: 0, orders: channel(), notices: channel(), replies: channel() };
        self.scheduler.add_worker(instance, address.clone());
        address
    }

    fn kill_worker(&self, instance: usize) {
        self.scheduler.remove_worker(instance, &Code::Unavailable.because("it died"), true);
    }

    fn try_submit(&mut self, request: Request<Payload>) -> Result<()> {
        let (id, (caller, events)) = (request.id.clone(), Caller::new(true));
        let number = self.scheduler.submit(request, caller, Default::default())?;
        self.clients.insert(id, (number, events));
        Ok(())
    }

    fn submit(&mut self, ids: &[&str]) {
        for id in ids {
            self.try_submit(request(id)).unwrap();
        }
    }

    /// Submits a request of a sequence.
    fn step(&mut self, id: &str, sequence: i64, flags: u32) -> Result<()> {
        let correlation_id = Some(Parameter::Int(sequence));
        self.try_submit(Request { correlation_id, flags, ..request(id) })
    }

    fn number(&self, id: &str) -> u64 {
        self.clients[id].0
    }

    fn advance(&self, time: Duration) {
        self.base.advance(time);
        self.scheduler.run_timer();
    }

    /// The ids in the next batch that the instance was sent. Padding has an empty one.
    fn batch(&self, instance: usize) -> Vec<String> {
        match self.workers[instance].orders.recv(Duration::ZERO).unwrap() {
            Some(Order::Execute(_, requests)) => requests.into_iter().map(|it| it.1.id).collect(),
            _ => Vec::new(),
        }
    }

    fn notice(&self, instance: usize) -> Option<Notice> {
        self.workers[instance].notices.recv(Duration::ZERO).unwrap()
    }

    fn reply(&self, instance: usize, ids: &[&str], last: bool, progress: Option<Progress>) {
        let response = || Some(Ok(Response { parameters: Vec::new(), outputs: Vec::new() }));
        let answer = |id: &&str| Answer { request: self.number(id), outcome: response(), last };
        let mut answers: Vec<_> = ids.iter().map(answer).collect();
        for caller in
            self.scheduler.receive(instance, &mut answers, progress).0.into_iter().flatten()
        {
            caller.send(Event { outcome: response(), last, cost: 0 });
        }
    }

    /// The instance's `execute` returns, with a response for each of `ids`.
    fn finish(&self, instance: usize, ids: &[&str]) {
        self.reply(instance, ids, true, Some(Progress::Returned));
    }

    /// "open", "served", or the request's error.
    fn state(&mut self, id: &str) -> String {
        let events = &mut self.clients.get_mut(id).unwrap().1;
        while let Ok(message) = events.try_recv() {
            match message {
                CallerMessage::Rejection(failure) => return failure.message,
                CallerMessage::Event(event, _) => match event.outcome {
                    Some(Err(failure)) => return failure.message,
                    _ if event.last => return "served".into(),
                    _ => {}
                },
            }
        }
        "open".into()
    }
}

#[test]
fn a_request_waits_for_the_first_instance_that_is_free() {
    let mut rig = Rig::new(2, "");
    rig.submit(&["a", "b", "c"]);
    assert_eq!([rig.batch(0), rig.batch(1)], [["a"], ["b"]]);
    assert_eq!(rig.scheduler.pending(), 1);
    rig.finish(1, &["b"]);
    assert_eq!(rig.batch(1), ["c"]);
    assert_eq!([rig.state("a"), rig.state("b")], ["open", "served"]);
}

#[test]
fn a_full_queue_refuses_until_there_is_room() {
    let mut rig = Rig::with_options(1, "", json!({"max_queued_requests": 2}));
    rig.submit(&["running", "a", "b"]);
    let refusal = rig.try_submit(request("c")).unwrap_err();
    assert!(refusal.message.starts_with("Exceeds maximum queue size"));
    rig.finish(0, &["running"]);
    rig.submit(&["c"]);
}

#[test]
fn a_cancelled_request_leaves_the_queue_or_its_worker_is_told() {
    let mut rig = Rig::new(2, "");
    rig.submit(&["a", "b", "c"]);
    rig.scheduler.cancel(rig.number("c"));
    assert_eq!(rig.scheduler.pending(), 0);
    rig.scheduler.cancel(rig.number("b"));
    assert!(rig.notice(0).is_none());
    let notice = rig.notice(1);
    assert!(matches!(notice, Some(Notice::Cancel { request, .. }) if request == rig.number("b")));
}

#[test]
fn a_dead_workers_unbegun_requests_go_to_its_successor() {
    let mut rig = Rig::new(1, "");
    rig.submit(&["begun", "a", "b"]);
    rig.kill_worker(0);
    assert_eq!([rig.state("begun"), rig.state("a")], ["it died", "open"]);
    assert!(rig.try_submit(request("c")).unwrap_err().message.contains("is restarting"));
    rig.workers[0] = rig.add_worker(0);
    assert_eq!([rig.batch(0), rig.batch(0)], [["a"], ["b"]]);
}

#[test]
fn a_higher_priority_goes_first() {
    let mut rig = Rig::new(1, "dynamic_batching { priority_levels: 3 default_priority_level: 2 }");
    for (id, priority) in [("running", 0), ("low", 3), ("default", 0), ("high", 1)] {
        rig.try_submit(Request { priority, ..request(id) }).unwrap();
    }
    assert_eq!(rig.batch(0), ["running"]);
    rig.finish(0, &["running"]);
    assert_eq!(rig.batch(0), ["high", "default", "low"]);
}

#[test]
fn a_request_may_shorten_its_timeout_and_is_rejected_on_time() {
    let policy = "default_timeout_microseconds: 5000 allow_timeout_override: true";
    let mut rig =
        Rig::new(1, &format!("dynamic_batching {{ default_queue_policy {{ {policy} }} }}"));
    for (id, timeout_microseconds) in [("running", 0), ("short", 2000), ("long", 9000)] {
        rig.try_submit(Request { timeout_microseconds, ..request(id) }).unwrap();
    }
    rig.advance(MILLISECOND);
    assert_eq!(rig.state("short"), "open");
    rig.advance(MILLISECOND);
    assert!(rig.state("short").starts_with("Request timeout expired: it waited 2ms"));
    rig.advance(3 * MILLISECOND);
    assert!(rig.state("long").starts_with("Request timeout expired: it waited 5ms"));
    assert_eq!(rig.state("running"), "open");
}

#[test]
fn a_delayed_request_goes_behind_newer_ones() {
    let policy = "default_timeout_microseconds: 1000 timeout_action: DELAY";
    let mut rig =
        Rig::new(1, &format!("dynamic_batching {{ default_queue_policy {{ {policy} }} }}"));
    rig.submit(&["running", "late"]);
    rig.advance(MILLISECOND);
    rig.submit(&["new"]);
    rig.finish(0, &["running"]);
    assert_eq!([rig.batch(0), rig.batch(0)].concat(), ["running", "new", "late"]);
}

#[test]
fn a_batch_leaves_at_its_preferred_size_or_when_its_delay_is_over() {
    let batching =
        "dynamic_batching { preferred_batch_size: 3 max_queue_delay_microseconds: 5000 }";
    let mut rig = Rig::new(2, batching);
    rig.submit(&["a", "b"]);
    assert_eq!(rig.batch(0), NOTHING);
    rig.submit(&["c", "d"]);
    assert_eq!(rig.batch(0), ["a", "b", "c"]);
    rig.advance(4 * MILLISECOND);
    assert_eq!(rig.batch(1), NOTHING);
    rig.advance(MILLISECOND);
    assert_eq!(rig.batch(1), ["d"]);
}

#[test]
fn preserved_order_holds_a_response_that_overtook_another() {
    let mut rig = Rig::new(2, "dynamic_batching { preserve_ordering: true }");
    rig.submit(&["a", "b"]);
    rig.finish(1, &["b"]);
    assert_eq!(rig.state("b"), "open");
    rig.finish(0, &["a"]);
    assert_eq!([rig.state("a"), rig.state("b")], ["served", "served"]);
}

#[test]
fn a_sequence_stays_on_its_instance_and_runs_one_request_at_a_time() {
    let mut rig = Rig::new(2, "sequence_batching { }");
    assert!(rig.step("unstarted", 1, 0).unwrap_err().message.contains("START"));
    for (id, sequence, flags) in [("a1", 1, START), ("b1", 2, START), ("a2", 1, END)] {
        rig.step(id, sequence, flags).unwrap();
    }
    assert_eq!([rig.batch(0), rig.batch(1)], [["a1"], ["b1"]]);
    rig.finish(1, &["b1"]);
    assert_eq!([rig.batch(0), rig.batch(1)], [NOTHING; 2]);
    rig.finish(0, &["a1"]);
    assert_eq!(rig.batch(0), ["a2"]);
    assert!(rig.step("after its end", 1, 0).is_err());
}

#[test]
fn only_a_built_in_backends_batch_passes_over_other_shapes() {
    for (settings, expected) in [
        ("backend: 'onnxruntime' dynamic_batching {}", vec!["b", "d"]),
        ("backend: 'onnxruntime' dynamic_batching { preserve_ordering: true }", vec!["b"]),
        ("backend: 'python' dynamic_batching {}", vec!["b"]),
    ] {
        let mut rig = Rig::new(1, settings);
        rig.submit(&["a", "b"]);
        let mut wider = request("c");
        wider.inputs[0].shape = vec![1, 2];
        rig.try_submit(wider).unwrap();
        rig.submit(&["d"]);
        assert_eq!(rig.batch(0), ["a"]);
        rig.finish(0, &["a"]);
        assert_eq!(rig.batch(0), expected);
    }
}

#[test]
fn a_batch_does_not_wait_for_more_while_another_shape_waits() {
    let batching = "backend: 'pytorch' dynamic_batching { max_queue_delay_microseconds: 5000 }";
    let (mut rig, mut wider) = (Rig::new(1, batching), request("b"));
    wider.inputs[0].shape = vec![1, 2];
    rig.submit(&["a"]);
    assert_eq!(rig.batch(0), NOTHING);
    rig.try_submit(wider).unwrap();
    assert_eq!(rig.batch(0), ["a"]);
}

#[test]
fn a_sequence_keeps_its_slot_in_a_padded_batch() {
    let mut rig = Rig::new(1, "sequence_batching { }");
    rig.step("a", 1, START).unwrap();
    rig.step("b", 2, START).unwrap();
    rig.finish(0, &["a"]);
    assert_eq!([rig.batch(0), rig.batch(0)].concat(), ["a", "", "b"]);
}

#[test]
fn an_idle_sequence_loses_its_slot_to_the_backlog() {
    let settings = "max_sequence_idle_microseconds: 2000 oldest { max_candidate_sequences: 1 }";
    let mut rig = Rig::new(1, &format!("sequence_batching {{ {settings} }}"));
    rig.step("a", 1, START).unwrap();
    rig.step("b", 2, START).unwrap();
    assert_eq!(rig.batch(0), ["a"]);
    rig.finish(0, &["a"]);
    rig.advance(MILLISECOND);
    assert_eq!(rig.batch(0), NOTHING);
    rig.advance(MILLISECOND);
    assert_eq!(rig.batch(0), ["b"]);
    assert!(rig.step("too late", 1, 0).is_err());
}

#[test]
fn a_sequence_ends_with_the_worker_that_had_its_state() {
    let mut rig = Rig::new(2, "sequence_batching { }");
    rig.step("a1", 1, START).unwrap();
    rig.step("a2", 1, 0).unwrap();
    rig.kill_worker(0);
    assert_eq!([rig.state("a1"), rig.state("a2")], ["it died", "it died"]);
    assert!(rig.step("a3", 1, 0).is_err());
    rig.step("again", 1, START).unwrap();
    assert_eq!(rig.batch(1), ["again"]);
}

#[test]
fn a_client_that_stops_reading_is_cut_off_only_while_others_wait() {
    let mut rig = Rig::new(1, "model_transaction_policy { decoupled: true }");
    rig.submit(&["stream"]);
    rig.reply(0, &["stream"; WINDOW / 256], false, None);
    let wait = |rig: &Rig, time| {
        rig.scheduler.check_stalls(0);
        rig.base.advance(time);
        rig.scheduler.check_stalls(0)
    };
    // Time in which the model waits for its client is no silence of the model's.
    assert_eq!(wait(&rig, 60 * SECOND), Duration::ZERO);
    rig.submit(&["other"]);
    wait(&rig, 9 * SECOND);
    rig.scheduler.credit(rig.number("stream"), 0);
    wait(&rig, 9 * SECOND);
    assert_eq!(rig.state("stream"), "open");
    wait(&rig, 2 * SECOND);
    assert!(rig.state("stream").contains("its client took nothing for 10s"));
    assert!(matches!(rig.notice(0), Some(Notice::Cancel { .. })));
}

#[test]
fn a_silent_stream_times_out_alone() {
    let decoupled = "model_transaction_policy { decoupled: true }";
    let mut rig = Rig::with_options(1, decoupled, json!({"execute_timeout_secs": 5}));
    rig.submit(&["silent", "lively"]);
    rig.finish(0, &[]);
    rig.finish(0, &[]);
    for _ in 0..3 {
        rig.reply(0, &["lively"], false, None);
        assert_eq!(rig.scheduler.check_stalls(0), Duration::ZERO);
        rig.base.advance(3 * SECOND);
    }
    assert!(rig.state("silent").contains("execute timed out after 5s"));
    assert_eq!(rig.state("lively"), "open");
}
