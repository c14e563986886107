//! On-demand mode: a model loads at its first request, and `eviction` unloads it again.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tensorferry_protocol::{Code, Result};
use tokio::sync::Semaphore;
use walkdir::WalkDir;

use super::load_op::{LoadOp, Sources};
use super::{ModelManager, eviction};
use crate::base::{Options, locked, run_blocking};
use crate::lifecycle::files::layout;
use crate::lifecycle::files::source::{Folders, Source, discover};
use crate::model::repository::not_found;
use crate::model::{Demand, Versions};
use crate::process::LoadError;

/// Unchanged files that failed to load are not tried again sooner than this.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// A load that takes longer lets the next one begin, since it may never end.
const TURN_TIMEOUT: Duration = Duration::from_secs(30);

type Load = Shared<BoxFuture<'static, Result<Versions>>>;

pub struct OnDemand {
    /// The loads that requests wait for, by the model's name.
    loads: Mutex<HashMap<String, Load>>,
    turns: Semaphore,
    failed_at: Mutex<HashMap<String, Instant>>,
    reservations: Mutex<Vec<Weak<Reservation>>>,
    /// The memory that each model took when it was last measured.
    pub(super) sizes: Mutex<HashMap<String, u64>>,
}

/// What a load under way needs. None of these models may be unloaded meanwhile.
pub(super) struct Reservation {
    /// The model and its steps, each with the memory that it is expected to take.
    pub models: Vec<(String, u64)>,
}

impl OnDemand {
    pub fn new(options: &Options) -> Self {
        // Under a limit, each load must see what the one before it took.
        let turns = options.model_memory_limit.map_or(options.model_load_thread_count, |_| 1);
        let (loads, failed_at, reservations, sizes) = Default::default();
        Self { loads, turns: Semaphore::new(turns), failed_at, reservations, sizes }
    }

    pub(super) fn reservations(&self) -> Vec<Arc<Reservation>> {
        locked(&self.reservations).iter().filter_map(Weak::upgrade).collect()
    }

    fn reserve(&self, sources: &Sources) -> Arc<Reservation> {
        let size = |(name, source): (&String, &Arc<Source>)| {
            let known = locked(&self.sizes).get(name).copied();
            (name.clone(), known.unwrap_or_else(|| size_on_disk(source)))
        };
        let reservation = Arc::new(Reservation { models: sources.iter().map(size).collect() });
        let mut all = locked(&self.reservations);
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&reservation));
        reservation
    }
}

/// The versions of a model, once it is loaded. The load goes on if its clients leave.
pub async fn versions(
    manager: Arc<ModelManager>,
    name: String,
    demand: Demand,
) -> Result<Versions> {
    if let Some(versions) = manager.repository.serving_versions(&name) {
        return Ok(versions);
    }
    let runtime = manager.shared.runtime.clone();
    let stopped = |_| Err(Code::Unavailable.because("the server is stopping"));
    if let Demand::Loading(_) = demand {
        // The caller's own load may be the very one that it would wait for.
        let load = runtime.spawn_blocking(move || load(&manager, &name, &demand));
        return load.await.unwrap_or_else(stopped);
    }
    let start = || {
        let task = runtime.spawn(load_in_turn(manager.clone(), name.clone(), demand));
        task.map(move |outcome| outcome.unwrap_or_else(stopped)).boxed().shared()
    };
    let load = locked(&manager.on_demand.loads).entry(name.clone()).or_insert_with(start).clone();
    load.await
}

async fn load_in_turn(
    manager: Arc<ModelManager>,
    name: String,
    demand: Demand,
) -> Result<Versions> {
    // A caller holds a worker meanwhile. An unknown name, or one that just failed, needs no load.
    let needs_turn = matches!(demand, Demand::Client)
        && could_load(manager.clone(), name.clone(), String::new()).await;
    let (loader, loaded) = (manager.clone(), name.clone());
    let mut load = Box::pin(run_blocking(move || load(&loader, &loaded, &demand)));
    let outcome = if needs_turn {
        let turn = manager.on_demand.turns.acquire().await;
        let in_time = tokio::time::timeout(TURN_TIMEOUT, &mut load).await;
        drop(turn);
        in_time.ok()
    } else {
        None
    };
    let outcome = match outcome {
        Some(outcome) => outcome,
        None => load.await,
    };
    locked(&manager.on_demand.loads).remove(&name);
    outcome
}

