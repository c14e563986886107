//! Loads, reloads, restarts and unloads, through the service.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};
use tensorferry_protocol::control::Overrides;
use tensorferry_protocol::{Parameter, Result};

use super::fake_worker::FakeWorkers;
use super::{Base, MILLISECOND, PORTS, SECOND, request};
use crate::model::call::Call;
use crate::service::Service;
use crate::wire::payload::Payload;

/// The real time after which a test gives up.
const TIMEOUT: Duration = Duration::from_secs(30);

struct Rig {
    service: Arc<Service>,
    workers: Arc<FakeWorkers>,
    base: Base,
}

impl Rig {
    fn new(options: Value) -> Self {
        let (base, workers) = (Base::new(options), Arc::<FakeWorkers>::default());
        let (service, manager) = Service::new(base.shared.clone(), workers.clone().spawner());
        manager.start().unwrap();
        Self { service, workers, base }
    }

    /// A server that has loaded the model `m`, whose code is `first`.
    fn loaded(options: Value) -> Self {
        let rig = Self::new(options);
        rig.write("first");
        rig.load("m").unwrap();
        rig
    }

    fn write_file(&self, path: &str, text: &str) {
        let file = self.base.folder.path().join("models").join(path);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }

    /// Writes the model `m`. Each code that a test writes has another length, since the file's
    /// times may not have moved.
    fn write(&self, code: &str) {
        self.write_file("m/config.pbtxt", &format!("{PORTS} instance_group {{ kind: KIND_CPU }}"));
        self.write_file("m/1/model.py", code);
    }

    fn load(&self, name: &str) -> Result<()> {
        self.service.load(name, Overrides { config: None, files: Vec::new() })
    }

    /// Starts to load a model `m` that hangs in its import.
    fn start_hanging_load(&self) -> thread::JoinHandle<Result<()>> {
        let (service, imports) = (self.service.clone(), self.workers.imports.load(SeqCst));
        self.write("hangs");
        let load = move || service.load("m", Overrides { config: None, files: Vec::new() });
        let load = thread::spawn(load);
        wait_until(|| self.workers.imports.load(SeqCst) > imports);
        load
    }

    fn start(&self, model: &str, id: &str) -> Result<Call<Payload>> {
        self.base.runtime.block_on(self.service.resolve(model, ""))?.call_in_arena(request(id))
    }

    /// The code that answered, or the error.
    fn finish(&self, call: Result<Call<Payload>>) -> String {
        let response =
            async { tokio::time::timeout(TIMEOUT, call?.only_response()).await.unwrap() };
        match self.base.runtime.block_on(response).map(|mut it| it.parameters.remove(0).1) {
            Ok(Parameter::Text(code)) => code,
            Ok(_) => "an ensemble".into(),
            Err(failure) => failure.message,
        }
    }

    fn infer(&self, id: &str) -> String {
        self.finish(self.start("m", id))
    }

    /// The model's state and reason in the index.
    fn state(&self, name: &str) -> String {
        let row = self.service.index(false).into_iter().find(|row| row.name == name).unwrap();
        format!("{} {}", row.state, row.reason).trim().into()
    }

    fn wait_for_log(&self, text: &str, times: usize) {
        wait_until(|| self.base.log().matches(text).count() >= times);
    }

    fn stop(&self) {
        for thread in self.base.shared.shutdown.stop(TIMEOUT) {
            thread.join().unwrap();
        }
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.base.shared.shutdown.abandon();
        self.stop();
    }
}

#[track_caller]
fn wait_until(is_so: impl Fn() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < TIMEOUT, "it never happened");
        thread::sleep(MILLISECOND);
    }
}

#[test]
fn a_model_serves_once_loaded_and_a_load_of_the_same_files_changes_nothing() {
    let rig = Rig::loaded(json!({}));
    assert_eq!([rig.infer(""), rig.state("m")], ["first", "READY"]);
    rig.load("m").unwrap();
    assert_eq!(rig.workers.imports.load(SeqCst), 1);
}

#[test]
fn a_failed_load_is_listed_with_its_cause_and_leaves_no_worker() {
    let rig = Rig::new(json!({}));
    rig.write("broken");
    assert!(rig.load("m").unwrap_err().message.ends_with("SyntaxError"));
    assert_eq!(rig.state("m"), "UNAVAILABLE SyntaxError");
    wait_until(|| rig.workers.running.load(SeqCst) == 0);
}

#[test]
fn the_old_model_serves_through_a_failed_reload_and_finalizes_after_a_good_one() {
    let rig = Rig::loaded(json!({}));
    rig.write("broken");
    rig.load("m").unwrap_err();
    assert_eq!(rig.infer(""), "first");
    assert!(rig.state("m").starts_with("READY a reload failed"));
    rig.write("the second");
    rig.load("m").unwrap();
    assert_eq!([rig.infer(""), rig.state("m")], ["the second", "READY"]);
    wait_until(|| rig.workers.finalized.load(SeqCst) == 1);
}

