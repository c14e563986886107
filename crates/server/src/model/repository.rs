//! The models of the server, by name.
//!
//! A model lives while it is listed here or a request holds it. So to replace or remove an entry
//! is all that a reload or an unload has to do: what is in flight ends where it began.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use futures_util::future::join_all;
use tensorferry_protocol::schema::repository_index_response::ModelIndex;
use tensorferry_protocol::{Code, Failure, Result, invalid};

use super::Model;
use crate::base::one_line;

pub const READY: &str = "READY";
const UNAVAILABLE: &str = "UNAVAILABLE";

/// A name from a client is only ever looked up. It never becomes a path.
#[derive(Default)]
pub struct Repository(RwLock<Entries>);

/// Each version that the policy chose, loaded or with the reason why not.
pub type Versions = Vec<(i64, Result<Arc<Model>, String>)>;

type Entries = BTreeMap<String, Entry>;

/// Something that a model's workers hold until they have ended.
pub type InUse = Weak<dyn Send + Sync>;

enum Entry {
    Wanted(Result<Versions, String>, Failures),
    /// Its last versions, and what its workers hold until they have ended.
    Unloaded(Vec<i64>, Vec<InUse>),
}

/// What has failed since a model was loaded, for the index.
#[derive(Default)]
struct Failures {
    reload: Option<String>,
    /// By version.
    restarts: BTreeMap<String, String>,
}

impl Entry {
    fn versions(&self) -> &[(i64, Result<Arc<Model>, String>)] {
        match self {
            Self::Wanted(Ok(versions), _) => versions,
            _ => &[],
        }
    }

    fn loaded(&self) -> impl Iterator<Item = &Arc<Model>> {
        self.versions().iter().filter_map(|(_, model)| model.as_ref().ok())
    }

    fn has(&self, model: &Arc<Model>) -> bool {
        self.loaded().any(|it| Arc::ptr_eq(it, model))
    }

    fn rows(&self, name: &str) -> Vec<ModelIndex> {
        let row = |version: Option<&i64>, state: &str, reason: &str| ModelIndex {
            name: name.into(),
            version: version.map(i64::to_string).unwrap_or_default(),
            state: state.into(),
            reason: reason.into(),
        };
        match self {
            Self::Wanted(Err(reason), _) => vec![row(None, UNAVAILABLE, reason)],
            Self::Wanted(Ok(versions), failures) => {
                let reload = failures.reload.as_ref().map(|it| format!("a reload failed: {it}"));
                let rows = versions.iter().map(|(version, model)| {
                    let problem = problem(model);
                    let restart = failures.restarts.get(&version.to_string()).map(String::as_str);
                    let reasons: Vec<_> =
                        [problem, restart, reload.as_deref()].into_iter().flatten().collect();
                    let state = if problem.is_none() { READY } else { UNAVAILABLE };
                    row(Some(version), state, &reasons.join("; "))
                });
                rows.collect()
            }
            Self::Unloaded(versions, _) => {
                let (state, reason) =
                    if self.is_unloading() { ("UNLOADING", "") } else { (UNAVAILABLE, "unloaded") };
                versions.iter().map(|version| row(Some(version), state, reason)).collect()
            }
        }
    }

    fn is_unloading(&self) -> bool {
        matches!(self, Self::Unloaded(_, held) if held.iter().any(|it| it.strong_count() > 0))
    }

    /// Whether every version serves, or the one that is given.
    fn is_ready(&self, version: Option<i64>) -> bool {
        let versions = self.versions().iter();
        let mut meant = versions.filter(|it| version.is_none_or(|one| one == it.0)).peekable();
        meant.peek().is_some() && meant.all(|(_, model)| problem(model).is_none())
    }
}

/// Why a version does not serve.
fn problem(model: &Result<Arc<Model>, String>) -> Option<&str> {
    match model {
        Err(reason) => Some(reason),
        Ok(model) if model.executor.has_worker() => None,
        Ok(_) => Some("its worker died and is restarting"),
    }
}

/// The error for a request that has no model to go to.
pub fn not_found(name: &str, why: impl Display) -> Failure {
    Code::NotFound.because(format_args!("Request for unknown model: '{name}' {why}"))
}

fn unavailable(name: &str, reason: &str) -> Failure {
    not_found(name, format_args!("has no available versions: {reason}"))
}

fn listed<'a>(entries: &'a Entries, name: &str) -> Result<&'a Versions> {
    match entries.get(name).ok_or_else(|| not_found(name, "is not found"))? {
        Entry::Wanted(versions, _) => versions.as_ref().map_err(|it| unavailable(name, it)),
        Entry::Unloaded(..) => Err(unavailable(name, "it was unloaded")),
    }
}

/// One of a model's versions. An empty `version` means the highest.
pub fn choose(name: &str, versions: &Versions, version: &str) -> Result<Arc<Model>> {
    let found = match version {
        "" | "-1" => versions.iter().rfind(|(_, it)| it.is_ok()).or(versions.last()),
        _ => {
            let number = version.parse::<i64>();
            let number = number.map_err(|_| invalid!("invalid model version '{version}'"))?;
            versions.iter().find(|(it, _)| *it == number)
        }
    };
    let absent = || not_found(name, format_args!("version {version} is not found"));
    found.ok_or_else(absent)?.1.as_ref().cloned().map_err(|it| unavailable(name, it))
}

