//! What every layer uses: options, the log, traces, the cache, memory budgets, the clock and the shutdown.

pub mod access;
pub mod cache;
pub mod clock;
pub mod flow_control;
pub mod inline_task;
pub mod log;
pub mod memory;
pub mod options;
mod otlp;
pub mod shared;
pub mod shutdown;
pub mod signals;
pub mod sync;
pub mod temp_dir;
pub mod throttle;
pub mod trace;

pub use self::access::{Api, Missing};
pub use self::clock::{Clock, IDLE_INTERVAL, POLL_INTERVAL};
pub use self::flow_control::{CreditOwed, CreditWindow};
pub use self::log::{Level, Log, one_line};
pub use self::memory::{Budget, Buffer, Charge, Meter, UNCHARGED_BYTES, is_fair};
pub use self::options::{Credentials, Mode, Options};
pub use self::shared::Shared;
pub use self::signals::Signals;
pub use self::sync::{block_if_large, locked, run_blocking, wait_for};
pub use self::temp_dir::TempDir;
pub use self::throttle::Throttle;
