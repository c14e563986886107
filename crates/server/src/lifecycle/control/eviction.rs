//! Unloading models in on-demand mode: the idle ones, and those that must make room.
//!
//! No request is lost to this. One that has its model keeps it running, and a later one loads it
//! again. A model with an open sequence stays, because its state would be lost.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tensorferry_core::size;

use super::ModelManager;
use super::load_op::LoadOp;
use crate::base::{Level, POLL_INTERVAL, locked};
use crate::model::Model;
use crate::process::HANG_THRESHOLD;
use crate::scheduler::Scheduler;
use crate::stats::machine::memory_of;

const CHECK_INTERVAL: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 500 });

/// Runs until the server stops.
pub async fn watch(manager: Arc<ModelManager>) {
    while !manager.shared.shutdown.is_stopping() {
        tokio::time::sleep(CHECK_INTERVAL).await;
        if !locked(&manager.records).is_empty() {
            let manager = manager.clone();
            let check = move || (unload_idle(&manager), make_room(&manager, false));
            let _ = tokio::task::spawn_blocking(check).await;
        }
    }
}

fn unload_idle(manager: &Arc<ModelManager>) {
    let Some(limit) = manager.shared.options.model_idle_secs else { return };
    let is_due = |used| manager.shared.clock.since(used).as_secs_f64() >= limit;
    let is_idle = |model: &Arc<Model>| is_unused(model) && is_due(model.last_used());
    for (_, name) in candidates(manager).into_iter().filter(|it| is_due(it.0)) {
        LoadOp { manager, requester: None }.evict(&name, "it is idle", is_idle);
    }
}

/// Unloads models until the rest, and those that are being loaded, fit `--model-memory-limit`.
/// With `may_wait`, even busy models are unloaded, and the call waits for their memory.
pub fn make_room(manager: &Arc<ModelManager>, may_wait: bool) {
    let Some(limit) = manager.shared.options.model_memory_limit else { return };
    let mut sizes = measure(manager);
    for reservation in manager.on_demand.reservations() {
        for (name, expected) in &reservation.models {
            sizes.entry(name.clone()).or_insert(*expected);
        }
    }
    let (op, why) = (LoadOp { manager, requester: None }, "--model-memory-limit needs its room");
    let mut evicted = Vec::new();
    while sizes.values().sum::<u64>() > limit {
        let names: Vec<_> = candidates(manager).into_iter().map(|it| it.1).collect();
        let has_no_state = |model: &Arc<Model>| may_wait && model.config.sequences().is_none();
        let idle = names.iter().find(|name| op.evict(name, why, is_unused));
        let Some(name) = idle.or_else(|| names.iter().find(|it| op.evict(it, why, has_no_state)))
        else {
            let [needed, limit] = [sizes.values().sum(), limit].map(size);
            let level = if may_wait { Level::Warning } else { Level::Verbose };
            let message = format_args!(
                "the models that cannot be unloaded take {needed}, and --model-memory-limit is {limit}"
            );
            manager.shared.log.write(level, message);
            break;
        };
        sizes.remove(name);
        evicted.push(name.clone());
    }
    let (clock, started) = (&manager.shared.clock, manager.shared.clock.now());
    while may_wait
        && evicted.iter().any(|name| manager.repository.is_unloading(name))
        && clock.since(started) < HANG_THRESHOLD
    {
        thread::sleep(POLL_INTERVAL / 10);
    }
}

/// Whether only the repository holds the model, and no sequence is open.
fn is_unused(model: &Arc<Model>) -> bool {
    Arc::strong_count(model) == 1 && !model.scheduler().is_some_and(Scheduler::has_sequences)
}

/// The models that may be unloaded, and when each was last used, the least recent first.
fn candidates(manager: &ModelManager) -> Vec<(Instant, String)> {
    let reservations = manager.on_demand.reservations();
    let mut kept: BTreeSet<_> = manager.names.busy();
    kept.extend(reservations.iter().flat_map(|it| &it.models).map(|it| it.0.clone()));
    for (name, record) in &*locked(&manager.records) {
        if manager.repository.serving_versions(name).is_some() {
            kept.extend(record.source.steps().into_iter().map(String::from));
        }
        // What a load request brought would not come back.
        kept.extend(record.source.is_overridden.then(|| name.clone()));
    }
    let mut used = HashMap::new();
    for model in manager.repository.models(None) {
        let latest = used.entry(model.signature.model.clone()).or_insert(model.last_used());
        *latest = model.last_used().max(*latest);
    }
    let all = used.into_iter().filter(|(name, _)| !kept.contains(name));
    let mut all: Vec<_> = all.map(|(name, time)| (time, name)).collect();
    all.sort();
    all
}

/// The memory of each loaded model's workers.
fn measure(manager: &ModelManager) -> HashMap<String, u64> {
    let pids = |model: Arc<Model>| {
        (model.signature.model.clone(), model.scheduler().map(Scheduler::pids).unwrap_or_default())
    };
    let (mut sizes, workers) =
        (HashMap::new(), Vec::from_iter(manager.repository.models(None).into_iter().map(pids)));
    for (name, pids) in workers {
        *sizes.entry(name).or_default() += pids.into_iter().filter_map(memory_of).sum::<u64>();
    }
    locked(&manager.on_demand.sizes).extend(sizes.clone());
    sizes
}
