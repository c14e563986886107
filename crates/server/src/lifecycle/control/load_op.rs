//! Changing the set of models: steps before their ensembles, and the new before the old goes.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use super::keyed_lock::{PendingLoad, Purpose};
use super::order::{self, Job};
use super::{ModelManager, health};
use crate::base::{Level, locked};
use crate::lifecycle::files::source::{Folders, Source};
use crate::model::{InUse, Model, Versions};
use crate::process::{HANG_THRESHOLD, LoadError};

/// A model that is wanted, whether or not it could be loaded.
#[derive(Clone)]
pub struct ModelRecord {
    pub source: Arc<Source>,
    /// Tells one load of it from another. Zero while it does not serve.
    generation: u64,
    /// The generations of its steps when it was loaded.
    step_generations: Vec<u64>,
    /// Later ones that it does not fit, so that it goes on with the steps that it has.
    unfit_generations: Vec<u64>,
    /// False if it was loaded only as a step.
    is_named: bool,
    /// The sources of this load and earlier ones. Workers hold their source until they have ended.
    in_use: Vec<Weak<Source>>,
}

/// Why each model that was not loaded failed, by name.
pub type Failures = BTreeMap<String, LoadError>;

pub type Sources = BTreeMap<String, Arc<Source>>;

/// Loads that have been announced, and are yet to run.
pub struct LoadBatch {
    jobs: Vec<Job>,
    /// A job with no load only keeps others in order.
    loads: BTreeMap<String, Arc<PendingLoad>>,
    named: BTreeSet<String>,
}

/// One request for a change. Several may run at once.
#[derive(Clone, Copy)]
pub struct LoadOp<'a> {
    pub manager: &'a Arc<ModelManager>,
    /// The model that asks, if its own load waits for the answer.
    pub requester: Option<&'a str>,
}

