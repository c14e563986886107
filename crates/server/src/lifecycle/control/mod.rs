//! Which models are loaded: at the start, on request, or as their folders change.
//!
//! All of this waits on files and workers, so none of it may run on a network thread.

mod health;
mod keyed_lock;
mod load_op;
mod order;
mod poll;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Deserialize;
use tensorferry_protocol::control::Overrides;
use tensorferry_protocol::schema::repository_index_response::ModelIndex;
use tensorferry_protocol::{Code, Result, invalid};

use self::keyed_lock::KeyedLock;
use self::load_op::{LoadOp, ModelRecord, Sources};
use super::files::layout;
use super::files::source::{Source, discover};
use crate::base::log::Level;
use crate::base::memory::Charge;
use crate::base::sync::locked;
use crate::model::repository::READY;
use crate::run::Context;

/// A config in JSON can take this many times its size while it is parsed.
const CONFIG_GROWTH: usize = 128;

/// Triton's `--model-control-mode`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    None,
    Explicit,
    Poll,
}

#[derive(Default)]
pub struct Control {
    records: Mutex<BTreeMap<String, ModelRecord>>,
    names: KeyedLock,
    latest_generation: AtomicU64,
    has_started: AtomicBool,
}

impl Control {
    /// Removes the files that load requests brought.
    pub fn clear(&self) {
        locked(&self.records).clear();
    }

    fn next_generation(&self) -> u64 {
        self.latest_generation.fetch_add(1, Relaxed) + 1
    }

    fn has_started(&self) -> bool {
        self.has_started.load(Relaxed)
    }
}

/// Loads the models that the server starts with. One that fails is kept, with the reason.
pub fn start(context: &Arc<Context>) -> Result<(), String> {
    let options = &context.options;
    let (folders, mut sources) = (discover(options)?, Sources::new());
    let misplaced = || {
        let nested = || folders.values().flatten().find_map(|it| layout::nested_model(it));
        let roots = options.model_repository.iter().flat_map(std::path::absolute);
        roots.filter_map(|it| layout::why_no_repository(&it)).next().or_else(nested)
    };
    for link in options.model_repository.iter().flat_map(|root| layout::dangling_links(root)) {
        let warning = format_args!("{} is skipped: it is a link to nothing", link.display());
        context.log.write(Level::Warning, warning);
    }
    if folders.is_empty() {
        if let Some(cause) = misplaced() {
            return Err(cause);
        }
        if options.model_control_mode == Mode::None {
            context.log.write(Level::Warning, "--model-repository holds no model's folder");
        }
    }
    for name in options.load_model.clone().unwrap_or_else(|| folders.keys().cloned().collect()) {
        let absent = || {
            let hint = misplaced().map(|cause| format!(": {cause}")).unwrap_or_default();
            format!("--load-model names '{name}', which is in no model repository{hint}")
        };
        let folder = folders.get(&name).ok_or_else(absent)?.clone()?;
        let source = Source::in_repository(options, &name, &folder);
        sources.insert(name, Arc::new(source));
    }
    let seen =
        sources.iter().map(|(name, it)| (name.clone(), Ok(it.fingerprint.clone()))).collect();
    let op = LoadOp { context, requester: None };
    let failures = op.load(sources.clone(), &folders);
    // A warm-up may have called a model that was still loading.
    sources.retain(|name, source| failures.contains_key(name) && source.warms_up());
    op.load(sources, &folders);
    context.control.has_started.store(true, Relaxed);
    if options.model_control_mode == Mode::Poll {
        let (theirs, period) =
            (context.clone(), Duration::from_secs_f64(options.repository_poll_secs));
        context.spawn("poll", move || poll::run(&theirs, period, seen))?;
    }
    Ok(())
}

/// Refuses to load or unload, unless the mode allows it.
pub fn permit(context: &Context) -> Result<()> {
    match context.options.model_control_mode {
        Mode::Explicit => Ok(()),
        Mode::None | Mode::Poll => Err(Code::Unavailable.because(
            "explicit model load / unload is not allowed if polling is enabled, or with no model \
             control; start the server with --model-control-mode=explicit",
        )),
    }
}

/// Returns once the model serves. `requester` is the model that asks, if it is itself loading.
pub fn load(
    context: &Arc<Context>,
    name: &str,
    overrides: Overrides,
    requester: Option<&str>,
) -> Result<()> {
    permit(context)?;
    let folders = discover(&context.options).map_err(|cause| Code::Internal.because(cause))?;
    let (mut charge, len) = (Charge::default(), overrides.config.as_ref().map_or(0, String::len));
    context.budget.reserve(&mut charge, CONFIG_GROWTH * len).map_err(|cause| {
        cause
            .code
            .because(format_args!("failed to load '{name}', its config is too large: {cause}"))
    })?;
    let source = Source::requested(&context.options, &folders, name, overrides)?;
    drop(charge);
    let named = Sources::from([(name.into(), Arc::new(source))]);
    match (LoadOp { context, requester }).load(named, &folders).remove(name) {
        None => Ok(()),
        Some(cause) if context.is_stopping() => Err(Code::Unavailable.because(cause)),
        Some(cause) => Err(invalid!("load failed for model '{name}': {cause}")),
    }
}

/// Returns once the model takes no more requests. As in Triton, it need not have been loaded.
pub fn unload(
    context: &Arc<Context>,
    name: &str,
    with_steps: bool,
    requester: Option<&str>,
) -> Result<()> {
    permit(context)?;
    LoadOp { context, requester }.unload(name, with_steps).map_err(|cause| invalid!("{cause}"))
}

/// The state of each model that is loaded or could be.
pub fn index(context: &Context, only_ready: bool) -> Vec<ModelIndex> {
    // What is loaded can be listed even while the repository cannot be read.
    let on_disk = discover(&context.options).unwrap_or_default();
    let mut rows = context.repository.index(|name| on_disk.contains_key(name));
    let loading = context.control.names.busy();
    let mut unlisted: BTreeSet<_> = on_disk.keys().chain(&loading).collect();
    rows.iter().for_each(|row| _ = unlisted.remove(&row.name));
    rows.extend(unlisted.into_iter().map(|it| ModelIndex { name: it.clone(), ..<_>::default() }));
    for row in rows.iter_mut().filter(|row| row.state != READY && loading.contains(&row.name)) {
        (row.state, row.reason) = ("LOADING".into(), String::new());
    }
    rows.retain(|row| !only_ready || row.state == READY);
    rows.sort_by(|a, b| a.name.cmp(&b.name));
    rows
}

/// Runs `work` off the network's threads. It goes on even if the client leaves.
pub async fn run_blocking<T: Send + 'static>(
    context: &Arc<Context>,
    work: impl FnOnce(&Arc<Context>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let context = context.clone();
    let done = tokio::task::spawn_blocking(move || work(&context)).await;
    done.map_err(|error| Code::Internal.because(error))?
}
