//! The lock and the signal under loom. Sleeps never time out here, so a lost wake-up is a deadlock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::sync::atomic::Ordering::SeqCst;
use loom::sync::atomic::{AtomicU32, fence};
use loom::sync::{Condvar, Mutex};
use loom::thread;
use tensorferry_core::Wait;

use crate::sys::{Attempt, Futex, Lock, Signal};

/// A futex as the kernel keeps it.
#[derive(Default)]
struct Modelled {
    word: AtomicU32,
    asleep: Mutex<VecDeque<thread::ThreadId>>,
    woken: Condvar,
}

impl Futex for Modelled {
    const SPINS: u32 = 0;

    fn load(&self) -> u32 {
        // Loom takes `SeqCst` on a load for less than it is, but models the fence exactly.
        fence(SeqCst);
        self.word.load(SeqCst)
    }

    fn swap(&self, value: u32) -> u32 {
        self.word.swap(value, SeqCst)
    }

    fn replace(&self, expected: u32, value: u32) -> bool {
        self.word.compare_exchange(expected, value, SeqCst, SeqCst).is_ok()
    }

    fn increment(&self) {
        self.word.fetch_add(1, SeqCst);
    }

    fn sleep(&self, expected: u32, _timeout: Duration) {
        let (mut asleep, me) = (self.asleep.lock().unwrap(), thread::current().id());
        if self.load() == expected {
            asleep.push_back(me);
            while asleep.contains(&me) {
                asleep = self.woken.wait(asleep).unwrap();
            }
        }
    }

    fn wake(&self, count: u32) -> bool {
        let mut asleep = self.asleep.lock().unwrap();
        let count = asleep.len().min(count as usize);
        asleep.drain(..count);
        self.woken.notify_all();
        count > 0
    }
}

fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(model);
}

struct Guarded(Lock<Modelled>, UnsafeCell<Vec<Attempt>>);

// SAFETY: the cell is used under the lock, which is the very thing that loom checks.
unsafe impl Sync for Guarded {}

/// Has three members take a lock that starts as `word`, and returns how each got it.
fn contend(word: u32) -> Vec<Attempt> {
    let lock = Lock(Modelled { word: word.into(), ..<_>::default() });
    let guarded = Arc::new(Guarded(lock, <_>::default()));
    let take = |guarded: &Guarded, name| {
        let attempt = guarded.0.acquire(name, Wait::FOREVER, |owner| owner <= 3).unwrap();
        // SAFETY: loom fails the test if this is not exclusive.
        guarded.1.with_mut(|log| unsafe { (*log).push(attempt) });
        guarded.0.release();
    };
    let threads = [1, 2].map(|name| {
        let guarded = guarded.clone();
        thread::spawn(move || take(&guarded, name))
    });
    take(&guarded, 3);
    threads.into_iter().for_each(|thread| thread.join().unwrap());
    Arc::into_inner(guarded).unwrap().1.into_inner()
}

#[test]
fn the_lock_excludes_and_strands_no_sleeper() {
    explore(|| assert_eq!(contend(0), [Attempt::Acquired, Attempt::Acquired, Attempt::Acquired]));
}

#[test]
fn exactly_one_member_inherits_from_a_dead_owner_and_goes_first() {
    explore(|| assert_eq!(contend(9), [Attempt::Inherited, Attempt::Acquired, Attempt::Acquired]));
}

/// Two readers each wait for one of two items. `stale` sleepers were killed earlier.
fn hand_out_two(stale: u32) {
    let sleepers = Modelled { word: stale.into(), ..<_>::default() };
    let shared = Arc::new((Signal { epoch: Modelled::default(), sleepers }, Mutex::new(0)));
    let readers = [(); 2].map(|()| {
        let shared = shared.clone();
        thread::spawn(move || {
            loop {
                let seen = shared.0.epoch();
                if let items @ 1.. = &mut *shared.1.lock().unwrap() {
                    return *items -= 1;
                }
                shared.0.sleep(seen, Duration::MAX);
            }
        })
    });
    for _ in 0..2 {
        *shared.1.lock().unwrap() += 1;
        shared.0.notify_one();
    }
    readers.into_iter().for_each(|reader| reader.join().unwrap());
    assert_eq!(*shared.1.lock().unwrap(), 0);
}

#[test]
fn no_wake_up_is_lost() {
    explore(|| hand_out_two(0));
}

#[test]
fn no_wake_up_is_lost_while_killed_sleepers_are_forgotten() {
    explore(|| hand_out_two(1));
}
