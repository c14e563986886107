//! Real SIGKILLs at random moments, among several writers and readers.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use tensorferry_core::{Error, Tensor};

use super::{Child, Counters, invariants, pattern, poll, seed_of, shared_pattern};
use crate::api::Arena;
use crate::channel::Queue;

const KILLS: usize = 1000;
const WRITERS: usize = 3;
const READERS: usize = 3;

/// The counters has a row for each process ever started: how many of its `put`s returned, then how
/// often each of them was received.
const ROW: usize = 2048;

fn write(queue: &Queue, counters: &Counters, row: usize) {
    for number in 1..ROW {
        let (seed, len) = ((row * ROW + number) as u64, [1, 40, 700, 20_000][number % 7 % 4]);
        let tensor = match number % 3 {
            0 => shared_pattern(&queue.arena(), seed, len),
            _ => pattern(seed, len),
        };
        queue.put(tensor).unwrap();
        counters.set(row * ROW, number as u64);
    }
}

fn read(queue: &Queue, counters: &Counters) {
    let mut last = vec![0; counters.0.shape()[0] / ROW];
    let mut held = std::collections::VecDeque::new();
    loop {
        let tensor: Tensor = queue.get().unwrap().try_into().unwrap();
        let seed = seed_of(&tensor) as usize;
        counters.at(seed).fetch_add(1, SeqCst);
        assert!(std::mem::replace(&mut last[seed / ROW], seed) < seed, "out of order");
        held.push_back((seed, tensor));
        if held.len() > 5 {
            let (seed, tensor) = held.pop_front().unwrap();
            assert_eq!(seed_of(&tensor), seed as u64, "changed while held");
        }
    }
}

#[test]
fn a_thousand_kills_leave_no_wrong_byte_no_wedge_and_no_leak() {
    let rows = KILLS + WRITERS + READERS;
    let counters = Counters::new(rows * ROW);
    let arena = Arena::with_limit(64 << 20).unwrap();
    let queue = Queue::new(&arena, 16).unwrap();
    let mut started = 0;
    let mut start = |place: usize| {
        started += 1;
        Child::fork(|| match place < WRITERS {
            true => write(&queue, &counters, started - 1),
            false => read(&queue, &counters),
        })
    };
    let mut children: Vec<_> = (0..WRITERS + READERS).map(&mut start).collect();
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut readers_killed = READERS;
    for _ in 0..KILLS {
        thread::sleep(Duration::from_micros(random.next_u64() % 2000));
        let place = random.next_u32() as usize % children.len();
        readers_killed += usize::from(place >= WRITERS);
        children.remove(place).kill();
        children.insert(place, start(place));
    }

    // The newest writers are not wedged: with the readers' help they get to their end.
    let readers = children.split_off(WRITERS);
    children.into_iter().for_each(|writer| assert!(writer.finished()));
    readers.into_iter().for_each(Child::kill);
    while let Some(value) = poll(&queue) {
        counters.at(seed_of(&value.try_into().unwrap()) as usize).fetch_add(1, SeqCst);
    }

    let (mut sent, mut lost) = (0, 0);
    for row in 0..rows {
        let returned = counters.get(row * ROW) as usize;
        for number in 1..ROW {
            let received = counters.get(row * ROW + number);
            assert!(
                received <= u64::from(number <= returned + 1),
                "{number} came {received} times"
            );
            lost += usize::from(number <= returned && received == 0);
        }
        sent += returned;
    }
    assert!(lost <= readers_killed, "{lost} of {sent} lost with {readers_killed} readers");
    let stats = arena.stats().unwrap();
    assert_eq!((stats.live_bytes, stats.members), (0, 1));
    invariants::check(&arena);
}

#[test]
fn a_member_stopped_with_the_lock_defeats_no_timeout_and_no_drop() {
    let arena = Arena::new().unwrap();
    let queue = Queue::new(&arena, 0).unwrap();
    queue.put(1).unwrap();
    let tensor = shared_pattern(&arena, 1, 10);
    let counters = Counters::new(1);
    let owner = Child::fork(|| {
        let _guard = arena.member.lock(tensorferry_core::Wait::FOREVER).unwrap();
        counters.set(0, 1);
        thread::sleep(Duration::MAX);
    });
    while counters.get(0) == 0 {
        thread::yield_now();
    }
    owner.signal(rustix::process::Signal::STOP);

    let started = Instant::now();
    let outcome = queue.get_timeout(Duration::from_millis(10));
    let pid = owner.0.unwrap().as_raw_nonzero().to_string();
    assert!(matches!(outcome, Err(Error::Timeout(text)) if text.contains(&pid)));
    drop(tensor);
    assert!(Child::fork(|| ()).finished());
    assert!(arena.stats().is_ok());
    assert!(started.elapsed() < Duration::from_secs(30));

    owner.kill();
    assert_eq!(i64::try_from(queue.get().unwrap()).unwrap(), 1);
    assert_eq!(arena.stats().unwrap().live_bytes, 0);
}

