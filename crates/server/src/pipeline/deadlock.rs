//! Finding instances that wait for each other in a circle.
//!
//! Only a worker that has waited long reports, so a call that is answered soon costs nothing here.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Mutex, Weak};
use std::time::Instant;

use crate::base::locked;
use crate::model::{Location, Model};
use crate::wire::BlockedReport;

/// A call that an instance waits for.
pub struct AwaitedCall {
    pub number: u64,
    pub location: Weak<Location>,
    pub since: Instant,
}

/// An instance that can take no request until its calls are answered.
pub struct BlockedInstance {
    model: Weak<Model>,
    instance: usize,
    calls: Vec<AwaitedCall>,
    held: HashSet<u64>,
    begun: HashSet<u64>,
    /// The call that its last report showed to be hopeless.
    suspect: Option<u64>,
}

impl BlockedInstance {
    pub fn new(
        model: Weak<Model>,
        instance: usize,
        calls: Vec<AwaitedCall>,
        report: BlockedReport,
    ) -> Self {
        let (held, begun) = (report.held.into_iter().collect(), report.begun.into_iter().collect());
        Self { model, instance, calls, held, begun, suspect: None }
    }
}

/// The blocked instances of the server, by worker.
#[derive(Default)]
pub struct DeadlockDetector(Mutex<HashMap<usize, BlockedInstance>>);

/// A call that is answered only if one of the workers `on` goes on.
struct Edge {
    from: usize,
    call: u64,
    since: Instant,
    on: Vec<usize>,
}

impl DeadlockDetector {
    pub fn forget(&self, worker: usize) {
        locked(&self.0).remove(&worker);
    }

    /// Returns a call of this worker's that must fail for the others to go on, and why.
    pub fn report(&self, worker: usize, mut blocked: BlockedInstance) -> Option<(u64, String)> {
        let mut instances = locked(&self.0);
        blocked.suspect = instances.remove(&worker).and_then(|earlier| earlier.suspect);
        if blocked.calls.is_empty() {
            return None;
        }
        instances.insert(worker, blocked);
        let circles = in_circles(edges(&instances));
        let newest = circles.iter().max_by_key(|edge| edge.since);
        let suspect = newest.filter(|edge| edge.from == worker).map(|edge| edge.call);
        // The other workers' reports may be out of date, but not twice in a row.
        let earlier = std::mem::replace(&mut instances.get_mut(&worker)?.suspect, suspect);
        let call = suspect.filter(|_| suspect == earlier)?;
        let models = circles.iter().filter_map(|edge| instances[&edge.from].model.upgrade());
        let names: BTreeSet<_> = models.map(|it| format!("'{}'", it.signature.model)).collect();
        instances.remove(&worker);
        let cause = format!(
            "the call would deadlock: it needs an instance that is itself waiting, in a circle of \
             calls through {}; raise instance_group's count, or break the circle",
            names.into_iter().collect::<Vec<_>>().join(", ")
        );
        Some((call, cause))
    }
}

fn edges(instances: &HashMap<usize, BlockedInstance>) -> Vec<Edge> {
    let mut by_model = HashMap::<_, Vec<_>>::new();
    for (&worker, blocked) in instances {
        by_model.entry(blocked.model.as_ptr()).or_default().push(worker);
    }
    let needs = |model: &Weak<Model>, request| {
        let workers = by_model.get(&model.as_ptr())?;
        if let Some(worker) = workers.iter().find(|it| instances[it].begun.contains(&request)) {
            return instances[worker].held.contains(&request).then(|| vec![*worker]);
        }
        let model = model.upgrade()?;
        let scheduler = model.scheduler()?;
        match scheduler.instance_for(request) {
            Some(instance) => {
                workers.iter().find(|it| instances[it].instance == instance).map(|it| vec![*it])
            }
            None => {
                let blocked =
                    |instance| workers.iter().find(|it| instances[it].instance == instance);
                scheduler.instances().into_iter().map(|it| blocked(it).copied()).collect()
            }
        }
    };
    let mut edges = Vec::new();
    for (&from, blocked) in instances {
        for &AwaitedCall { number: call, ref location, since } in &blocked.calls {
            Location::for_each_request(location, &mut |model, request| {
                edges.extend(needs(model, request).map(|on| Edge { from, call, since, on }));
            });
        }
    }
    edges
}

/// Leaves out the calls that will be answered, and those that only wait for a circle to break.
fn in_circles(mut edges: Vec<Edge>) -> Vec<Edge> {
    loop {
        let stuck: HashSet<_> = edges.iter().map(|edge| edge.from).collect();
        if edges.extract_if(.., |edge| !edge.on.iter().all(|it| stuck.contains(it))).count() == 0 {
            break;
        }
    }
    loop {
        let needed: HashSet<_> = edges.iter().flat_map(|edge| edge.on.clone()).collect();
        if edges.extract_if(.., |edge| !needed.contains(&edge.from)).count() == 0 {
            return edges;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn circles(edges: &[(usize, &[usize])]) -> Vec<usize> {
        let edge = |&(from, on): &(_, &[_])| {
            let since = Instant::now();
            Edge { from, call: 0, since, on: on.to_vec() }
        };
        in_circles(edges.iter().map(edge).collect()).iter().map(|edge| edge.from).collect()
    }

    #[test]
    fn a_chain_is_no_circle() {
        assert_eq!(circles(&[(1, &[2]), (2, &[3])]), [0usize; 0]);
    }

    #[test]
    fn one_instance_that_will_go_on_frees_those_who_could_use_it() {
        assert_eq!(circles(&[(1, &[1, 2]), (2, &[3])]), [0usize; 0]);
        assert_eq!(circles(&[(1, &[1, 2]), (2, &[1, 2])]), [1, 2]);
    }

    #[test]
    fn a_bystander_is_not_in_the_circle() {
        assert_eq!(circles(&[(0, &[4]), (4, &[1]), (1, &[2]), (2, &[1])]), [1, 2]);
    }
}