impl LoadOp<'_> {
    fn record(self, name: &str) -> Option<ModelRecord> {
        locked(&self.manager.records).get(name).cloned()
    }

    fn step_generations(self, source: &Source) -> Vec<u64> {
        let records = locked(&self.manager.records);
        source.steps().iter().map(|&step| records.get(step).map_or(0, |it| it.generation)).collect()
    }

    /// Loads `named`, after those of their steps that are in `folders`. Returns what failed.
    pub fn load(self, named: Sources, folders: &Folders) -> Failures {
        self.run(self.announce(named, folders))
    }

    /// Records the loads that [`Self::run`] will make, and calls off those they make obsolete.
    pub fn announce(self, named: Sources, folders: &Folders) -> LoadBatch {
        let (mut all, mut unchanged_steps) = (Sources::new(), BTreeSet::new());
        let mut found: Vec<_> = named.clone().into_iter().collect();
        let mut seen: BTreeSet<_> = named.keys().cloned().collect();
        while let Some((name, source)) = found.pop() {
            for step in source.steps().into_iter().filter(|&step| seen.insert(step.into())) {
                let known = self.record(step).map(|it| it.source);
                let source = match (known, folders.get(step)) {
                    (known, Some(Ok(folder)))
                        if !known.as_ref().is_some_and(|it| it.is_overridden) =>
                    {
                        Arc::new(Source::in_repository(&self.manager.shared.options, step, folder))
                    }
                    // It stays as it is, but it could close a circle.
                    (Some(known), _) => {
                        unchanged_steps.insert(step.to_owned());
                        known
                    }
                    (None, _) => continue,
                };
                found.push((step.into(), source));
            }
            all.insert(name, source);
        }
        let lock = &self.manager.names;
        let loads = all.iter().filter(|(name, _)| !unchanged_steps.contains(*name));
        let loads = loads.map(|(name, source)| {
            (name.clone(), lock.announce(name, source.clone(), self.requester))
        });
        LoadBatch {
            loads: loads.collect(),
            jobs: order::sort(all),
            named: named.into_keys().collect(),
        }
    }

    /// Makes the loads that were announced, and returns what failed.
    pub fn run(self, LoadBatch { jobs, loads, named }: LoadBatch) -> Failures {
        let (loads, failures) = (Mutex::new(loads), Mutex::new(BTreeMap::new()));
        let work = |Job { name, source, refusal }: &Job| {
            let Some(load) = locked(&loads).remove(name) else { return };
            let refusal = refusal.clone().or_else(|| self.failed_step(source, &locked(&failures)));
            if let Err(cause) = self.replace(&load, named.contains(name), refusal) {
                locked(&failures).insert(name.clone(), cause);
            }
        };
        let threads = self.manager.shared.options.model_load_thread_count;
        order::run(jobs, threads, work, |unfinished| self.revisit_ensembles(unfinished));
        locked(&failures).clone()
    }

    /// After a failed reload a step serves on, so its ensemble would not notice by itself.
    fn failed_step(self, source: &Source, failures: &Failures) -> Option<String> {
        let (step, cause) = source.steps().iter().find_map(|&it| failures.get_key_value(it))?;
        self.manager.has_started().then(|| format!("its step '{step}' failed: {cause}"))
    }

    /// Loads what has changed of one model. Unless all of that loads, what serves now goes on.
    fn replace(
        self,
        load: &PendingLoad,
        is_named: bool,
        refusal: Option<String>,
    ) -> Result<(), LoadError> {
        let (manager, repository) = (self.manager, &self.manager.repository);
        let (name, source) = (&*load.name, &load.source);
        let _guard = manager.names.lock(name, Purpose::Load(load), self.requester)?;
        if let Some(record) = locked(&manager.records).get_mut(name) {
            record.is_named |= is_named;
        }
        let (old, step_generations) = (self.record(name), self.step_generations(source));
        let is_same = |version| {
            let old = old.as_ref().filter(|old| old.step_generations == step_generations);
            old.is_some_and(|old| old.source.matches(source, version))
        };
        let mut hung = repository.models(Some(name));
        hung.retain(|it| {
            refusal.is_none() && is_same(it.version.parse().ok()) && health::is_hung(it)
        });
        let hung: Vec<_> = hung.into_iter().map(|model| model.version.clone()).collect();
        for version in &hung {
            let message =
                format_args!("'{name}' version {version} is not well, so it gets new workers");
            manager.shared.log.write(Level::Warning, message);
        }
        if refusal.is_none() && hung.is_empty() && is_same(None) && repository.serves(name, None) {
            repository.note_reload(name, None);
            for model in repository.models(None) {
                model.cache.iter().filter(|_| model.includes(name)).for_each(|cache| cache.clear());
            }
            return Ok(());
        }
        // A client may send back the config that it was served, with all that the load filled in.
        let served = || repository.model(name, "").map(|model| model.settings()).ok();
        if refusal.is_none()
            && old
                .as_ref()
                .is_some_and(|old| source.differs_only_in_instances(&old.source, served()))
            && self.resize(load)?
        {
            return Ok(());
        }
        let unchanged = |version: i64| {
            let is_good = is_same(Some(version)) && repository.serves(name, Some(version));
            let model = repository.model(name, &version.to_string()).ok();
            model.filter(|it| is_good && !hung.contains(&it.version))
        };
        let versions = match refusal {
            Some(cause) => Err(cause),
            None if manager.shared.shutdown.is_stopping() => Err(LoadError::Stopping.to_string()),
            None => self.attempt(load, unchanged),
        };
        if let Err(cause) = load.check() {
            manager
                .shared
                .log
                .write(Level::Warning, format_args!("stopped loading '{name}': {cause}"));
            return Err(cause);
        }
        if let Some(cause) =
            first_error(&versions).filter(|_| old.is_some_and(|it| it.generation > 0))
        {
            self.report_reload(name, &format!("{cause}; what was loaded goes on serving"));
            return Err(cause.into());
        }
        self.install(name, source.clone(), versions, step_generations, is_named)
    }

    /// Adds or removes workers, and leaves the others running. False if that would not be enough.
    fn resize(self, load: &PendingLoad) -> Result<bool, LoadError> {
        let (manager, name) = (self.manager, &*load.name);
        let models = manager.repository.models(Some(name));
        if !manager.repository.serves(name, None) {
            return Ok(false);
        }
        match manager.loader(&load.source, &|| load.check()).resize(&models) {
            Ok(true) => {}
            Err(LoadError::Failed(cause)) => {
                self.report_reload(name, &format!("{cause}; what was loaded goes on serving"));
                return Err(cause.into());
            }
            outcome => return outcome,
        }
        if let Some(record) = locked(&manager.records).get_mut(name) {
            record.source = load.source.clone();
        }
        manager.repository.note_reload(name, None);
        manager.shared.log.write(Level::Info, format_args!("changed the instances of '{name}'"));
        Ok(true)
    }

    /// Starts over with new workers if the load is slow and the same is asked for again. Each
    /// attempt gets twice the time of the last, so a client that retries cannot starve a slow load.
    fn attempt(
        self,
        load: &PendingLoad,
        unchanged: impl Fn(i64) -> Option<Arc<Model>>,
    ) -> Result<Versions, String> {
        let clock = &self.manager.shared.clock;
        let mut timeout = HANG_THRESHOLD;
        loop {
            let (started, starts_over) = (clock.now(), Cell::new(false));
            let wanted = || {
                load.check()?;
                starts_over.set(load.is_repeated.load(Relaxed) && clock.since(started) > timeout);
                if starts_over.get() { Err(LoadError::StartsOver) } else { Ok(()) }
            };
            let versions = self.manager.loader(&load.source, &wanted).load(&unchanged);
            if !starts_over.get() {
                return versions;
            }
            load.is_repeated.store(false, Relaxed);
            timeout = 2 * clock.since(started);
            let name = &load.name;
            let message =
                format_args!("'{name}' was asked for again, so its slow load starts over");
            self.manager.shared.log.write(Level::Warning, message);
        }
    }

    /// The caller has the name's lock.
    fn install(
        self,
        name: &str,
        source: Arc<Source>,
        versions: Result<Versions, String>,
        step_generations: Vec<u64>,
        is_named: bool,
    ) -> Result<(), LoadError> {
        let manager = self.manager;
        if manager.shared.shutdown.is_stopping() {
            return Err(LoadError::Stopping);
        }
        let first_error = first_error(&versions);
        let serves = versions.iter().flatten().any(|(_, model)| model.is_ok());
        let generation = if serves { manager.next_generation() } else { 0 };
        let (was_named, mut in_use) =
            self.record(name).map(|old| (old.is_named, old.in_use)).unwrap_or_default();
        in_use.retain(|it| it.strong_count() > 0 && it.as_ptr() != Arc::as_ptr(&source));
        in_use.push(Arc::downgrade(&source));
        manager.repository.install(name, versions);
        let is_named = is_named || was_named;
        let unfit_generations = Vec::new();
        let record = ModelRecord {
            source,
            generation,
            step_generations,
            unfit_generations,
            is_named,
            in_use,
        };
        locked(&manager.records).insert(name.into(), record);
        match &first_error {
            Some(cause) => self.report(name, cause),
            None if manager.has_started() => {
                manager.shared.log.write(Level::Info, format_args!("successfully loaded '{name}'"));
            }
            None => {}
        }
        first_error.map_or(Ok(()), |cause| Err(cause.into()))
    }

    fn report(self, name: &str, cause: &str) {
        self.manager.metrics.failed_loads.fetch_add(1, Relaxed);
        self.manager
            .shared
            .log
            .write(Level::Error, format_args!("failed to load '{name}': {cause}"));
    }

    /// Reports a failure after which the model serves on.
    pub fn report_reload(self, name: &str, cause: &str) {
        self.manager.repository.note_reload(name, Some(cause));
        self.report(name, cause);
    }

    /// Requests that it has taken still end as they would have.
    pub fn unload(self, name: &str, with_steps: bool) -> Result<(), LoadError> {
        let removed = self.remove(name, with_steps);
        self.revisit_ensembles(&BTreeSet::new());
        removed
    }

    /// Unloads a model if all its versions pass `test`, and returns whether it did.
    pub fn evict(self, name: &str, why: &str, test: impl Fn(&Arc<Model>) -> bool) -> bool {
        let manager = self.manager;
        let Some(_guard) = manager.names.try_lock(name) else { return false };
        let Some(record) = self.record(name) else { return false };
        let held = record.in_use.into_iter().map(|it| it as InUse).collect();
        let is_unloaded = manager.repository.unload_if(name, held, test);
        if is_unloaded {
            locked(&manager.records).remove(name);
            manager.shared.log.write(Level::Info, format_args!("unloading '{name}': {why}"));
        }
        is_unloaded
    }

    fn remove(self, name: &str, with_steps: bool) -> Result<(), LoadError> {
        let (manager, records) = (self.manager, &self.manager.records);
        let guard = manager.names.lock(name, Purpose::Unload, self.requester)?;
        let Some(record) = locked(records).remove(name) else { return Ok(()) };
        manager.repository.unload(name, record.in_use.into_iter().map(|it| it as InUse).collect());
        manager.shared.log.write(Level::Info, format_args!("unloading '{name}'"));
        drop(guard);
        let is_spare = |step: &str| {
            let records = locked(records);
            records.get(step).is_some_and(|it| !it.is_named)
                && records.values().all(|it| !it.source.steps().contains(&step))
        };
        let steps = record.source.steps().into_iter();
        steps.filter(|step| with_steps && is_spare(step)).try_for_each(|it| self.remove(it, true))
    }

    /// Checks each ensemble whose steps have changed against them, with the config that it has.
    /// It leaves those that are `unfinished`, or have such a step.
    fn revisit_ensembles(self, unfinished: &BTreeSet<String>) {
        let (manager, records) = (self.manager, &self.manager.records);
        let ensembles = |(name, it): (&String, &ModelRecord)| {
            let steps = it.source.steps();
            let is_settled = steps.iter().chain([&&**name]).all(|&it| !unfinished.contains(it));
            (is_settled && !steps.is_empty()).then(|| (name.clone(), it.source.clone()))
        };
        let ensembles = locked(records).iter().filter_map(ensembles).collect();
        let stale = |name: &str| {
            self.record(name).filter(|it| {
                ![&it.step_generations, &it.unfit_generations]
                    .contains(&&self.step_generations(&it.source))
            })
        };
        let jobs = order::sort(ensembles);
        for Job { name, refusal, .. } in jobs.iter().filter(|job| stale(&job.name).is_some()) {
            let guard = manager.names.lock(name, Purpose::Refit, self.requester);
            let (Ok(_guard), Some(record)) = (guard, stale(name)) else { continue };
            let step_generations = self.step_generations(&record.source);
            if record.source.steps().iter().any(|step| manager.repository.is_unloaded(step)) {
                // As in Triton, it goes and comes back with its step.
                manager.repository.unload(name, Vec::new());
                let record = ModelRecord { generation: 0, step_generations, ..record };
                locked(records).insert(name.clone(), record);
                continue;
            }
            let load = || manager.loader(&record.source, &|| Ok(())).load(|_| None);
            let versions = refusal.clone().map_or_else(load, Err);
            if let Some(cause) = first_error(&versions).filter(|_| record.generation > 0) {
                self.report_reload(
                    name,
                    &format!("{cause}; it goes on serving with its old steps"),
                );
                let record = ModelRecord { unfit_generations: step_generations, ..record };
                locked(records).insert(name.clone(), record);
            } else {
                let _ = self.install(name, record.source, versions, step_generations, false);
            }
        }
    }
}

/// Why not every version loaded.
fn first_error(versions: &Result<Versions, String>) -> Option<String> {
    match versions {
        Err(cause) => Some(cause.clone()),
        Ok(versions) => versions.iter().find_map(|(version, model)| {
            model
                .as_ref()
                .err()
                .map(|it| format!("version {version} is at UNAVAILABLE state: {it}"))
        }),
    }
}