#[test]
fn restarts_back_off_until_a_worker_has_served() {
    let rig = Rig::loaded(json!({}));
    rig.workers.fail_initialize.store(true, SeqCst);
    assert!(rig.infer("crash").ends_with("exited"));
    for (tries, backoff) in [100, 200, 400].into_iter().enumerate() {
        rig.wait_for_log(&format!("restarting in {backoff}ms"), 1);
        rig.base.advance((backoff - 1) * MILLISECOND);
        thread::sleep(5 * MILLISECOND);
        assert_eq!(rig.workers.imports.load(SeqCst), 1 + tries);
        rig.base.advance(MILLISECOND);
    }
    rig.wait_for_log("restarting in 800ms", 1);
    assert!(rig.state("m").ends_with("did not restart: no weights"));
    assert!(rig.infer("").contains("is restarting"));
    rig.workers.fail_initialize.store(false, SeqCst);
    rig.base.advance(800 * MILLISECOND);
    rig.wait_for_log("is back", 1);
    assert_eq!([rig.infer(""), rig.state("m")], ["first", "READY"]);
    rig.infer("crash");
    rig.wait_for_log("restarting in 100ms", 2);
}

#[test]
fn a_restart_runs_the_code_that_was_loaded() {
    let rig = Rig::loaded(json!({}));
    rig.write("broken");
    rig.infer("crash");
    rig.wait_for_log("restarting in", 1);
    rig.base.advance(SECOND);
    rig.wait_for_log("is back", 1);
    assert_eq!(rig.infer(""), "first");
}

#[test]
fn a_worker_that_hangs_in_execute_is_killed() {
    let rig = Rig::loaded(json!({"execute_timeout_secs": 5}));
    let call = rig.start("m", "hang");
    rig.base.advance(6 * SECOND);
    assert!(rig.finish(call).contains("was killed: execute timed out after 5s"));
}

#[test]
fn an_unloaded_model_finalizes_after_its_last_request() {
    let rig = Rig::loaded(json!({}));
    let call = rig.start("m", "");
    rig.service.unload("m", false).unwrap();
    assert!(rig.infer("").ends_with("it was unloaded"));
    assert_eq!(rig.state("m"), "UNLOADING");
    assert_eq!(rig.finish(call), "first");
    wait_until(|| rig.state("m") == "UNAVAILABLE unloaded");
    assert_eq!(rig.workers.finalized.load(SeqCst), 1);
}

#[test]
fn an_unload_calls_off_a_load_that_hangs() {
    let rig = Rig::new(json!({}));
    let load = rig.start_hanging_load();
    assert_eq!(rig.state("m"), "LOADING");
    rig.service.unload("m", false).unwrap();
    assert!(load.join().unwrap().unwrap_err().message.ends_with("called off by an unload"));
    wait_until(|| rig.workers.running.load(SeqCst) == 0);
}

#[test]
fn a_newer_load_calls_off_one_that_hangs() {
    let rig = Rig::new(json!({}));
    let load = rig.start_hanging_load();
    rig.write("the second");
    rig.load("m").unwrap();
    assert!(load.join().unwrap().unwrap_err().message.ends_with("called off by a newer load"));
    assert_eq!(rig.infer(""), "the second");
}

#[test]
fn a_slow_load_is_logged_and_ends_with_the_server() {
    let rig = Rig::new(json!({}));
    let load = rig.start_hanging_load();
    wait_until(|| {
        rig.base.advance(SECOND);
        rig.base.log().contains("loading 'm' has waited 10 s for the import of its code")
    });
    rig.stop();
    assert_eq!(load.join().unwrap().unwrap_err().message, "the server is stopping");
}

#[test]
fn an_ensemble_loads_its_step_and_goes_and_comes_back_with_it() {
    let rig = Rig::new(json!({}));
    rig.write("first");
    let step = r#"model_name: "m" model_version: -1
        input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }"#;
    let config =
        format!(r#"{PORTS} platform: "ensemble" ensemble_scheduling {{ step {{ {step} }} }}"#);
    rig.write_file("e/config.pbtxt", &config);
    rig.load("e").unwrap();
    assert_eq!(rig.finish(rig.start("e", "")), "an ensemble");
    rig.service.unload("m", false).unwrap();
    assert_eq!(rig.state("e"), "UNAVAILABLE unloaded");
    rig.load("m").unwrap();
    assert_eq!(rig.state("e"), "READY");
}

#[test]
fn nothing_keeps_a_stopped_servers_models_alive() {
    let rig = Rig::loaded(json!({}));
    let shared = Arc::downgrade(&rig.base.shared);
    rig.stop();
    assert_eq!(rig.workers.finalized.load(SeqCst), 1);
    drop(rig);
    assert_eq!(shared.strong_count(), 0);
}
