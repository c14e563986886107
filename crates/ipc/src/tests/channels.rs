//! Topics and pipes under kills: after each store in turn, and at random moments.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use tensorferry_core::{DType, Device, Error, Tensor};

use super::{Child, Counters, die_after_store, invariants, pattern, poll, seed_of, shared_pattern};
use crate::api::{Arena, Connection, Subscription, Topic, Value, wait};
use crate::sys::poll_readable;

const LIMIT: u64 = 1 << 20;

/// Indices into `Counters`: how many sends, and how many receives, have returned.
const SENT: usize = 0;
const RECEIVED: usize = 1;

/// Calls `round` with each number of a store in turn, until its child gets to its end.
fn for_each_store(round: impl Fn(i64) -> bool) {
    assert!(
        (0..).take_while(|&store| !round(store)).count() > 20,
        "the crash points are not being hit"
    );
}

fn survives(store: i64, work: impl FnOnce()) -> bool {
    let child = Child::fork(|| {
        die_after_store(store);
        work();
    });
    child.finished()
}

fn seed(value: Value) -> u64 {
    seed_of(&value.try_into().unwrap())
}

fn drain(subscription: &Subscription) -> Vec<u64> {
    std::iter::from_fn(|| poll(&subscription.0)).map(seed).collect()
}

/// Overwrites anything that was freed too early.
fn scribble(arena: &Arena) -> [Tensor; 3] {
    invariants::check(arena);
    [10, 100, 600].map(|len| shared_pattern(arena, 77, len))
}

fn assert_empty(arena: &Arena) {
    assert_eq!(arena.stats().unwrap().live_bytes, 0);
    invariants::check(arena);
}

/// A topic of depth two, with one subscriber that has read nothing and one that has read all.
struct Fixture {
    topic: Topic,
    slow: Subscription,
    quick: Subscription,
    counters: Counters,
}

impl Fixture {
    fn new() -> Self {
        let topic = Arena::with_limit(LIMIT).unwrap().topic("key", 2).unwrap();
        let [slow, quick] = [(); 2].map(|()| topic.subscribe().unwrap());
        let fixture = Self { topic, slow, quick, counters: Counters::new(1) };
        fixture.publish(10);
        assert_eq!(drain(&fixture.quick), [0]);
        fixture
    }

    fn publish(&self, len: usize) {
        let seed = self.counters.get(SENT);
        self.topic.publish(pattern(seed, len)).unwrap();
        self.counters.set(SENT, seed + 1);
    }

    fn traffic(&self) {
        let first = self.topic.subscribe().unwrap();
        self.publish(100);
        let _second = self.topic.subscribe().unwrap();
        assert_eq!(drain(&first), [1]);
        self.publish(600);
        drop(first);
        self.publish(10);
    }

    fn check(self) {
        let arena = self.topic.arena();
        let scribbles = scribble(&arena);
        // A message that was being published has reached both or neither.
        let (slow, sent) = (drain(&self.slow), self.counters.get(SENT));
        let end = slow[slow.len() - 1] + 1;
        assert!([sent, sent + 1].contains(&end));
        let oldest = end.saturating_sub(2);
        assert_eq!((slow, self.slow.dropped().unwrap()), (Vec::from_iter(oldest..end), oldest));
        assert_eq!(drain(&self.quick), Vec::from_iter(oldest.max(1)..end));
        assert_eq!(self.topic.subscribers().unwrap(), 2);
        self.topic.publish(pattern(9, 10)).unwrap();
        assert_eq!([drain(&self.slow), drain(&self.quick)], [[9], [9]]);
        drop(scribbles);
        assert_empty(&arena);
    }
}

#[test]
fn a_kill_anywhere_in_using_a_topic_costs_the_other_subscribers_nothing() {
    for_each_store(|store| {
        let fixture = Fixture::new();
        let finished = survives(store, || fixture.traffic());
        fixture.check();
        finished
    });
}

#[test]
fn the_rescuer_of_a_topic_may_be_killed_anywhere_too() {
    for store in [70, 200, 330] {
        for_each_store(|rescuers_store| {
            let fixture = Fixture::new();
            assert!(!survives(store, || fixture.traffic()));
            let finished = survives(rescuers_store, || drop(fixture.topic.arena().stats()));
            fixture.check();
            finished
        });
    }
}

#[test]
fn a_kill_anywhere_in_ending_a_topic_that_names_itself_leaks_nothing() {
    for_each_store(|store| {
        let arena = Arena::with_limit(LIMIT).unwrap();
        let finished = survives(store, || {
            let topic = Topic::new(&arena, 3).unwrap();
            let subscription = topic.subscribe().unwrap();
            topic.publish(pattern(1, 10)).unwrap();
            topic.publish(subscription).unwrap();
            drop(topic);
            (0..2).for_each(|_| drop(arena.stats()));
            assert_eq!(arena.stats().unwrap().live_bytes, 0);
        });
        assert_empty(&arena);
        finished
    });
}

fn is_readable(end: &Connection) -> bool {
    poll_readable([end.as_fd().as_raw_fd()], Duration::ZERO)
}

