//! The order in which several models are loaded: each after its own steps, and after no other.

use std::collections::BTreeSet;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;

use super::load_op::Sources;
use crate::base::locked;
use crate::lifecycle::files::source::Source;

/// One model in the order.
pub struct Job {
    pub name: String,
    pub source: Arc<Source>,
    /// Why it cannot be loaded, if it is in a circle of ensembles or needs one that is.
    pub refusal: Option<String>,
}

/// Puts each model after its steps.
pub fn sort(mut pending: Sources) -> Vec<Job> {
    let mut jobs = Vec::new();
    while !pending.is_empty() {
        let names: BTreeSet<_> = pending.keys().cloned().collect();
        let is_free =
            |_: &_, it: &mut Arc<Source>| it.steps().iter().all(|&it| !names.contains(it));
        let free = pending.extract_if(.., is_free);
        jobs.extend(free.map(|(name, source)| Job { name, source, refusal: None }));
        if pending.len() == names.len() {
            let circle = Vec::from_iter(names).join(", ");
            let refusal = Some(format!("circular dependency between ensembles: {circle}"));
            let rest = pending.into_iter();
            jobs.extend(rest.map(|(name, source)| Job { name, source, refusal: refusal.clone() }));
            break;
        }
    }
    jobs
}

/// Does `work` for each job once its steps are done, on up to `threads` threads. After each,
/// `settle` is given the names that are not yet done.
pub fn run(
    jobs: Vec<Job>,
    threads: usize,
    work: impl Fn(&Job) + Sync,
    settle: impl Fn(&BTreeSet<String>) + Sync,
) {
    let helpers = 1..threads.min(jobs.len());
    let unfinished: BTreeSet<_> = jobs.iter().map(|job| job.name.clone()).collect();
    let (state, finished) = (Mutex::new((jobs, unfinished)), Condvar::new());
    let next = || {
        let mut guard = locked(&state);
        while !guard.0.is_empty() {
            let (waiting, unfinished) = &mut *guard;
            let is_free = |job: &Job| {
                job.refusal.is_some()
                    || job.source.steps().iter().all(|&it| !unfinished.contains(it))
            };
            if let Some(index) = waiting.iter().position(is_free) {
                return Some(waiting.remove(index));
            }
            guard = finished.wait(guard).unwrap_or_else(PoisonError::into_inner);
        }
        None
    };
    let share = || {
        while let Some(job) = next() {
            work(&job);
            let unfinished = {
                let unfinished = &mut locked(&state).1;
                unfinished.remove(&job.name);
                unfinished.clone()
            };
            finished.notify_all();
            settle(&unfinished);
        }
    };
    thread::scope(|scope| {
        // A helper that cannot be started leaves its share to the others.
        helpers.for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, share)));
        share();
    });
}
