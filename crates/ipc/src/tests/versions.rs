//! The store, and joining by name, under kills: after each store in turn, and at random moments.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use tensorferry_core::{Error, Tensor};

use super::{Child, Counters, die_after_store, invariants, pattern, poll, seed_of, shared_pattern};
use crate::api::{Arena, Store, Value};
use crate::heap::{Key, Space};
use crate::layout::BUCKETS;
use crate::message::Copying;

/// Two tensors with one seed, so that a mix of versions shows.
fn pair(seed: u64) -> Value {
    Value::List(vec![pattern(seed, 10).into(), pattern(seed, 600).into()])
}

fn seed_of_pair(value: &Value) -> u64 {
    let Value::List(items) = value else { panic!("not a list") };
    let [first, second] = [0, 1].map(|at| seed_of(&items[at].clone().try_into().unwrap()));
    assert_eq!(first, second, "a mix of versions");
    first
}

/// A key's version and seed.
fn read(store: &Store, key: &str) -> Option<(u64, u64)> {
    match store.wait(key, 0, Some(Duration::ZERO)) {
        Err(Error::Timeout(_)) => None,
        outcome => outcome.map(|(version, value)| Some((version, seed_of_pair(&value)))).unwrap(),
    }
}

/// Three keys of one chain, so that each is changed beside the others.
fn neighbours() -> [String; 3] {
    let is_in_first =
        |text: &String| (Key { space: Space::Store, text }.hash() as usize).is_multiple_of(BUCKETS);
    let mut keys = (0..).map(|number: u32| number.to_string()).filter(is_in_first);
    [(); 3].map(|()| keys.next().unwrap())
}

type State = [Option<(u64, u64)>; 3];

/// Before the first step of [`step`], and after each.
const STATES: [State; 7] = [
    [Some((1, 10)), Some((1, 20)), None],
    [Some((2, 11)), Some((1, 20)), None],
    [Some((2, 11)), Some((1, 20)), Some((1, 30))],
    [Some((2, 11)), Some((2, 21)), Some((1, 30))],
    [Some((2, 11)), None, Some((1, 30))],
    [Some((2, 11)), Some((3, 22)), Some((1, 30))],
    [None, Some((3, 22)), Some((1, 30))],
];

fn step(store: &Store, [a, b, c]: &[String; 3], number: usize) {
    match number {
        0 => drop(store.put(a, pair(11)).unwrap()),
        1 => drop(store.get_or_create(c, || Ok(pair(30))).unwrap()),
        2 => {
            let (_old, shared) = (store.get(b).unwrap(), store.arena().share(pair(21)).unwrap());
            store.put_with(b, shared, Copying::Never).unwrap();
        }
        3 => store.delete(b).unwrap(),
        4 => drop(store.put(b, pair(22)).unwrap()),
        _ => store.delete(a).unwrap(),
    }
}

/// Kills a writer after one store and then, if asked, its rescuer. Returns whether the last of them
/// got to its end.
fn crash(keys: &[String; 3], writers_store: i64, rescuers_store: Option<i64>) -> bool {
    let (arena, done) = (Arena::with_limit(1 << 20).unwrap(), Counters::new(1));
    let store = arena.store();
    store.put(&keys[0], pair(10)).unwrap();
    store.put(&keys[1], pair(20)).unwrap();
    let held = store.get(&keys[0]).unwrap();
    let mut finished = Child::fork(|| {
        die_after_store(writers_store);
        for number in 0..STATES.len() - 1 {
            step(&store, keys, number);
            done.set(0, number as u64 + 1);
        }
    })
    .finished();
    if let Some(rescuers_store) = rescuers_store {
        let rescue = || {
            die_after_store(rescuers_store);
            arena.stats().unwrap();
        };
        finished = Child::fork(rescue).finished();
    }
    invariants::check(&arena);
    // Anything freed too early is now overwritten.
    let scribbles = [10, 10, 600, 600, 20_000].map(|len| shared_pattern(&arena, 7, len));
    let (state, done) = (keys.each_ref().map(|key| read(&store, key)), done.get(0) as usize);
    assert!(STATES[done..].iter().take(2).any(|it| *it == state), "{state:?} after {done} steps");
    assert_eq!(seed_of_pair(&held), 10);
    // No `InitGuard` is left, and no number comes twice.
    keys.iter().for_each(|key| drop(store.get_or_create(key, || Ok(pair(1))).unwrap()));
    assert!(state[1].is_some() || read(&store, &keys[1]).unwrap().0 > 2);
    keys.iter().for_each(|key| store.delete(key).unwrap());
    drop((held, scribbles));
    assert_eq!(arena.stats().unwrap().live_bytes, 0);
    invariants::check(&arena);
    finished
}

#[test]
fn a_kill_anywhere_in_the_store_leaves_the_old_version_or_the_new() {
    let keys = neighbours();
    assert!((0..).take_while(|&store| !crash(&keys, store, None)).count() > 200);
}

