//! The instances of one loaded model, and changing how many there are.

use std::sync::{Arc, Mutex, Weak};

use tensorferry_protocol::config::Config;

use super::launch::WorkerSpec;
use super::supervisor::Supervisor;
use super::worker::Worker;
use crate::base::{Shared, locked};
use crate::model::{Model, Repository};
use crate::process::{Instance, LoadError, Wanted};
use crate::scheduler::Scheduler;

/// The model's threads hold this, and it must not keep the model alive.
pub struct Pool {
    pub model: Weak<Model>,
    pub scheduler: Arc<Scheduler>,
    pub repository: Arc<Repository>,
    pub spec: WorkerSpec,
    /// Those that are not retiring, each with its number in the scheduler.
    instances: Mutex<Vec<(usize, Instance)>>,
}

/// Finds the pool of a model.
#[derive(Default)]
pub struct Pools(Mutex<Vec<Weak<Pool>>>);

/// A change in a pool's instances that has its new workers ready, and is yet to be made.
pub struct Resize {
    pool: Arc<Pool>,
    config: Config,
    added: Vec<(Worker, Instance)>,
    removed: Vec<usize>,
}

impl Pools {
    /// Gives workers that are prepared to the model's scheduler, and starts the model's threads.
    pub fn start(
        &self,
        model: &Arc<Model>,
        scheduler: Arc<Scheduler>,
        repository: Arc<Repository>,
        spec: WorkerSpec,
        workers: impl Iterator<Item = (Worker, Instance)>,
    ) -> Result<(), String> {
        let instances = Mutex::default();
        let pool =
            Arc::new(Pool { model: Arc::downgrade(model), scheduler, repository, spec, instances });
        let mut all = locked(&self.0);
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&pool));
        drop(all);
        pool.add(workers)?;
        if !pool.scheduler.needs_timer() {
            return Ok(());
        }
        model.shared.shutdown.spawn("timer", move || {
            while !pool.is_over() {
                pool.model.upgrade().inspect(|model| model.release_predecessor());
                pool.scheduler.run_timer();
            }
        })
    }

    pub fn wake_all(&self) {
        let all = Vec::from_iter(locked(&self.0).iter().filter_map(Weak::upgrade));
        all.iter().for_each(|pool| pool.scheduler.wake());
    }

    pub fn of(&self, model: &Arc<Model>) -> Option<Arc<Pool>> {
        let all = Vec::from_iter(locked(&self.0).iter().filter_map(Weak::upgrade));
        all.into_iter().find(|pool| pool.model.as_ptr() == Arc::as_ptr(model))
    }
}

impl Pool {
    pub fn shared(&self) -> &Shared {
        &self.spec.factory.shared
    }

    /// Whether the server is stopping, or the model was unloaded and its last request has ended.
    pub fn is_over(&self) -> bool {
        self.shared().shutdown.is_stopping() || self.model.strong_count() == 0
    }

    fn add(
        self: &Arc<Self>,
        workers: impl Iterator<Item = (Worker, Instance)>,
    ) -> Result<(), String> {
        for (worker, instance) in workers {
            let index = self.scheduler.add_instance();
            self.scheduler.add_worker(index, worker.process.address.clone());
            locked(&self.instances).push((index, instance.clone()));
            let supervisor = Supervisor { pool: self.clone(), instance, index };
            self.shared().shutdown.spawn("supervisor", move || supervisor.run(worker))?;
        }
        Ok(())
    }

    /// Starts the workers that it lacks of `instances`, which are those of `placed`. `None` if the
    /// instances are in other places than now, and not only in other numbers.
    pub fn prepare_resize(
        self: Arc<Self>,
        placed: &Config,
        instances: &[Instance],
        wanted: Wanted,
    ) -> Result<Option<Resize>, LoadError> {
        let (model, mut spare) =
            (self.model.upgrade().ok_or(LoadError::NotServed)?, locked(&self.instances).clone());
        if !instances.iter().all(|new| spare.iter().any(|(_, old)| old.is_placed_like(new)))
            || !spare.iter().all(|(_, old)| instances.iter().any(|new| new.is_placed_like(old)))
        {
            return Ok(None);
        }
        // An instance keeps its name if that is still there, and otherwise stands for another.
        let mut lacking = instances.to_vec();
        for by_name in [true, false] {
            lacking.retain(|new| {
                let fits =
                    |old: &Instance| old.is_placed_like(new) && (!by_name || old.name == new.name);
                spare.iter().position(|it| fits(&it.1)).map(|at| spare.remove(at)).is_none()
            });
        }
        let mut config = model.config.clone();
        config.settings.instance_group = placed.settings.instance_group.clone();
        let workers = match lacking.is_empty() {
            true => Vec::new(),
            false => self.spec.spawn(&lacking, &config, &model.signature, wanted)?,
        };
        let (added, removed) = (workers.into_iter().zip(lacking), spare.into_iter().map(|it| it.0));
        Ok(Some(Resize { pool: self, config, added: added.collect(), removed: removed.collect() }))
    }
}

impl Resize {
    pub fn apply(self) -> Result<(), String> {
        let Self { pool, config, added, removed } = self;
        pool.add(added.into_iter())?;
        locked(&pool.instances).retain(|(index, _)| !removed.contains(index));
        removed.into_iter().for_each(|index| pool.scheduler.retire(index));
        if let Some(model) = pool.model.upgrade() {
            *locked(&model.instance_groups) = config.settings.instance_group;
        }
        Ok(())
    }
}
