//! Whether a load of unchanged files must still replace a model's workers.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::model::Model;
use crate::process::wait::HANG_THRESHOLD;

const CHECK_INTERVAL: Duration = Duration::from_millis(5);

/// Whether its `is_ready` says no or nothing, or a worker is silent in a call for [`HANG_THRESHOLD`]. This
/// waits until each worker has either moved on or been silent that long.
pub fn is_hung(model: &Arc<Model>) -> bool {
    // An ensemble's steps are looked at by themselves.
    if model.ensemble.is_some() {
        return false;
    }
    let started = Instant::now();
    for instance in 0..model.instance_count {
        loop {
            match model.scheduler.check_stalls(instance) {
                silence if silence >= HANG_THRESHOLD => return true,
                silence if silence <= started.elapsed() => break,
                _ => thread::sleep(CHECK_INTERVAL),
            }
        }
    }
    let (theirs, (answer, answered)) = (model.clone(), mpsc::channel());
    model.context.runtime.spawn(async move { answer.send(theirs.is_ready().await) });
    answered.recv() == Ok(false)
}
