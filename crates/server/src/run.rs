//! The server from start to end: bind, load, serve, drain, finalize.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tensorferry::Arena;
use tokio::runtime::Runtime;
use tokio::task;
use tokio::time::timeout;

use crate::base::{Level, Log, Options, Shared, Signals};
use crate::frontend::listener;
use crate::frontend::ports::{self, BoundPort, Port};
use crate::lifecycle::control::ModelManager;
use crate::process::child;
use crate::service::Service;
use crate::wire::CONTROL_BYTES;

/// Models get at least this long to finalize, even if draining took all the time there was.
const MIN_GRACE: Duration = Duration::from_secs(2);

/// How long the errors of requests that were cut short have to reach their clients.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

/// The name and the address of each port that is open.
pub type Addresses = Vec<(&'static str, SocketAddr)>;

/// Serves until SIGTERM or SIGINT. `on_ready` is given the HTTP address, if there is one, once
/// the ports are open.
pub fn run(options: Options, on_ready: impl FnOnce(Option<SocketAddr>)) -> Result<(), String> {
    let on_ready = |all: Addresses| on_ready(all.iter().find(|it| it.0 == "HTTP").map(|it| it.1));
    let (server, runtime) = Server::new(options, None)?;
    server.run(runtime, Signals::catch, on_ready)
}

pub struct Server {
    pub service: Arc<Service>,
    manager: Arc<ModelManager>,
}

impl Server {
    /// With no `arena`, it makes one.
    pub fn new(options: Options, arena: Option<Arena>) -> Result<(Self, Runtime), String> {
        let log = Log::open(options.log, options.log_file.as_deref())?;
        let (arenas, runtime) =
            acquire(&options, arena).inspect_err(|cause| log_failure(&log, &options, cause))?;
        for warning in &options.warnings {
            log.write(Level::Warning, warning);
        }
        let shared = Arc::new(Shared::new(options, arenas, log, runtime.handle().clone()));
        let (service, manager) = Service::new(shared, Box::new(child::spawn_process));
        Ok((Self { service, manager }, runtime))
    }

    pub fn run(
        &self,
        runtime: Runtime,
        signals: impl FnOnce() -> io::Result<Signals>,
        on_ready: impl FnOnce(Addresses),
    ) -> Result<(), String> {
        let Shared { options, log, shutdown, .. } = &*self.service.shared;
        let outcome = runtime.block_on(async {
            let mut signals =
                signals().map_err(|error| format!("cannot catch signals: {error}"))?;
            let outcome = self.serve(&mut signals, on_ready).await;
            if let Err(cause) = &outcome {
                log_failure(log, options, cause);
            }
            tokio::select! {
                () = self.stop(options.exit_timeout()) => outcome,
                () = signals.next_urgent() => outcome,
            }
        });
        shutdown.abandon();
        runtime.shutdown_timeout(FLUSH_TIMEOUT);
        self.manager.close();
        outcome
    }

    async fn serve(
        &self,
        signals: &mut Signals,
        on_ready: impl FnOnce(Addresses),
    ) -> Result<(), String> {
        let Shared { options, log, shutdown, .. } = &*self.service.shared;
        let ports = ports::bind_all(options)?;
        let manager = self.manager.clone();
        tokio::select! {
            loaded = task::spawn_blocking(move || manager.start()) => {
                loaded.map_err(|error| error.to_string())??;
            }
            () = signals.next() => return Ok(()),
        };
        self.report_models(signals)?;

        let ports = ports.into_iter().map(BoundPort::listen).collect::<Result<Vec<_>, _>>()?;
        let banner: String = ports.iter().map(Port::banner).collect();
        let addresses = ports.iter().map(|port| (port.name, port.address)).collect();
        let drained = tokio::spawn(listener::serve(self.service.clone(), ports));
        signals.announce(&banner);
        on_ready(addresses);

        signals.next().await;
        if let Signals::Caught(_) = signals {
            log.write(Level::Info, "draining; SIGINT stops at once");
        }
        shutdown.draining.send_replace(true);
        tokio::select! {
            () = self.drain(drained) => Ok(()),
            () = signals.next_urgent() => {
                shutdown.abandon();
                Err("stopped without draining".into())
            }
        }
    }

    /// Fails if a model did not load, unless the server is to serve the others.
    fn report_models(&self, signals: &Signals) -> Result<(), String> {
        let table = self.manager.repository.table();
        signals.announce(&table);
        if !self.service.shared.options.exit_on_error || self.manager.repository.all_are_ready() {
            return Ok(());
        }
        Err(match signals {
            Signals::Caught(_) => {
                "failed to load all models; --exit-on-error=false serves the others".into()
            }
            Signals::Embedded(_) => {
                format!("failed to load all models; exit_on_error=False serves the others\n{table}")
            }
        })
    }

    /// Waits for the last connection to close, within the exit timeout, and then stops the models.
    async fn drain(&self, mut drained: task::JoinHandle<()>) {
        let Shared { options, log, .. } = &*self.service.shared;
        let started = Instant::now();
        let in_time = timeout(options.exit_timeout(), &mut drained).await.is_ok();
        self.stop(options.exit_timeout().saturating_sub(started.elapsed())).await;
        if !in_time {
            log.write(Level::Warning, "--exit-timeout-secs cut requests short");
            let _ = timeout(FLUSH_TIMEOUT, drained).await;
        }
    }

    /// Ends what is still in flight, and finalizes the models.
    async fn stop(&self, grace: Duration) {
        let threads = self.service.shared.shutdown.stop(grace.max(MIN_GRACE));
        let _ = task::spawn_blocking(|| threads.into_iter().for_each(|it| drop(it.join()))).await;
        self.manager.close();
    }
}

/// The main arena, the control arena and the network's threads.
fn acquire(options: &Options, arena: Option<Arena>) -> Result<([Arena; 2], Runtime), String> {
    let new_arena = || options.arena_size.map_or_else(Arena::new, Arena::with_limit);
    let arenas = arena
        .map_or_else(new_arena, Ok)
        .and_then(|arena| Ok([arena, Arena::with_limit(CONTROL_BYTES)?]));
    let arenas = arenas.map_err(|error| {
        format!("cannot make the arena (--arena-size): {error}").replace("limit=", "that")
    })?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(options.http_thread_count)
        .thread_name("network")
        .enable_all()
        .build()
        .map_err(|error| format!("cannot start the server's threads: {error}"))?;
    Ok((arenas, runtime))
}

/// The caller reports the cause on standard error, where a log that has no file would repeat it.
fn log_failure(log: &Log, options: &Options, cause: &str) {
    if options.log_file.is_some() {
        log.write(Level::Error, cause);
    }
}
