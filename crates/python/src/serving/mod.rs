//! The server, and a worker's connection to it.

mod aliases;
mod convert;
mod engine;
mod stub;

use std::net::SocketAddr;

use pyo3::prelude::*;
use tensorferry_server::{Options, Verdict};

pub use self::engine::{Engine, Inference};
pub use self::stub::bls_call::PyBlsCall;
pub use self::stub::link::{IncomingRequest, PyLink};
pub use self::stub::responder::Responder;
use crate::support::errors::{exception, invalid};

/// Serves until SIGTERM or SIGINT. `options` is JSON, and `on_ready` gets the HTTP address.
#[pyfunction]
pub fn serve(py: Python, options: &str, on_ready: Py<PyAny>) -> PyResult<()> {
    let mut options = parse(py, options)?;
    options.trim_heap = Some(trim_heap);
    limit_heap();
    let tell = |address: Option<SocketAddr>| call_back(&on_ready, address.map(|it| it.to_string()));
    py.detach(|| tensorferry_server::run(options, tell)).map_err(|it| exception(py, "Error", it))
}

/// Says for each model whether it would load, and runs none of their code.
#[pyfunction]
pub fn check_models(py: Python, options: &str) -> PyResult<Vec<Verdict>> {
    let options = parse(py, options)?;
    py.detach(|| tensorferry_server::check_models(options)).map_err(|it| exception(py, "Error", it))
}

fn parse(py: Python, json: &str) -> PyResult<Options> {
    // An error in a value says no line and column, which would mean nothing to the user.
    let options = serde_json::from_str(json).and_then(serde_json::from_value);
    options.map_err(|error| invalid(py, error.to_string()))
}

/// By default each of glibc's per-thread pools grows to twice the largest buffer so far, and goes
/// on counting against `ulimit -d`. This gives large buffers mappings of their own.
fn limit_heap() {
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            safe fn mallopt(setting: i32, value: i32) -> i32;
        }
        const TRIM_THRESHOLD: i32 = -1;
        const MMAP_THRESHOLD: i32 = -3;
        mallopt(MMAP_THRESHOLD, 4 << 20);
        mallopt(TRIM_THRESHOLD, 8 << 20);
    }
}

/// glibc keeps freed memory that lies below any that is in use.
fn trim_heap() {
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}

fn call_back(function: &Py<PyAny>, argument: impl for<'py> IntoPyObject<'py>) {
    Python::attach(|py| {
        if let Err(error) = function.call1(py, (argument,)) {
            error.write_unraisable(py, None);
        }
    });
}

/// The server's protobuf schema, as an encoded `FileDescriptorSet`.
#[pyfunction]
pub fn serving_schema() -> &'static [u8] {
    tensorferry_protocol::schema::DESCRIPTORS
}
