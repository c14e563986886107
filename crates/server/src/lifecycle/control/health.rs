//! Whether a load of unchanged files must still replace a model's workers.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crate::base::{Shared, wait_for};
use crate::model::Model;
use crate::process::HANG_THRESHOLD;

const CHECK_INTERVAL: Duration = Duration::from_millis(5);

/// Whether its `is_ready` says no or nothing, or a worker is silent in a call for
/// [`HANG_THRESHOLD`]. This waits until each worker has either moved on or been silent that long.
pub fn is_hung(model: &Arc<Model>) -> bool {
    // An ensemble's steps are looked at by themselves.
    let Some(scheduler) = model.scheduler() else { return false };
    let Shared { clock, runtime, .. } = &*model.shared;
    let started = clock.now();
    for instance in scheduler.instances() {
        loop {
            match scheduler.check_stalls(instance) {
                silence if silence >= HANG_THRESHOLD => return true,
                silence if silence <= clock.since(started) => break,
                _ => thread::sleep(CHECK_INTERVAL),
            }
        }
    }
    let model = model.clone();
    wait_for(runtime, async move { model.is_ready().await }) == Some(false)
}
