//! The server from start to end: open the ports, load, serve, drain, finalize.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use rustix::process::{Pid, Signal, kill_process};
use tensorferry::Arena;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tokio::task::{self, JoinHandle};
use tokio::time::{sleep, timeout};

use crate::base::signals::Demand;
use crate::base::{Level, Log, Options, Shared, Signals};
use crate::frontend::listener;
use crate::frontend::ports::{self, Port};
use crate::frontend::tls::Tls;
use crate::lifecycle::control::ModelManager;
use crate::process::child;
use crate::service::{Service, Start};
use crate::wire::CONTROL_BYTES;

/// Models get at least this long to finalize, even if draining took all the time there was.
const MIN_GRACE: Duration = Duration::from_secs(2);

/// How long the errors of requests that were cut short have to reach their clients.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

/// After SIGTERM, proxies need about this long to learn that they should send no more.
const DRAIN_DELAY: Duration = Duration::from_secs(5);

const FIRST_PROGRESS: Duration = Duration::from_secs(3);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

/// The name and the address of each port that is open.
pub type Addresses = Vec<(&'static str, SocketAddr)>;

/// Serves until SIGTERM or SIGINT. `on_ready` is given the HTTP address, if there is one, once
/// the models have loaded.
pub fn run(options: Options, on_ready: impl FnOnce(Option<SocketAddr>)) -> Result<(), String> {
    let on_ready = |all: Addresses| on_ready(all.iter().find(|it| it.0 == "HTTP").map(|it| it.1));
    let (server, runtime) = Server::new(options, None)?;
    server.run(runtime, Signals::catch, on_ready)
}

pub struct Server {
    pub service: Arc<Service>,
    pub manager: Arc<ModelManager>,
}

impl Server {
    /// With no `arena`, it makes one.
    pub fn new(options: Options, arena: Option<Arena>) -> Result<(Self, Runtime), String> {
        let log = Arc::new(Log::open(options.log, options.log_file.as_deref(), options.dev)?);
        let (arenas, runtime) =
            acquire(&options, arena).inspect_err(|cause| log_failure(&log, &options, cause))?;
        for warning in &options.warnings {
            log.write(Level::Warning, warning);
        }
        let shared = Arc::new(Shared::new(options, arenas, log, runtime.handle().clone())?);
        let (service, manager) = Service::new(shared, Box::new(child::spawn_process));
        Ok((Self { service, manager }, runtime))
    }

    pub fn run(
        &self,
        runtime: Runtime,
        signals: impl FnOnce() -> io::Result<Signals>,
        on_ready: impl FnOnce(Addresses),
    ) -> Result<(), String> {
        let Shared { options, log, shutdown, tracer, .. } = &*self.service.shared;
        let outcome = runtime.block_on(async {
            let mut signals =
                signals().map_err(|error| format!("cannot catch signals: {error}"))?;
            let outcome = self.serve(&mut signals, on_ready).await;
            if let Err(cause) = &outcome {
                log_failure(log, options, cause);
            }
            tokio::select! {
                () = self.stop(options.exit_timeout()) => outcome,
                () = self.next_interrupt(&mut signals) => outcome,
            }
        });
        shutdown.abandon();
        runtime.shutdown_timeout(FLUSH_TIMEOUT);
        self.manager.close();
        tracer.close();
        outcome
    }

    async fn serve(
        &self,
        signals: &mut Signals,
        on_ready: impl FnOnce(Addresses),
    ) -> Result<(), String> {
        let ports = ports::bind_all(&self.service.shared.options)?;
        let tls = Vec::from_iter(ports.iter().filter_map(|port| port.tls.clone()));
        let banner: String = ports.iter().map(Port::banner).collect();
        let addresses: Addresses = ports.iter().map(|port| (port.name, port.address)).collect();
        let is_exposed = addresses.iter().any(|(_, address)| !address.ip().is_loopback());

        // Another server answers on a shared port, and must keep its clients until we can serve.
        let (shared, own): (Vec<_>, Vec<_>) = ports.into_iter().partition(|port| port.is_shared);
        let (opener, opened) = mpsc::unbounded_channel();
        let open = move |ports: Vec<Port>| {
            ports.into_iter().try_for_each(|it| it.listen().map(|it| drop(opener.send(it))))
        };
        self.service.start.send_replace(Start::Loading);
        open(own)?;
        let drained = (!addresses.is_empty())
            .then(|| tokio::spawn(listener::serve(self.service.clone(), opened)));
        let started = tokio::select! {
            loaded = self.load_models(&addresses) => Some(loaded.and_then(|()| self.report_models(signals))),
            _ = self.next_stop(signals, &tls) => None,
        };
        let started = started.map(|outcome| outcome.and_then(|()| open(shared)));
        let mut may_have_proxy = false;
        if let Some(Ok(())) = started {
            self.service.start.send_replace(Start::Done);
            self.announce(signals, &banner);
            on_ready(addresses);
            may_have_proxy = self.next_stop(signals, &tls).await == Demand::Terminate
                && (is_exposed || self.service.is_probed());
        } else {
            self.service.start.send_replace(Start::Abandoned);
        }
        let is_logged =
            matches!(signals, Signals::Caught { .. }) && !matches!(started, Some(Err(_)));
        tokio::select! {
            () = self.leave(may_have_proxy, is_logged, drained) => started.unwrap_or(Ok(())),
            () = self.next_interrupt(signals) => {
                self.service.shared.shutdown.abandon();
                Err("stopped without draining".into())
            }
        }
    }

    /// Loads the models that the server starts with, and logs how far it is if that takes long.
    async fn load_models(&self, addresses: &Addresses) -> Result<(), String> {
        let manager = self.manager.clone();
        let mut loading = task::spawn_blocking(move || manager.start());
        let ports = addresses.iter().map(|(name, address)| format!("; {name} is on {address}"));
        let (ports, mut interval) = (String::from_iter(ports), FIRST_PROGRESS);
        loop {
            if let Ok(loaded) = timeout(interval, &mut loading).await {
                return loaded.map_err(|error| error.to_string())?;
            }
            let (done, waiting) = self.manager.progress();
            let names = Vec::from_iter(waiting.iter().take(8).map(String::as_str)).join(", ");
            let all = done + waiting.len();
            let progress = format_args!(
                "not ready: {done} of {all} models are done, and next are {names}{ports}"
            );
            self.service.shared.log.write(Level::Info, progress);
            interval = PROGRESS_INTERVAL;
        }
    }

    /// Acts on other signals until one says to stop.
    async fn next_stop(&self, signals: &mut Signals, tls: &[Tls]) -> Demand {
        let log = &self.service.shared.log;
        loop {
            match signals.next().await {
                Demand::Reopen => {
                    let outcomes = [log.reopen()].into_iter().chain(tls.iter().map(Tls::reload));
                    for cause in outcomes.filter_map(Result::err) {
                        log.write(Level::Error, format_args!("{cause}; the old one stays in use"));
                    }
                    log.write(Level::Info, "SIGHUP has been handled");
                }
                Demand::LogStacks => {
                    let models = self.service.loaded_models();
                    let pids =
                        models.iter().filter_map(|it| it.scheduler()).flat_map(|it| it.pids());
                    for pid in pids.filter_map(|pid| Pid::from_raw(pid as i32)) {
                        let _ = kill_process(pid, Signal::USR1);
                    }
                }
                stop => return stop,
            }
        }
    }

    async fn next_interrupt(&self, signals: &mut Signals) {
        while self.next_stop(signals, &[]).await != Demand::Interrupt {}
    }

    /// Prints for the person who started the program, wherever the log goes.
    fn announce(&self, signals: &Signals, text: &str) {
        let log = &self.service.shared.log;
        match signals {
            Signals::Embedded(_) => {}
            _ if log.owns_output() => text.lines().for_each(|line| log.write(Level::Info, line)),
            _ => drop(writeln!(io::stdout(), "{text}")),
        }
    }

    /// Fails if a model did not load, unless the server is to serve the others.
    fn report_models(&self, signals: &Signals) -> Result<(), String> {
        let table = self.manager.repository.table();
        self.announce(signals, &table);
        if !self.service.shared.options.exit_on_error || self.manager.repository.all_are_ready() {
            return Ok(());
        }
        Err(match signals {
            Signals::Caught { .. } => {
                "failed to load all models; --exit-on-error=false serves the others".into()
            }
            Signals::Embedded(_) => {
                format!("failed to load all models; exit_on_error=False serves the others\n{table}")
            }
        })
    }

    /// Says that the server is not ready, and gives proxies time to notice. Then waits for the last
    /// connection to close, within the exit timeout, and stops the models.
    async fn leave(&self, may_have_proxy: bool, is_logged: bool, drained: Option<JoinHandle<()>>) {
        let Shared { options, log, shutdown, .. } = &*self.service.shared;
        let usual_delay = if may_have_proxy { DRAIN_DELAY } else { Duration::ZERO };
        let delay = options.drain_delay_secs.map_or(usual_delay, Duration::from_secs_f64);
        shutdown.leave();
        if is_logged {
            log.write(Level::Info, format_args!("draining after {delay:?}; SIGINT stops at once"));
        }
        sleep(delay).await;
        shutdown.draining.send_replace(true);
        let (started, mut drained) = (Instant::now(), OptionFuture::from(drained));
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
        self.manager.pools.wake_all();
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
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(options.http_thread_count.unwrap_or((cores / 2).clamp(1, 8)))
        .thread_name("network")
        .enable_all()
        .build()
        .map_err(|error| format!("cannot start the server's threads: {error}"))?;
    Ok((arenas, runtime))
}

/// The caller reports the cause on standard error, where a plain log would repeat it.
fn log_failure(log: &Log, options: &Options, cause: &str) {
    if options.log_file.is_some() || log.owns_output() {
        log.write(Level::Error, cause);
    }
}