/// The victim has both ends, and so do we: no end of the stream hides a socket that is wrong.
#[test]
fn a_kill_anywhere_in_using_a_pipe_loses_nothing_else_and_hides_nothing_that_was_sent() {
    for_each_store(|store| {
        let (arena, counters) = (Arena::with_limit(LIMIT).unwrap(), Counters::new(2));
        let (reader, writer) = Connection::pair(&arena).unwrap();
        let finished = survives(store, || {
            for (sends, receives) in [(1, 1), (2, 1), (0, 1), (1, 0)] {
                for _ in 0..sends {
                    writer.send(pattern(counters.get(SENT), 100)).unwrap();
                    counters.at(SENT).fetch_add(1, SeqCst);
                }
                for _ in 0..receives {
                    assert_eq!(seed(reader.recv().unwrap().unwrap()), counters.get(RECEIVED));
                    counters.at(RECEIVED).fetch_add(1, SeqCst);
                }
            }
        });
        let (scribbles, was_readable) = (scribble(&arena), is_readable(&reader));
        let next = || match reader.recv_timeout(Duration::ZERO) {
            Err(Error::Timeout(_)) => None,
            outcome => Some(seed(outcome.unwrap().unwrap())),
        };
        let left: Vec<_> = std::iter::from_fn(next).collect();
        let (sent, received) = (counters.get(SENT), counters.get(RECEIVED));
        let outcomes = [received..sent, received + 1..sent, received..sent + 1];
        assert!(outcomes.map(Vec::from_iter).contains(&left), "{left:?} of {received}..{sent}");
        assert!(was_readable || left.iter().all(|&seed| seed == sent));
        assert!(!is_readable(&reader));
        writer.send(pattern(9, 10)).unwrap();
        assert!(is_readable(&reader) && next() == Some(9) && !is_readable(&reader));
        drop((writer, scribbles));
        assert!(reader.recv().unwrap().is_none());
        assert_empty(&arena);
        finished
    });
}

#[test]
fn a_kill_anywhere_in_making_a_keyed_tensor_leaves_it_whole_or_missing() {
    for_each_store(|store| {
        let arena = Arena::with_limit(LIMIT).unwrap();
        drop(scribble(&arena));
        let open = || arena.tensor("key", &[100], DType::UInt64, Device::cpu()).unwrap();
        let finished = survives(store, || drop(open()));
        assert_eq!(open().to_vec::<u64>().unwrap(), [0; 100]);
        assert_eq!(arena.stats().unwrap().live_bytes, 800);
        invariants::check(&arena);
        finished
    });
}

#[test]
fn kills_among_publishers_and_subscribers_leave_no_wrong_byte_no_wedge_and_no_leak() {
    const PUBLISHERS: usize = 2;
    let (arena, counters) = (Arena::with_limit(64 << 20).unwrap(), Counters::new(PUBLISHERS + 1));
    let topic = Topic::new(&arena, 3).unwrap();
    let publish = |place: usize| loop {
        let number = counters.at(place).fetch_add(1, SeqCst) + 1;
        let len = [1, 40, 700, 20_000][number as usize % 7 % 4];
        topic.publish(pattern(number * PUBLISHERS as u64 + place as u64, len)).unwrap();
        thread::yield_now();
    };
    let subscribe = || {
        let (subscription, mut last, mut held) =
            (topic.subscribe().unwrap(), [0; PUBLISHERS], None);
        loop {
            wait(&[&subscription], None).unwrap();
            let tensor: Tensor =
                subscription.get_timeout(Duration::ZERO).unwrap().try_into().unwrap();
            let seed = seed_of(&tensor);
            assert!(
                std::mem::replace(&mut last[seed as usize % PUBLISHERS], seed) < seed,
                "out of order"
            );
            // Nobody else may see this.
            tensor.copy_from(&pattern(0, tensor.shape()[0])).unwrap();
            if let Some(earlier) = held.replace(tensor) {
                assert_eq!(seed_of(&earlier), 0, "changed while held");
            }
            counters.at(PUBLISHERS).fetch_add(1, SeqCst);
        }
    };
    let start =
        |place| Child::fork(|| if place < PUBLISHERS { publish(place) } else { subscribe() });
    let mut children: Vec<_> = (0..PUBLISHERS + 3).map(start).collect();
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for _ in 0..300 {
        thread::sleep(Duration::from_micros(random.next_u64() % 2000));
        let place = random.next_u32() as usize % children.len();
        children.remove(place).kill();
        children.insert(place, start(place));
    }
    let received = counters.get(PUBLISHERS);
    while counters.get(PUBLISHERS) < received + 100 {
        assert!(!children.iter().any(Child::has_ended));
        thread::sleep(Duration::from_millis(1));
    }
    children.into_iter().for_each(Child::kill);
    assert_eq!(topic.subscribers().unwrap(), 0);
    assert_empty(&arena);
}

#[test]
fn a_pipe_whose_sender_is_killed_at_random_gives_all_that_was_sent_and_then_ends() {
    let arena = Arena::with_limit(64 << 20).unwrap();
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for _ in 0..100 {
        let (counters, (reader, writer)) = (Counters::new(1), Connection::pair(&arena).unwrap());
        let sender = Child::fork(|| {
            for seed in 0.. {
                writer.send(pattern(seed, 40)).unwrap();
                counters.set(SENT, seed + 1);
            }
        });
        drop(writer);
        let (fatal, mut received) = (random.next_u64() % 50, 0);
        while let Some(value) = reader.recv().unwrap() {
            assert_eq!(seed(value), received);
            if received == fatal {
                sender.signal(rustix::process::Signal::KILL);
            }
            received += 1;
        }
        assert!(!sender.finished());
        assert!([counters.get(SENT), counters.get(SENT) + 1].contains(&received));
    }
    assert_empty(&arena);
}
