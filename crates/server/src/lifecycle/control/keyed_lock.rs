//! One load or unload at a time for each name, and any number of names at once.
//!
//! The newest request for a name decides, so it calls off the loads that it would only undo.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, Weak};

use crate::base::{POLL_INTERVAL, locked};
use crate::lifecycle::files::source::Source;
use crate::process::LoadError;

#[derive(Default)]
pub struct KeyedLock {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    taken: BTreeSet<String>,
    /// A model that is loading, and one whose lock it has or waits for. They form no circle.
    needs: Vec<(String, String)>,
    loads: Vec<Weak<PendingLoad>>,
    /// The names that an unload waits for. Any load that is still wanted came later.
    unloads: Vec<String>,
}

/// A load of one model, from when it is asked for until it ends.
pub struct PendingLoad {
    pub name: String,
    pub source: Arc<Source>,
    /// Set when the same is asked for again.
    pub is_repeated: AtomicBool,
    cancellation: OnceLock<LoadError>,
}

impl PendingLoad {
    /// Fails once the load is called off.
    pub fn check(&self) -> Result<(), LoadError> {
        self.cancellation.get().cloned().map_or(Ok(()), Err)
    }
}

pub struct KeyGuard<'a> {
    lock: &'a KeyedLock,
    name: &'a str,
    requester: Option<&'a str>,
}

/// What a name's lock is taken for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    Load(&'a PendingLoad),
    Unload,
    /// Fitting an ensemble to its steps.
    Refit,
}

impl KeyedLock {
    /// Records that a load is asked for. A `requester` calls nothing off, as that could be its own
    /// load.
    pub fn announce(
        &self,
        name: &str,
        source: Arc<Source>,
        requester: Option<&str>,
    ) -> Arc<PendingLoad> {
        let mut state = locked(&self.state);
        for earlier in state.loads().filter(|it| it.name == name && requester.is_none()) {
            if earlier.source.matches(&source, None) {
                earlier.is_repeated.store(true, Relaxed);
            } else {
                let _ = earlier.cancellation.set(LoadError::CancelledByLoad);
            }
        }
        let (is_repeated, cancellation) = <_>::default();
        let load = Arc::new(PendingLoad { name: name.into(), source, is_repeated, cancellation });
        state.loads.retain(|it| it.strong_count() > 0);
        state.loads.push(Arc::downgrade(&load));
        self.changed.notify_all();
        load
    }

    /// `requester` is the model whose own load waits for this, as when its `initialize` loads
    /// another.
    pub fn lock<'a>(
        &'a self,
        name: &'a str,
        purpose: Purpose,
        requester: Option<&'a str>,
    ) -> Result<KeyGuard<'a>, LoadError> {
        let mut state = locked(&self.state);
        if let Some(requester) = requester {
            if state.waits_for(name, requester) {
                return Err(LoadError::Deadlock { requester: requester.into(), name: name.into() });
            }
            state.needs.push((requester.into(), name.into()));
        }
        if let (Purpose::Unload, None) = (purpose, requester) {
            for load in state.loads().filter(|it| it.name == name) {
                let _ = load.cancellation.set(LoadError::CancelledByUnload);
            }
            state.unloads.push(name.into());
            self.changed.notify_all();
        }
        loop {
            let mut must_wait = state.taken.contains(name);
            if let Purpose::Load(load) = purpose {
                load.check().inspect_err(|_| state.forget_need(requester, name))?;
                must_wait |= state.unloads.iter().any(|it| it == name);
                must_wait |= requester.is_none() && state.is_loading_a_step_of(load);
            }
            if !must_wait {
                break;
            }
            // Nothing tells of a load that has ended.
            state = self
                .changed
                .wait_timeout(state, POLL_INTERVAL)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
        if let (Purpose::Unload, None) = (purpose, requester) {
            remove_one(&mut state.unloads, |it| it == name);
        }
        state.taken.insert(name.into());
        Ok(KeyGuard { lock: self, name, requester })
    }

    /// Takes a name's lock, unless anything else has it or wants it.
    pub fn try_lock<'a>(&'a self, name: &'a str) -> Option<KeyGuard<'a>> {
        let mut state = locked(&self.state);
        let is_free = state.loads().all(|it| it.name != name) && state.taken.insert(name.into());
        is_free.then(|| KeyGuard { lock: self, name, requester: None })
    }

    /// The names that are being loaded or unloaded, or wait to be loaded.
    pub fn busy(&self) -> BTreeSet<String> {
        let state = locked(&self.state);
        let wanted = state.loads().filter(|it| it.check().is_ok());
        wanted.map(|it| it.name.clone()).chain(state.taken.clone()).collect()
    }
}

impl State {
    fn loads(&self) -> impl Iterator<Item = Arc<PendingLoad>> {
        self.loads.iter().filter_map(Weak::upgrade)
    }

    /// Only earlier loads count, so that ensembles in a circle do not wait for each other.
    fn is_loading_a_step_of(&self, load: &PendingLoad) -> bool {
        let steps = load.source.steps();
        let mut earlier = self.loads().take_while(|it| !std::ptr::eq(&**it, load));
        earlier.any(|it| steps.contains(&&*it.name))
    }

    fn waits_for(&self, from: &str, to: &str) -> bool {
        from == to
            || self.needs.iter().any(|(model, next)| model == from && self.waits_for(next, to))
    }

    fn forget_need(&mut self, requester: Option<&str>, name: &str) {
        remove_one(&mut self.needs, |(model, next)| Some(&**model) == requester && next == name);
    }
}

impl Drop for KeyGuard<'_> {
    fn drop(&mut self) {
        let mut state = locked(&self.lock.state);
        state.taken.remove(self.name);
        state.forget_need(self.requester, self.name);
        self.lock.changed.notify_all();
    }
}

fn remove_one<T>(items: &mut Vec<T>, is_it: impl Fn(&T) -> bool) {
    if let Some(index) = items.iter().position(is_it) {
        items.swap_remove(index);
    }
}
