//! The server from start to end: bind, load, serve, drain, finalize.

use std::env;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tensorferry::Arena;
use tensorferry_protocol::schema::ServerMetadataResponse;
use tokio::runtime::{Handle, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio::task;
use tokio::time::timeout;

use crate::base::log::{Level, Log};
use crate::base::memory::{Budget, Meter};
use crate::base::options::Options;
use crate::base::sync::locked;
use crate::frontend::listener::{self, Port, Protocol};
use crate::frontend::tls::Tls;
use crate::lifecycle::control::{self, Control};
use crate::model::repository::Repository;
use crate::pipeline::deadlock::DeadlockDetector;
use crate::pipeline::sequence_gate::SequenceGate;
use crate::process::environment::Environments;
use crate::shm::Regions;
use crate::stats::Metrics;
use crate::wire::channel::CONTROL_BYTES;

/// Models get at least this long to finalize, even if draining took all the time there was.
const LEAST_GRACE: Duration = Duration::from_secs(2);

/// For the errors of requests that were cut short to reach their clients.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// What every part of the server shares.
pub struct Context {
    pub options: Options,
    pub arena: Arena,
    /// For the messages between server and workers. Models cannot fill it.
    pub control_arena: Arena,
    pub budget: Budget,
    /// The arena's bytes that uploads hold ahead of their arrival.
    pub advances: Meter,
    /// Set when a model is refused memory, so that clients who sit on responses are closed.
    pub is_short_of_memory: AtomicBool,
    pub log: Log,
    pub metrics: Metrics,
    pub environments: Environments,
    pub repository: Repository,
    pub control: Control,
    pub regions: Regions,
    pub runtime: Handle,
    pub stalls: DeadlockDetector,
    pub gate: SequenceGate,
    /// Those that end once the server is stopping.
    threads: Mutex<Vec<JoinHandle<()>>>,
    /// True once no new request is wanted.
    pub draining: watch::Sender<bool>,
    /// Set when the models are to finalize, to the time by which they must have.
    deadline: OnceLock<Instant>,
    /// Set when they are not to finalize after all.
    is_abandoned: AtomicBool,
}

impl Context {
    fn new(
        options: Options,
        [arena, control_arena]: [Arena; 2],
        log: Log,
        runtime: Handle,
    ) -> Self {
        // The largest request must fit, packed and unpacked, beside others.
        let largest = options.http_max_input_size.max(options.grpc_max_input_size);
        Self {
            budget: Budget::new((3 * largest).max(arena.limit() as usize / 2)),
            advances: Meter::default(),
            is_short_of_memory: AtomicBool::new(false),
            arena,
            control_arena,
            runtime,
            stalls: DeadlockDetector::default(),
            gate: SequenceGate::default(),
            is_abandoned: AtomicBool::new(false),
            log,
            metrics: Metrics::default(),
            environments: Environments::default(),
            repository: Repository::default(),
            control: Control::default(),
            regions: Regions::new(&options),
            threads: Mutex::default(),
            draining: watch::Sender::new(false),
            deadline: OnceLock::new(),
            options,
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.deadline.get().is_some()
    }

    pub fn is_overdue(&self) -> bool {
        self.is_abandoned.load(Relaxed)
            || self.deadline.get().is_some_and(|it| Instant::now() > *it)
    }

    /// Starts a thread that the server waits for when it stops.
    pub fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), String> {
        let thread = thread::Builder::new().name(name.into()).spawn(work);
        let thread = thread.map_err(|error| format!("cannot start a thread: {error}"))?;
        let mut threads = locked(&self.threads);
        threads.retain(|thread| !thread.is_finished());
        threads.push(thread);
        Ok(())
    }

    pub async fn is_ready(&self) -> bool {
        !self.options.strict_readiness
            || self.repository.all_are_ready() && self.repository.all_say_they_are_ready().await
    }

    pub fn metadata(&self) -> ServerMetadataResponse {
        let extensions = [
            "binary_tensor_data",
            "classification",
            "generate",
            "logging",
            "model_configuration",
            "model_repository",
            "model_repository(unload_dependents)",
            "parameters",
            "schedule_policy",
            "sequence",
            "statistics",
        ];
        let sharing = ["cuda_shared_memory", "system_shared_memory"];
        let sharing = sharing.into_iter().filter(|_| self.options.allow_client_shm);
        ServerMetadataResponse {
            name: "tensorferry".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            extensions: extensions.into_iter().chain(sharing).map(String::from).collect(),
        }
    }

    pub fn exit_timeout(&self) -> Duration {
        Duration::from_secs_f64(self.options.exit_timeout_secs)
    }

    /// Ends what is still in flight, and finalizes the models.
    async fn stop(self: &Arc<Self>, grace: Duration) {
        self.deadline.get_or_init(|| Instant::now() + grace.max(LEAST_GRACE));
        let threads = std::mem::take(&mut *locked(&self.threads));
        let _ = task::spawn_blocking(|| threads.into_iter().for_each(|it| drop(it.join()))).await;
        self.repository.clear();
        self.control.clear();
    }
}

/// Serves until SIGTERM or SIGINT. `on_ready` is given the HTTP address, if there is one, once
/// the ports are open.
pub fn run(options: Options, on_ready: impl FnOnce(Option<SocketAddr>)) -> Result<(), String> {
    let (runtime, context) = prepare(options, None)?;
    let on_ready = |ports: Ports| on_ready(ports.iter().find(|it| it.0 == "HTTP").map(|it| it.1));
    run_on(runtime, &context, Signals::catch, on_ready)
}

/// The name and the address of each service that is on.
pub type Ports = Vec<(&'static str, SocketAddr)>;

/// With no `arena`, it makes one.
pub fn prepare(options: Options, arena: Option<Arena>) -> Result<(Runtime, Arc<Context>), String> {
    let log = Log::open(&options)?;
    let acquire = || {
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
    };
    let (arenas, runtime) =
        acquire().inspect_err(|cause: &String| log_failure(&log, &options, cause))?;
    let context = Arc::new(Context::new(options, arenas, log, runtime.handle().clone()));
    context.options.warnings.iter().for_each(|warning| context.log.write(Level::Warning, warning));
    Ok((runtime, context))
}

/// The caller reports the cause on standard error, where a log that has no file would repeat it.
fn log_failure(log: &Log, options: &Options, cause: &str) {
    if options.log_file.is_some() {
        log.write(Level::Error, cause);
    }
}

pub fn run_on(
    runtime: Runtime,
    context: &Arc<Context>,
    signals: impl FnOnce() -> io::Result<Signals>,
    on_ready: impl FnOnce(Ports),
) -> Result<(), String> {
    let outcome = runtime.block_on(async {
        let mut signals = signals().map_err(|error| format!("cannot catch signals: {error}"))?;
        let outcome = serve(context, &mut signals, on_ready).await;
        if let Err(cause) = &outcome {
            log_failure(&context.log, &context.options, cause);
        }
        tokio::select! {
            () = context.stop(context.exit_timeout()) => outcome,
            () = signals.next_urgent() => outcome,
        }
    });
    context.is_abandoned.store(true, Relaxed);
    runtime.shutdown_timeout(LAST_WORDS);
    context.repository.clear();
    context.control.clear();
    outcome
}

async fn serve(
    context: &Arc<Context>,
    signals: &mut Signals,
    on_ready: impl FnOnce(Ports),
) -> Result<(), String> {
    let options = &context.options;
    let tls =
        |files: &Option<_>, protocol| files.as_ref().map(|it| Tls::new(it, protocol)).transpose();
    let services = [
        ("HTTP", &options.http, tls(&options.http_tls, "http/1.1")?, Protocol::Http),
        ("gRPC", &options.grpc, tls(&options.grpc_tls, "h2")?, Protocol::Grpc),
        ("metrics", &options.metrics, None, Protocol::Metrics),
    ];
    // Bound now, so that a port in use fails at once, but not listening until there are models.
    let mut sockets = Vec::new();
    for (name, address, tls, protocol) in services {
        let Some((host, port)) = address else { continue };
        let refused = move |error| format!("cannot serve {name} on {host}:{port}: {error}");
        sockets.push((name, listener::bind(host, *port).map_err(refused)?, tls, protocol, refused));
    }

    let loader = context.clone();
    tokio::select! {
        loaded = task::spawn_blocking(move || control::start(&loader)) => {
            loaded.map_err(|error| error.to_string())??;
        }
        () = signals.next() => return Ok(()),
    };
    let table = context.repository.table();
    signals.announce(&table);
    if options.exit_on_error && !context.repository.all_are_ready() {
        return Err(match signals {
            Signals::Caught(_) => {
                "failed to load all models; --exit-on-error=false serves the others".into()
            }
            Signals::Told(_) => {
                format!("failed to load all models; exit_on_error=False serves the others\n{table}")
            }
        });
    }

    let (mut listeners, mut ports, mut banner) = (Vec::new(), Ports::new(), String::new());
    for (name, socket, tls, protocol, refused) in sockets {
        let listener = socket.listen(4096).map_err(refused)?;
        let address = listener.local_addr().map_err(refused)?;
        let hint = format!(" (this machine only; see --{}-address)", name.to_lowercase());
        let hint = if address.ip().is_loopback() { &hint } else { "" };
        let secured = if tls.is_some() { " with TLS" } else { "" };
        banner += &format!("Serving {name} on {address}{secured}{hint}\n");
        ports.push((name, address));
        listeners.push(Port { listener, protocol, tls });
    }
    let mut drained = tokio::spawn(listener::serve(context.clone(), listeners));
    signals.announce(&banner);
    on_ready(ports);

    signals.next().await;
    if let Signals::Caught(_) = signals {
        context.log.write(Level::Info, "draining; SIGINT stops at once");
    }
    context.draining.send_replace(true);
    let finish = async {
        let started = Instant::now();
        let in_time = timeout(context.exit_timeout(), &mut drained).await.is_ok();
        context.stop(context.exit_timeout().saturating_sub(started.elapsed())).await;
        if !in_time {
            context.log.write(Level::Warning, "--exit-timeout-secs cut requests short");
            let _ = timeout(LAST_WORDS, drained).await;
        }
    };
    tokio::select! {
        () = finish => Ok(()),
        () = signals.next_urgent() => {
            context.is_abandoned.store(true, Relaxed);
            Err("stopped without draining".into())
        }
    }
}

/// What stops the server.
pub enum Signals {
    /// SIGTERM and SIGINT, if it is a program of its own.
    Caught([Signal; 2]),
    /// The program that it is a part of.
    Told(UnboundedReceiver<()>),
}

impl Signals {
    fn catch() -> io::Result<Self> {
        Ok(Self::Caught([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        match self {
            Self::Caught([terminate, interrupt]) => tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            },
            Self::Told(told) => _ = told.recv().await,
        }
    }

    /// The signal to stop without draining. Supervisors may send SIGTERM any number of times.
    async fn next_urgent(&mut self) {
        match self {
            Self::Caught([_, interrupt]) => _ = interrupt.recv().await,
            Self::Told(told) => _ = told.recv().await,
        }
    }

    /// For the person who started the program, wherever the log goes.
    fn announce(&self, text: &str) {
        if let Self::Caught(_) = self {
            let _ = writeln!(io::stdout(), "{text}");
        }
    }
}
