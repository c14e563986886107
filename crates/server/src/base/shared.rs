//! The resources that every layer uses.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tensorferry::Arena;
use tokio::runtime::Handle;

use super::cache::Cache;
use super::clock::Clock;
use super::log::Log;
use super::memory::Budget;
use super::options::Options;
use super::shutdown::Shutdown;
use super::trace::Tracer;

/// It knows no model and no worker, so any of them may hold it.
pub struct Shared {
    pub options: Options,
    pub arena: Arena,
    /// For the messages between server and workers. Models cannot fill it.
    pub control_arena: Arena,
    pub budget: Budget,
    /// Set when a model is refused memory, so that clients who sit on responses are closed.
    pub is_short_of_memory: AtomicBool,
    pub cache: Option<Arc<Cache>>,
    pub log: Arc<Log>,
    pub tracer: Tracer,
    pub clock: Clock,
    pub runtime: Handle,
    pub shutdown: Shutdown,
}

impl Shared {
    pub fn new(
        options: Options,
        [arena, control_arena]: [Arena; 2],
        log: Arc<Log>,
        runtime: Handle,
    ) -> Result<Self, String> {
        // The largest request must fit, packed and unpacked, beside others.
        let largest = options.http_max_input_size.max(options.grpc_max_input_size);
        let budget = Budget::new((3 * largest).max(arena.limit() as usize / 2));
        let (is_short_of_memory, clock, shutdown) = Default::default();
        Ok(Self {
            cache: options.cache_size.map(|size| Arc::new(Cache::new(size))),
            tracer: Tracer::new(&options.trace, &log)?,
            options,
            arena,
            control_arena,
            budget,
            is_short_of_memory,
            log,
            clock,
            runtime,
            shutdown,
        })
    }
}