impl Repository {
    fn read(&self) -> RwLockReadGuard<'_, Entries> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Entries> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Puts a model in the place of any other of its name.
    pub fn install(&self, name: &str, versions: Result<Versions, String>) {
        let old = self.write().insert(name.into(), Entry::Wanted(versions, <_>::default()));
        // Only now, with the lock released.
        drop(old);
    }

    /// Puts the cause of a failed reload in the index, or takes it out.
    pub fn note_reload(&self, name: &str, cause: Option<&str>) {
        if let Some(Entry::Wanted(_, failures)) = self.write().get_mut(name) {
            failures.reload = cause.map(String::from);
        }
    }

    /// Puts the cause of a failed restart in the index, or takes it out.
    pub fn note_restart(&self, model: &Arc<Model>, cause: Option<&str>) {
        let mut entries = self.write();
        let entry = entries.get_mut(&model.signature.model).filter(|it| it.has(model));
        if let Some(Entry::Wanted(_, Failures { restarts, .. })) = entry {
            match cause {
                Some(cause) => restarts.insert(model.version.clone(), cause.into()),
                None => restarts.remove(&model.version),
            };
        }
    }

    /// The models that serve on after their last reload failed.
    pub fn failed_reloads(&self) -> Vec<String> {
        let failed = |(name, entry): (&String, &Entry)| {
            matches!(entry, Entry::Wanted(_, it) if it.reload.is_some()).then(|| name.clone())
        };
        self.read().iter().filter_map(failed).collect()
    }

    /// Whether a model has been neither replaced nor unloaded.
    pub fn is_current(&self, model: &Arc<Model>) -> bool {
        self.read().get(&model.signature.model).is_some_and(|it| it.has(model))
    }

    /// The index lists the model as unloading while any of `held` lives.
    pub fn unload(&self, name: &str, held: Vec<InUse>) {
        self.unload_if(name, held, |_| true);
    }

    /// Unloads a model if all its versions pass `test`. No request can get one meanwhile.
    pub fn unload_if(
        &self,
        name: &str,
        held: Vec<InUse>,
        test: impl Fn(&Arc<Model>) -> bool,
    ) -> bool {
        let old = self.write().get_mut(name).filter(|it| it.loaded().all(test)).map(|entry| {
            let versions = match &*entry {
                Entry::Unloaded(versions, _) => versions.clone(),
                wanted => wanted.versions().iter().map(|it| it.0).collect(),
            };
            std::mem::replace(entry, Entry::Unloaded(versions, held))
        });
        old.is_some()
    }

    /// Whether workers of an unloaded model have yet to end.
    pub fn is_unloading(&self, name: &str) -> bool {
        self.read().get(name).is_some_and(Entry::is_unloading)
    }

    pub fn is_unloaded(&self, name: &str) -> bool {
        matches!(self.read().get(name), Some(Entry::Unloaded(..)))
    }

    /// Whether every version of a model has a worker, or the one that is given.
    pub fn serves(&self, name: &str, version: Option<i64>) -> bool {
        self.read().get(name).is_some_and(|entry| entry.is_ready(version))
    }

    /// The loaded versions of one model, or of all.
    pub fn models(&self, name: Option<&str>) -> Vec<Arc<Model>> {
        match name {
            Some(name) => {
                self.read().get(name).into_iter().flat_map(Entry::loaded).cloned().collect()
            }
            None => self.read().values().flat_map(Entry::loaded).cloned().collect(),
        }
    }

    /// Forgets every model.
    pub fn clear(&self) {
        self.write().clear();
    }

    /// An empty `version` means the highest.
    pub fn model(&self, name: &str, version: &str) -> Result<Arc<Model>> {
        choose(name, listed(&self.read(), name)?, version)
    }

    /// All that is listed for a model, or why nothing is.
    pub fn versions(&self, name: &str) -> Result<Versions> {
        listed(&self.read(), name).cloned()
    }

    /// Like [`Self::versions`], if any of them is loaded.
    pub fn serving_versions(&self, name: &str) -> Option<Versions> {
        self.versions(name).ok().filter(|all| all.iter().any(|it| it.1.is_ok()))
    }

    /// Asks the models that have an `is_ready`.
    pub async fn all_pass_probes(&self) -> bool {
        let models = self.models(None);
        !join_all(models.iter().map(|model| model.is_ready())).await.contains(&false)
    }

    pub fn all_are_ready(&self) -> bool {
        self.read().values().all(|it| matches!(it, Entry::Unloaded(..)) || it.is_ready(None))
    }

    /// The state of each version of each model. One that has been unloaded is listed only while it
    /// `could_return`.
    pub fn index(&self, could_return: impl Fn(&str) -> bool) -> Vec<ModelIndex> {
        let is_listed = |(name, entry): &(&String, &Entry)| {
            matches!(entry, Entry::Wanted(..)) || entry.is_unloading() || could_return(name)
        };
        self.read().iter().filter(is_listed).flat_map(|(name, entry)| entry.rows(name)).collect()
    }

    /// The index for people.
    pub fn table(&self) -> String {
        let rows = self.index(|_| false).into_iter().map(|row| {
            let reason =
                if row.reason.is_empty() { row.reason } else { format!(": {}", row.reason) };
            [one_line(&row.name), row.version, row.state + &one_line(&reason)]
        });
        let rows: Vec<_> =
            [["Model", "Version", "Status"].map(String::from)].into_iter().chain(rows).collect();
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let (names, versions) = (width(0).unwrap_or(0), width(1).unwrap_or(0));
        rows.iter().fold(String::new(), |mut table, [name, version, status]| {
            let _ = writeln!(table, "{name:names$}  {version:versions$}  {status}");
            table
        })
    }
}
