//! How long a call may block, and what its thread does meanwhile.

use std::ops::RangeInclusive;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::Result;

/// Lets an embedding runtime take part in blocking: Python gives up its lock and looks for Ctrl-C.
pub trait Blocker {
    /// Runs work that may take long.
    fn run(&self, work: &mut (dyn FnMut() + Send));

    /// Asked after each sleep. An error ends the call.
    fn check(&self) -> Result<()>;
}

struct PlainThread;

impl Blocker for PlainThread {
    fn run(&self, work: &mut (dyn FnMut() + Send)) {
        work();
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// A deadline and a [`Blocker`], passed down through every call that may block.
#[derive(Clone, Copy)]
pub struct Wait<'a> {
    deadline: Option<Instant>,
    blocker: &'a dyn Blocker,
    is_idle: bool,
}

impl Wait<'static> {
    /// No deadline.
    pub const FOREVER: Self = Self { deadline: None, blocker: &PlainThread, is_idle: false };

    /// A deadline `timeout` from now.
    pub fn at_most(timeout: Duration) -> Self {
        Self::new(Some(timeout), &PlainThread)
    }
}

impl<'a> Wait<'a> {
    /// Bounds every sleep, since whoever should end it may have been killed.
    pub const MAX_SLEEP: Duration = Duration::from_millis(100);

    /// Bounds the sleeps of [`Self::idle_sleeps`].
    pub const MAX_IDLE_SLEEP: Duration = Duration::from_secs(2);

    /// A timeout too long for the clock counts as none.
    pub fn new(timeout: Option<Duration>, blocker: &'a dyn Blocker) -> Self {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Self { deadline, blocker, is_idle: false }
    }

    /// For a caller that waits again after each timeout: its idle sleeps are long from the first.
    pub fn idle(self) -> Self {
        Self { is_idle: true, ..self }
    }

    /// Returns a `Wait` with this blocker and another timeout.
    pub fn with_timeout(self, timeout: Option<Duration>) -> Self {
        Self::new(timeout, self.blocker)
    }

    /// Returns a copy whose deadline is no later than `timeout` from now.
    pub fn capped(self, timeout: Duration) -> Self {
        let deadline =
            self.deadline.into_iter().chain(self.with_timeout(Some(timeout)).deadline).min();
        Self { deadline, ..self }
    }

    /// Whether only success or an error can end it.
    pub fn is_endless(&self) -> bool {
        self.deadline.is_none()
    }

    /// How long the next sleep may last, or `None` once the deadline has passed.
    pub fn next_sleep(&self) -> Option<Duration> {
        let Some(deadline) = self.deadline else { return Some(Self::MAX_SLEEP) };
        let left = deadline.saturating_duration_since(Instant::now());
        (!left.is_zero()).then(|| left.min(Self::MAX_SLEEP))
    }

    /// Like [`Self::next_sleep`] again and again, for a waiter that only an unlucky kill leaves
    /// unwoken. The longer it has waited, the longer it sleeps, so an idle process seldom wakes.
    pub fn idle_sleeps(&self) -> impl Iterator<Item = Duration> + use<> {
        let (deadline, mut started) = (self.deadline, None);
        let shortest = if self.is_idle { Self::MAX_IDLE_SLEEP } else { Self::MAX_SLEEP };
        std::iter::from_fn(move || {
            let now = Instant::now();
            let waited = now - *started.get_or_insert(now);
            let sleep = waited.clamp(shortest, Self::MAX_IDLE_SLEEP);
            let left = deadline.map_or(sleep, |deadline| deadline.saturating_duration_since(now));
            (!left.is_zero()).then(|| left.min(sleep))
        })
    }

    /// Runs long work through the blocker.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let (mut work, mut outcome) = (Some(work), None);
        self.blocker.run(&mut || outcome = work.take().map(|work| work()));
        outcome.expect("a blocker runs its work once")
    }

    /// Runs a sleep through the blocker, then asks it whether to go on.
    pub fn sleep<T: Send>(&self, sleep: impl FnOnce() -> T + Send) -> Result<T> {
        let outcome = self.run(sleep);
        self.blocker.check()?;
        Ok(outcome)
    }
}

/// Decides whether a waiter spins before it sleeps. On a busy machine a spin takes the processor
/// from the very thread that is awaited, so each spin that fails doubles the waits that skip it.
#[derive(Default)]
pub struct Backoff {
    /// How many waits were to skip the spin after the last failure.
    penalty: AtomicU32,
    skips_left: AtomicU32,
}

impl Backoff {
    /// Whether this wait is to spin. If not, it counts as skipped.
    #[inline]
    pub fn should_spin(&self) -> bool {
        self.skips_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err()
    }

    /// Notes a spin that saw what it waited for.
    #[inline]
    pub fn succeeded(&self) {
        self.penalty.store(self.penalty.load(Relaxed) / 2, Relaxed);
    }

    /// Notes a spin that ran out. `skips` bounds the number of waits that now skip it.
    pub fn failed(&self, skips: RangeInclusive<u32>) {
        let penalty = (self.penalty.load(Relaxed) * 2 + 1).clamp(*skips.start(), *skips.end());
        self.penalty.store(penalty, Relaxed);
        self.skips_left.store(penalty, Relaxed);
    }
}