#[test]
fn the_stores_rescuer_may_be_killed_anywhere_too() {
    let keys = neighbours();
    for store in [60, 110, 330] {
        assert!((0..).take_while(|&it| !crash(&keys, store, Some(it))).count() > 10);
    }
}

#[test]
fn a_kill_anywhere_in_making_a_keyed_queue_leaves_one_queue() {
    let stores = (0..).take_while(|&store| {
        let arena = Arena::with_limit(1 << 20).unwrap();
        let finished = Child::fork(|| {
            die_after_store(store);
            arena.queue("frames", 4).unwrap().put(pattern(1, 10)).unwrap();
        })
        .finished();
        invariants::check(&arena);
        arena.queue("frames", 4).unwrap().put(pattern(2, 10)).unwrap();
        let messages = std::iter::from_fn(|| poll(&arena.queue("frames", 0).unwrap()));
        let seeds: Vec<_> = messages.map(|it| seed_of(&Tensor::try_from(it).unwrap())).collect();
        assert!(seeds == [1, 2] || (seeds == [2] && !finished), "{seeds:?}");
        assert_eq!(arena.stats().unwrap().live_bytes, 0);
        !finished
    });
    assert!(stores.count() > 20);
}

#[test]
fn a_kill_anywhere_in_creating_or_answering_leaves_the_name_usable() {
    let stores = (0..).take_while(|&store| {
        let (name, counters) = (format!("crash {} {store}", std::process::id()), Counters::new(1));
        let creator = Child::fork(|| {
            die_after_store(store);
            let _arena = Arena::open_with_limit(&name, 1 << 20).unwrap();
            while counters.get(0) == 0 {
                thread::sleep(Duration::from_micros(100));
            }
        });
        // Only once the creator has the name or is dead, so that it is the one to create.
        let arena = loop {
            match Arena::join(&name) {
                Err(Error::NotFound(_)) if !creator.has_ended() => thread::yield_now(),
                Err(Error::NotFound(_)) => break Arena::open(&name).unwrap(),
                joined => break joined.unwrap(),
            }
        };
        counters.set(0, 1);
        let finished = creator.finished();
        assert_eq!(Arena::join(&name).unwrap(), arena);
        assert_eq!(arena.stats().unwrap().members, 1);
        !finished
    });
    assert!(stores.count() > 10);
}

const KEYS: [&str; 2] = ["a", "b"];

/// The counters has the last seed, then each key's highest version whose `put` returned.
fn write(store: &Store, counters: &Counters) {
    loop {
        let seed = counters.at(0).fetch_add(1, SeqCst);
        let key = seed as usize % KEYS.len();
        counters.at(1 + key).fetch_max(store.put(KEYS[key], pair(seed)).unwrap(), SeqCst);
        if seed.is_multiple_of(5) {
            seed_of_pair(&store.get_or_create("made", || Ok(pair(seed))).unwrap());
            assert!(matches!(store.delete("made"), Ok(()) | Err(Error::NotFound(_))));
        }
    }
}

fn follow(store: &Store, counters: &Counters, key: usize) {
    let (mut held, mut last) = (VecDeque::new(), 0);
    loop {
        let returned = counters.get(1 + key);
        let (version, value) = store.wait(KEYS[key], last, None).unwrap();
        assert!(version > last && version >= returned, "an old version came back");
        last = version;
        held.push_back((seed_of_pair(&value), value));
        if held.len() > 3 {
            let (seed, value) = held.pop_front().unwrap();
            assert_eq!(seed_of_pair(&value), seed, "changed while held");
        }
    }
}

#[test]
fn five_hundred_kills_leave_no_mixed_version_no_wedge_and_no_leak() {
    let (arena, counters) = (Arena::with_limit(16 << 20).unwrap(), Counters::new(3));
    let store = arena.store();
    let start = |place: usize| {
        Child::fork(|| match place {
            0 | 1 => follow(&store, &counters, place),
            _ => write(&store, &counters),
        })
    };
    let mut children: Vec<_> = (0..4).map(start).collect();
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for _ in 0..500 {
        thread::sleep(Duration::from_micros(random.next_u64() % 2000));
        let place = random.next_u32() as usize % children.len();
        children.remove(place).kill();
        children.insert(place, start(place));
    }
    // The newest writers are not wedged.
    store.wait("a", counters.get(1) + 100, Some(Duration::from_secs(60))).unwrap();
    children.into_iter().for_each(Child::kill);
    for (key, text) in KEYS.into_iter().enumerate() {
        assert!(read(&store, text).unwrap().0 >= counters.get(1 + key), "a version was lost");
    }
    invariants::check(&arena);
    store.keys().unwrap().iter().for_each(|key| store.delete(key).unwrap());
    assert_eq!(arena.stats().unwrap().live_bytes, 0);
}