/// Tries again if a load or an unload that somebody asked for got in the way of waiting requests.
fn load(manager: &Arc<ModelManager>, name: &str, demand: &Demand) -> Result<Versions> {
    loop {
        if let Some(versions) = try_load(manager, name, demand)? {
            return Ok(versions);
        }
        let has_waiters = |load: &Load| load.strong_count() > Some(1);
        if !locked(&manager.on_demand.loads).get(name).is_none_or(has_waiters) {
            return Err(Code::Unavailable.because(format_args!("'{name}' was unloaded")));
        }
    }
}

fn try_load(manager: &Arc<ModelManager>, name: &str, demand: &Demand) -> Result<Option<Versions>> {
    let (options, repository) = (&manager.shared.options, &manager.repository);
    let folders = discover(options).map_err(|cause| Code::Internal.because(cause))?;
    let folder = folders.get(name).ok_or_else(|| not_found(name, "is not found"))?;
    folder.clone().map_err(|cause| not_found(name, cause))?;
    let sources = with_steps(options, &folders, name);
    let _reservation = manager.on_demand.reserve(&sources);
    if let Some(versions) = repository.serving_versions(name) {
        return Ok(Some(versions));
    }
    if has_just_failed(manager, name, &sources) {
        return repository.versions(name).map(Some);
    }
    eviction::make_room(manager, matches!(demand, Demand::Client));
    // With a requester, even a nameless one, it never makes a slow step's load start over.
    let requester = Some(if let Demand::Loading(model) = demand { &**model } else { "" });
    let named = Sources::from([(name.into(), sources[name].clone())]);
    let failures = LoadOp { manager, requester }.load(named, &folders);
    let versions = repository.serving_versions(name);
    let was_in_the_way =
        |it: &_| matches!(it, LoadError::CancelledByLoad | LoadError::CancelledByUnload);
    if let Some(cause) = failures.get(name)
        && versions.is_none()
        && !failures.values().any(was_in_the_way)
    {
        locked(&manager.on_demand.failed_at).insert(name.into(), manager.shared.clock.now());
        return Err(not_found(name, format_args!("has no available versions: {cause}")));
    }
    eviction::make_room(manager, false);
    Ok(versions)
}

/// Whether a request for a model that is not loaded would load it.
pub async fn could_load(manager: Arc<ModelManager>, name: String, version: String) -> bool {
    let runtime = manager.shared.runtime.clone();
    let check = move || {
        let (options, folders) = (&manager.shared.options, discover(&manager.shared.options).ok()?);
        let (present, _) = layout::versions(folders.get(&name)?.as_ref().ok()?).ok()?;
        let exists = version.is_empty() || present.iter().any(|it| it.to_string() == version);
        Some(exists && !has_just_failed(&manager, &name, &with_steps(options, &folders, &name)))
    };
    runtime.spawn_blocking(check).await.is_ok_and(|it| it == Some(true))
}

fn has_just_failed(manager: &ModelManager, name: &str, sources: &Sources) -> bool {
    let failed_at = locked(&manager.on_demand.failed_at).get(name).copied();
    let is_unchanged = |(name, source): (&String, &Arc<Source>)| {
        locked(&manager.records).get(name).is_some_and(|it| it.source.matches(source, None))
    };
    failed_at.is_some_and(|time| manager.shared.clock.since(time) < RETRY_INTERVAL)
        && sources.iter().all(is_unchanged)
}

/// A model, and the steps that it has at any depth.
fn with_steps(options: &Options, folders: &Folders, name: &str) -> Sources {
    let (mut sources, mut pending) = (Sources::new(), BTreeSet::from([name.to_owned()]));
    while let Some(name) = pending.pop_first() {
        if let (Some(Ok(folder)), false) = (folders.get(&name), sources.contains_key(&name)) {
            let source = Source::in_repository(options, &name, folder);
            pending.extend(source.steps().into_iter().map(String::from));
            sources.insert(name, Arc::new(source));
        }
    }
    sources
}

/// The size of the highest version's files: a guess at the memory of a model never yet loaded.
fn size_on_disk(source: &Source) -> u64 {
    let highest = layout::versions(&source.folder).ok().and_then(|it| it.0.into_iter().max());
    let walk =
        WalkDir::new(source.folder.join(highest.unwrap_or(1).to_string())).follow_links(true);
    let files = walk.into_iter().flatten().filter_map(|entry| entry.metadata().ok());
    files.filter(|it| it.is_file()).map(|it| it.len()).sum()
}