/// Each process passes tensors from one queue to the other, so blocks cross between queue locks
/// while they are being reused under both.
#[test]
fn kills_among_streams_on_separate_queue_locks_leave_no_wrong_byte_and_no_leak() {
    let (arena, counters) = (Arena::with_limit(64 << 20).unwrap(), Counters::new(1));
    let queues = [(); 2].map(|()| Queue::new(&arena, 0).unwrap());
    let work = |place: usize| {
        let (ours, other) = (&queues[place % 2], &queues[1 - place % 2]);
        for round in 0.. {
            ours.put(pattern(round, [40, 39][round as usize % 2])).unwrap();
            while let Some(value) = poll(ours) {
                let tensor = Tensor::try_from(value).unwrap();
                let seed = seed_of(&tensor);
                if counters.at(0).fetch_add(1, SeqCst) % 5 == 0 {
                    [ours, other].iter().for_each(|queue| queue.put(tensor.clone()).unwrap());
                }
                assert_eq!(seed_of(&tensor), seed, "changed while held");
            }
        }
    };
    let start = |place| Child::fork(|| work(place));
    let mut children: Vec<_> = (0..4).map(start).collect();
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for _ in 0..300 {
        thread::sleep(Duration::from_micros(random.next_u64() % 4000));
        let place = random.next_u32() as usize % children.len();
        children.remove(place).kill();
        children.insert(place, start(place));
    }
    let received = counters.get(0);
    while counters.get(0) < received + 1000 {
        assert!(!children.iter().any(Child::has_ended));
        thread::sleep(Duration::from_millis(1));
    }
    children.into_iter().for_each(Child::kill);
    invariants::check(&arena);
    queues.iter().for_each(|queue| while poll(queue).is_some() {});
    assert_eq!(arena.stats().unwrap().live_bytes, 0);
    invariants::check(&arena);
}

#[test]
fn a_steady_stream_never_takes_the_arenas_lock() {
    let arena = Arena::new().unwrap();
    let queue = Queue::new(&arena, 0).unwrap();
    let mut last = None;
    let mut stream = |rounds| {
        for seed in 0..rounds {
            (0..3).for_each(|_| queue.put(pattern(seed, 500)).unwrap());
            (0..3).for_each(|_| last = Some(queue.get().unwrap()));
        }
    };
    stream(5);
    // Whoever takes the arena's lock clears these marks.
    let marks = &arena.member.region.header().lock.queue_locks_used;
    marks.set_bit(63);
    stream(1000);
    assert!(marks.has_bit(63));
}

#[test]
fn a_member_stopped_with_a_queues_lock_holds_up_no_other_stream_and_defeats_no_timeout() {
    let (arena, counters) = (Arena::new().unwrap(), Counters::new(1));
    let [stalled, other] = [(); 2].map(|()| Queue::new(&arena, 0).unwrap());
    stalled.put(1).unwrap();
    let round_trip = || other.put(2).and_then(|()| other.get_timeout(Duration::ZERO)).unwrap();
    round_trip();
    let owner = Child::fork(|| {
        let (region, id) = (&arena.member.region, arena.member.id().unwrap());
        let _guard = crate::heap::QueueGuard::try_acquire(region, stalled.state(), id).unwrap();
        counters.set(0, 1);
        thread::sleep(Duration::MAX);
    });
    while counters.get(0) == 0 {
        thread::yield_now();
    }
    let (outcome, pid) = (stalled.get_timeout(Duration::ZERO), owner.0.unwrap().as_raw_nonzero());
    assert!(matches!(outcome, Err(Error::Timeout(text)) if text.contains(&pid.to_string())));
    round_trip();
    owner.kill();
    assert_eq!(i64::try_from(stalled.get().unwrap()).unwrap(), 1);
    invariants::check(&arena);
}
