//! The time by which the scheduler and the lifecycle go.

use std::time::{Duration, Instant};

/// How often a thread that waits for a worker looks at the clock and at the server.
pub const POLL_INTERVAL: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 100 });

/// The same for a thread that is woken for all that is urgent.
pub const IDLE_INTERVAL: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 2000 });

/// The system's clock, at no cost. In this crate's tests it stands still until the test moves it.
#[derive(Clone)]
#[cfg_attr(not(test), derive(Default))]
pub struct Clock {
    #[cfg(test)]
    pub manual: std::sync::Arc<std::sync::Mutex<Instant>>,
}

impl Clock {
    #[inline]
    pub fn now(&self) -> Instant {
        #[cfg(test)]
        return *self.manual.lock().unwrap();
        #[cfg(not(test))]
        Instant::now()
    }

    pub fn since(&self, earlier: Instant) -> Duration {
        self.now() - earlier
    }
}

#[cfg(test)]
impl Default for Clock {
    fn default() -> Self {
        Self { manual: std::sync::Arc::new(Instant::now().into()) }
    }
}
