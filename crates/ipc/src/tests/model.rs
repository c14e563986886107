//! Random calls on an arena, beside a model that is too simple to be wrong.

use std::cell::RefCell;
use std::collections::{HashSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use tensorferry_core::{Error, Tensor, Wait};

use super::{invariants, pattern, poll, seed_of};
use crate::api::{Arena, Value};
use crate::channel::Queue;
use crate::heap::Heap;
use crate::message::Copying;

const LIMIT: u64 = 1 << 20;

#[derive(Clone, Debug)]
enum Step {
    Share(usize),
    NewQueue(usize),
    Put { queue: Index, item: Index, snapshot: bool },
    Get(Index),
    Drop(Index),
    TrimIdle,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let len = prop_oneof![1..40usize, 1..3000usize, 10_000..50_000usize];
    let step = prop_oneof![
        4 => len.prop_map(Step::Share),
        1 => (0..3usize).prop_map(Step::NewQueue),
        5 => any::<(Index, Index, bool)>().prop_map(|(queue, item, snapshot)| Step::Put { queue, item, snapshot }),
        3 => any::<Index>().prop_map(Step::Get),
        4 => any::<Index>().prop_map(Step::Drop),
        1 => Just(Step::TrimIdle),
    ];
    prop::collection::vec(step, 1..120)
}

/// What the model knows of a block.
enum Node {
    Tensor { seed: u64, bytes: u64 },
    Queue(RefCell<VecDeque<Rc<Node>>>),
}

struct World {
    arena: Arena,
    held: Vec<(Value, Rc<Node>)>,
}

impl World {
    fn queue(&self, index: Index) -> Option<(Queue, Rc<Node>)> {
        let queues = self.held.iter().filter(|(value, _)| matches!(value, Value::Queue(_)));
        let queues: Vec<_> = queues.cloned().collect();
        let (queue, node) = (!queues.is_empty()).then(|| index.get(&queues).clone())?;
        Some((queue.try_into().unwrap(), node))
    }

    fn live_bytes(&self) -> u64 {
        let mut frontier: Vec<_> = self.held.iter().map(|(_, node)| node.clone()).collect();
        let (mut seen, mut total) = (HashSet::new(), 0);
        while let Some(node) = frontier.pop() {
            match (seen.insert(Rc::as_ptr(&node)), &*node) {
                (false, _) => {}
                (true, Node::Tensor { bytes, .. }) => total += bytes,
                (true, Node::Queue(items)) => frontier.extend(items.borrow().iter().cloned()),
            }
        }
        total
    }

    /// A refusal is right only if the arena is nearly full: whole pages are what can be given back.
    fn check_refusal(&self, error: Error, bytes: u64) {
        assert!(matches!(error, Error::ArenaFull { .. }), "{error}");
        let blocks = self.arena.member.region.blocks().filter(|it| it.kind().is_live()).count();
        assert!(self.live_bytes() + bytes + (blocks as u64 + 2) * 2 * 4096 > LIMIT, "{error}");
    }

    fn apply(&mut self, step: Step, seed: u64) -> Option<()> {
        match step {
            Step::Share(len) => {
                let bytes = len as u64 * 8;
                match self.arena.share(pattern(seed, len)) {
                    Ok(tensor) => self.held.push((tensor, Rc::new(Node::Tensor { seed, bytes }))),
                    Err(error) => self.check_refusal(error, bytes),
                }
            }
            Step::NewQueue(maxsize) => match Queue::new(&self.arena, maxsize) {
                Ok(queue) => self.held.push((queue.into(), Rc::new(Node::Queue(<_>::default())))),
                Err(error) => self.check_refusal(error, 0),
            },
            Step::Put { queue, item, snapshot } => {
                let (queue, model) = self.queue(queue)?;
                let Node::Queue(model) = &*model else { unreachable!() };
                let (value, mut node) = item.get(&self.held).clone();
                let mut copied = 0;
                if let (true, &Node::Tensor { seed, bytes }) = (snapshot, &*node) {
                    (node, copied) = (Rc::new(Node::Tensor { seed, bytes }), bytes);
                }
                let full = (1..=model.borrow().len()).contains(&queue.maxsize());
                let copying = if snapshot { Copying::Always } else { Copying::Never };
                match (queue.put_with(value, copying, Some(Duration::ZERO)), full) {
                    (Ok(()), false) => model.borrow_mut().push_back(node),
                    (Err(error), false) => self.check_refusal(error, copied),
                    (outcome, true) => assert!(matches!(outcome, Err(Error::Timeout(_)))),
                }
            }
            Step::Get(queue) => {
                let (queue, model) = self.queue(queue)?;
                let Node::Queue(model) = &*model else { unreachable!() };
                let (value, node) = (poll(&queue), model.borrow_mut().pop_front());
                assert_eq!(value.is_some(), node.is_some());
                self.held.extend(value.zip(node));
            }
            Step::Drop(item) if !self.held.is_empty() => {
                self.held.swap_remove(item.index(self.held.len()));
            }
            Step::Drop(_) => {}
            Step::TrimIdle => {
                let guard = self.arena.member.lock(Wait::FOREVER).unwrap();
                let idle = Heap::host(guard.region).begin_trim_idle().unwrap();
                self.arena.member.trim(guard, idle, Wait::FOREVER).unwrap();
            }
        }
        Some(())
    }

    fn check(&self) {
        invariants::check(&self.arena);
        assert_eq!(self.arena.stats().unwrap().live_bytes, self.live_bytes());
        for (value, node) in &self.held {
            match &**node {
                Node::Tensor { seed, .. } => {
                    assert_eq!(seed_of(&Tensor::try_from(value.clone()).unwrap()), *seed);
                }
                Node::Queue(items) => {
                    assert_eq!(Queue::try_from(value.clone()).unwrap().len(), items.borrow().len());
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_heap_and_the_queues_behave_like_their_model(steps in steps()) {
        let mut world = World { arena: Arena::with_limit(LIMIT).unwrap(), held: Vec::new() };
        for (seed, step) in (0..).zip(steps) {
            world.apply(step, seed);
            // Checking collects garbage, so leave some steps to meet it uncollected.
            if seed % 3 == 0 {
                world.check();
            }
        }
        world.held.clear();
        world.check();
        prop_assert_eq!(world.arena.member.region.host_pool().used.get(), 0);
    }
}
