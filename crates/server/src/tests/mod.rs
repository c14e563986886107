//! The schedulers and the lifecycle, driven with fake workers and a clock that the test moves.

mod fake_worker;
mod lifecycle;
mod scheduler;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};
use tempfile::TempDir;
use tensorferry::Arena;
use tensorferry_protocol::{DataType, Request, Tensor};
use tokio::runtime::{Builder, Runtime};

use crate::base::log::Log;
use crate::base::options::Options;
use crate::base::shared::Shared;
use crate::base::sync::locked;
use crate::wire::channel::CONTROL_BYTES;
use crate::wire::payload::Payload;

const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// The stream buffer's size.
const WINDOW: usize = 1024;

/// The start of every config.
const PORTS: &str = r#"
    max_batch_size: 4
    input { name: "x" data_type: TYPE_UINT8 dims: 1 }
    output { name: "y" data_type: TYPE_UINT8 dims: 1 }
"#;

/// What every layer needs, with a folder for a repository and a log.
struct Base {
    shared: Arc<Shared>,
    runtime: Runtime,
    folder: TempDir,
}

impl Base {
    /// `changes` has the options that differ from the usual ones.
    fn new(changes: Value) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("models")).unwrap();
        let mut options = json!({
            "python": "unused", "worker_script": "unused", "warnings": [],
            "model_repository": [folder.path().join("models")], "load_model": [],
            "model_control_mode": "explicit", "repository_poll_secs": 0,
            "model_load_thread_count": 2, "allow_model_upload": false, "allow_client_shm": false,
            "auto_complete": true, "exit_on_error": true, "strict_readiness": true,
            "exit_timeout_secs": 30, "http_max_input_size": 1024,
            "grpc_max_input_size": 1024, "max_json_depth": 8, "max_queued_requests": 100,
            "max_open_requests": 200, "stream_buffer_size": WINDOW,
        });
        options["log"] = json!({
            "log_info": true, "log_warning": true, "log_error": true, "log_verbose_level": 0,
            "log_format": "default",
        });
        options.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let options: Options = serde_json::from_value(options).unwrap();
        let log = Log::open(options.log, Some(&folder.path().join("log")), false).unwrap();
        let arenas = [16 << 20, CONTROL_BYTES].map(|limit| Arena::with_limit(limit).unwrap());
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let shared = Shared::new(options, arenas, Arc::new(log), runtime.handle().clone());
        let shared = Arc::new(shared.unwrap());
        Self { shared, runtime, folder }
    }

    fn advance(&self, time: Duration) {
        *locked(&self.shared.clock.manual) += time;
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("log")).unwrap()
    }
}

/// A request with a batch size of one.
fn request(id: &str) -> Request<Payload> {
    let data = Payload::Inline(Bytes::from_static(&[1]));
    let input = Tensor { name: "x".into(), datatype: DataType::UInt8, shape: vec![1, 1], data };
    Request { id: id.into(), inputs: vec![input], ..Request::default() }
}
