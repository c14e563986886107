//! Poll mode: the models follow their folders.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use super::ModelManager;
use super::load_op::{LoadOp, Sources};
use crate::base::{Level, POLL_INTERVAL, locked};
use crate::lifecycle::files::source::{Fingerprint, Folders, Source, discover};

/// A folder must stay the same for this long, or a period if that is less: it may be half copied.
const SETTLE_TIME: Duration = Duration::from_secs(1);

/// How each folder was when it was last acted on. So one that failed is not tried again unchanged.
pub type Seen = BTreeMap<String, Result<Fingerprint, String>>;

/// Returns when the server drains.
pub fn run(manager: &Arc<ModelManager>, period: Duration, mut seen: Seen) {
    let mut generation = manager.latest_generation.load(Relaxed);
    // Zero means never, as in Triton.
    while !period.is_zero() && pause(manager, period) {
        if let Err(cause) = poll(manager, period.min(SETTLE_TIME), &mut seen, &mut generation) {
            manager
                .shared
                .log
                .write(Level::Error, format_args!("{cause}; the models stay as they are"));
        }
    }
}

/// False if the server began to drain meanwhile.
fn pause(manager: &ModelManager, time: Duration) -> bool {
    let until = Instant::now() + time;
    while !*manager.shared.shutdown.draining.borrow() && !manager.shared.shutdown.is_stopping() {
        let Some(left) = until.checked_duration_since(Instant::now()) else { return true };
        thread::sleep(left.min(POLL_INTERVAL));
    }
    false
}

fn scan(manager: &ModelManager) -> Result<(Folders, Seen), String> {
    let mut folders = discover(&manager.shared.options)?;
    if let Some(named) = &manager.shared.options.load_model {
        let records = locked(&manager.records);
        let is_step = |name: &str| records.values().any(|it| it.source.steps().contains(&name));
        folders.retain(|name, _| named.contains(name) || is_step(name));
    }
    let fingerprints =
        folders.iter().map(|(name, it)| (name.clone(), it.clone().map(|it| Fingerprint::of(&it))));
    let fingerprints = fingerprints.collect();
    Ok((folders, fingerprints))
}

/// Loads go on in the background, so one that hangs holds up no later poll. `generation` tells
/// whether any has succeeded since the last.
fn poll(
    manager: &Arc<ModelManager>,
    settle_time: Duration,
    seen: &mut Seen,
    generation: &mut u64,
) -> Result<(), String> {
    let (_, first) = scan(manager)?;
    let latest = manager.latest_generation.load(Relaxed);
    // A step that was loaded may mend an ensemble that failed.
    let unfit =
        if latest == *generation { Vec::new() } else { manager.repository.failed_reloads() };
    *generation = latest;
    if first == *seen && unfit.is_empty() || !pause(manager, settle_time) {
        return Ok(());
    }
    let (folders, second) = scan(manager)?;
    let op = LoadOp { manager, requester: None };
    let mut changed = Sources::new();
    for (name, folder) in folders.iter().filter(|it| second.get(it.0) == first.get(it.0)) {
        let is_new = seen.insert(name.clone(), second[name].clone()).as_ref() != second.get(name);
        match folder {
            Ok(folder) if is_new || unfit.contains(name) => {
                let source = Source::in_repository(&manager.shared.options, name, folder);
                if is_new || !source.steps().is_empty() {
                    changed.insert(name.clone(), Arc::new(source));
                }
            }
            Err(cause) if is_new => op.report_reload(name, cause),
            _ => {}
        }
    }
    if !changed.is_empty() {
        let (manager, batch) = (manager.clone(), op.announce(changed, &Folders::new()));
        let load = move || drop(LoadOp { manager: &manager, requester: None }.run(batch));
        op.manager.shared.shutdown.spawn("load", load)?;
    }
    let needed = steps_of_busy_ensembles(manager);
    let is_gone = |name: &String, _: &mut _| {
        !first.contains_key(name) && !second.contains_key(name) && !needed.contains(name)
    };
    seen.extract_if(.., is_gone)
        .try_for_each(|(name, _)| op.unload(&name, false))
        .map_err(|it| it.to_string())
}

/// A changed ensemble may trade a step that is gone for one that is new. It serves meanwhile.
fn steps_of_busy_ensembles(manager: &ModelManager) -> BTreeSet<String> {
    let (busy, records) = (manager.names.busy(), locked(&manager.records));
    let ensembles = busy.iter().filter_map(|name| records.get(name));
    ensembles.flat_map(|it| it.source.steps()).map(String::from).collect()
}
