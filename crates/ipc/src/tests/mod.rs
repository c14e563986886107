//! Tests that need to see inside the arena, and what they share.

mod channels;
mod crashes;
mod devices;
mod interleavings;
mod invariants;
mod kills;
mod membership;
mod model;
mod recovery;
mod tampering;
mod versions;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::Duration;

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, getpid, kill_process, waitid, waitpid,
};
use tensorferry_core::{DType, Device, Error, Tensor};

use crate::api::{Arena, Value};
use crate::channel::Queue;

/// Counts down with each store to shared metadata. The process is killed at zero.
static STORES_TO_LIVE: AtomicI64 = AtomicI64::new(-1);

pub fn crash_point() {
    if STORES_TO_LIVE.load(Relaxed) >= 0 && STORES_TO_LIVE.fetch_sub(1, Relaxed) == 0 {
        kill_process(getpid(), Signal::KILL).unwrap();
    }
}

fn die_after_store(number: i64) {
    STORES_TO_LIVE.store(number, Relaxed);
}

/// A forked process. It is killed if the test ends first.
struct Child(Option<Pid>);

impl Child {
    fn fork(work: impl FnOnce()) -> Self {
        // SAFETY: tests run one at a time, and the child leaves by `_exit`.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into()),
                pid => Self(Some(Pid::from_raw(pid).unwrap())),
            }
        }
    }

    fn signal(&self, signal: Signal) {
        kill_process(self.0.unwrap(), signal).unwrap();
    }

    fn has_ended(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(self.0.unwrap()), options).unwrap().is_some()
    }

    /// Whether it ran to its end, rather than being killed. Its panic is ours.
    fn finished(mut self) -> bool {
        let (_, status) = waitpid(self.0.take(), WaitOptions::empty()).unwrap().unwrap();
        let killed = status.terminating_signal() == Some(libc::SIGKILL);
        assert!(killed || status.exit_status() == Some(0), "the child failed: {status:?}");
        !killed
    }

    fn kill(self) {
        self.signal(Signal::KILL);
        self.finished();
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.signal(Signal::KILL);
            waitpid(self.0, WaitOptions::empty()).unwrap();
        }
    }
}

/// Counters that forked children share with the test, outside the arena under test.
struct Counters(Tensor);

impl Counters {
    fn new(len: usize) -> Self {
        Self(Arena::new().unwrap().empty(&[len], DType::UInt64, Device::cpu()).unwrap())
    }

    fn at(&self, index: usize) -> &AtomicU64 {
        assert!(index < self.0.shape()[0]);
        // SAFETY: the element exists, is aligned, and is only ever used as an atomic.
        unsafe { AtomicU64::from_ptr(self.0.data_ptr().cast::<u64>().add(index)) }
    }

    fn get(&self, index: usize) -> u64 {
        self.at(index).load(SeqCst)
    }

    fn set(&self, index: usize, value: u64) {
        self.at(index).store(value, SeqCst);
    }
}

/// A private tensor whose every element follows from `seed`, which is the first.
fn pattern(seed: u64, len: usize) -> Tensor {
    Tensor::from_vec((0..len as u64).map(|at| seed ^ at << 44).collect(), &[len]).unwrap()
}

/// Checks a [`pattern`] and returns its seed.
fn seed_of(tensor: &Tensor) -> u64 {
    let values = tensor.to_vec::<u64>().unwrap();
    assert!(values == pattern(values[0], values.len()).to_vec::<u64>().unwrap(), "wrong bytes");
    values[0]
}

fn shared_pattern(arena: &Arena, seed: u64, len: usize) -> Tensor {
    arena.share(pattern(seed, len)).unwrap().try_into().unwrap()
}

fn poll(queue: &Queue) -> Option<Value> {
    match queue.get_timeout(Duration::ZERO) {
        Err(Error::Timeout(_)) => None,
        outcome => Some(outcome.unwrap()),
    }
}
