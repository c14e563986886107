//! How the server is set up. The command line, which has the defaults, is in Python.

use std::path::PathBuf;
use std::time::Duration;

use regex_lite::{Regex, RegexBuilder};
use serde::{Deserialize, Deserializer};

use super::access::Keys;
use super::{log, trace};

/// The settings of one server. `tensorferry serve --help` explains those that are flags.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, serde(default))]
#[expect(missing_docs)]
pub struct Options {
    /// The interpreter for models that name no environment.
    pub python: PathBuf,
    /// The script that makes an interpreter a worker.
    pub worker_script: PathBuf,
    /// Warnings about the command line, for the log.
    pub warnings: Vec<String>,

    pub model_repository: Vec<PathBuf>,
    /// `None` loads all.
    pub load_model: Option<Vec<String>>,
    pub(crate) model_control_mode: Mode,
    pub repository_poll_secs: f64,
    pub model_load_thread_count: usize,
    pub model_load_retry_count: u32,
    /// These two are for on-demand mode.
    pub model_idle_secs: Option<f64>,
    pub model_memory_limit: Option<u64>,
    pub backend_directory: PathBuf,
    /// Each is a backend's name, or an empty one for all, with a key and a value.
    pub backend_config: Vec<(String, String, String)>,
    pub allow_model_upload: bool,
    pub allow_client_shm: bool,
    pub model_config_name: Option<String>,
    pub auto_complete: bool,
    pub device_type: Option<String>,
    pub exit_on_error: bool,
    pub strict_readiness: bool,
    pub exit_timeout_secs: f64,
    /// `None` leaves it to whether a proxy may be in front.
    pub drain_delay_secs: Option<f64>,
    pub execute_timeout_secs: Option<f64>,
    /// Each model has one worker, which can read the server's standard input.
    pub dev: bool,
    /// Models are checked, and none of their code runs.
    pub check_only: bool,

    /// Host and port, or `None` to leave the service off.
    pub http: Option<(String, u16)>,
    pub grpc: Option<(String, u16)>,
    pub metrics: Option<(String, u16)>,
    pub reuse_http_port: bool,
    pub reuse_grpc_port: bool,
    pub http_thread_count: Option<usize>,
    pub(crate) http_tls: Option<Credentials>,
    pub(crate) grpc_tls: Option<Credentials>,
    pub(crate) http_keys: Keys,
    pub(crate) grpc_keys: Keys,
    pub(crate) http_header_forward_pattern: Option<Pattern>,
    pub(crate) grpc_header_forward_pattern: Option<Pattern>,
    pub http_allow_origin: Vec<String>,
    pub max_connections: usize,
    /// These four are in milliseconds. Zero turns off the pings, the age limit, or its grace's end.
    pub grpc_keepalive_time: u64,
    pub grpc_keepalive_timeout: u64,
    pub grpc_max_connection_age: u64,
    pub grpc_max_connection_age_grace: u64,

    pub http_max_input_size: usize,
    pub grpc_max_input_size: usize,
    pub max_json_depth: usize,
    pub max_queued_requests: usize,
    pub max_open_requests: usize,
    pub stream_buffer_size: usize,
    pub arena_size: Option<u64>,
    pub cache_size: Option<usize>,
    /// Gives the allocator's free memory back to the system, if the heap is the server's own.
    #[serde(skip)]
    pub trim_heap: Option<fn()>,

    /// The log's settings at the start.
    pub(crate) log: log::Settings,
    pub log_file: Option<PathBuf>,
    pub access_log: bool,
    pub(crate) trace: trace::Config,
    pub allow_cpu_metrics: bool,
    pub allow_gpu_metrics: bool,
    pub counter_latencies: bool,
    pub histogram_latencies: bool,
    /// Empty unless summaries are on.
    pub summary_quantiles: Vec<f64>,
}

impl Options {
    pub(crate) fn exit_timeout(&self) -> Duration {
        Duration::from_secs_f64(self.exit_timeout_secs)
    }

    pub(crate) fn execute_timeout(&self) -> Option<Duration> {
        self.execute_timeout_secs.map(Duration::from_secs_f64)
    }
}

/// `--model-control-mode`: Triton's three, and our own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    None,
    Explicit,
    Poll,
    OnDemand,
}

/// The PEM files of one port.
#[derive(Clone, Debug, Deserialize)]
pub struct Credentials {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// If given, clients need a certificate that one of these has signed.
    pub authorities: Option<PathBuf>,
}

/// A regular expression for the names of headers, which have no case.
#[derive(Debug)]
pub struct Pattern(pub Regex);

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let regex = RegexBuilder::new(&text.replace("(?-i)", "")).case_insensitive(true).build();
        let unfit = |error| format!("the header pattern '{text}' is not valid: {error}");
        regex.map(Self).map_err(|error| serde::de::Error::custom(unfit(error)))
    }
}
