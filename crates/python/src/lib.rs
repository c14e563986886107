//! `tensorferry._native`: the Python face of the Rust crates.
//!
//! | Layer | Job |
//! |---|---|
//! | `support/` | Errors, hooks into the Python package, and calling or blocking with the GIL |
//! | `classes.rs` | The structs of the classes that the next layers must recognize |
//! | `interop/` | Arguments, DLPack, buffers, and the tensors of NumPy, torch and CuPy |
//! | `codec/` | Python objects as messages and back |
//! | `devices/`, `ipc/`, `serving/` | The classes and functions that Python sees, a file for each |
//!
//! A layer imports only from the rows above it, and reaches the Python package only through
//! `_hooks.py`. Importing this module imports neither NumPy nor torch, starts no thread and touches
//! no driver.

// The doc comments of classes and functions are their Python docstrings, with `>>>` examples.
#![allow(clippy::doc_lazy_continuation)]

mod classes;
mod codec;
mod devices;
mod interop;
mod ipc;
#[cfg(feature = "server")]
mod serving;
mod support;

use pyo3::prelude::*;
// Linking it registers the backend.
use tensorferry_cuda as _;

use crate::support::lazy::hook;

/// Called at the end of the package's import.
#[pyfunction]
fn initialize(py: Python) -> PyResult<()> {
    tensorferry_core::set_discovery(devices::device_type::discover);
    let at_exit = wrap_pyfunction!(support::attach::close_gate, py)?;
    py.import("atexit")?.call_method1("register", (at_exit,))?;
    tensorferry_ipc::set_keeper_command(hook(py, "keeper_command")?.call0()?.extract()?);
    Ok(())
}

/// Stands in for the server's names in the module that `make demo` builds.
#[cfg(not(feature = "server"))]
#[pyfunction(name = "__getattr__")]
fn missing(py: Python, name: &str) -> PyResult<()> {
    // The import system asks for these.
    if name.starts_with('_') {
        return Err(pyo3::exceptions::PyAttributeError::new_err(name.to_owned()));
    }
    let text = "`make demo` built tensorferry without its server; run `make build` to add it";
    Err(support::errors::exception(py, "Error", text))
}

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        classes::{PyArena, PyDevice, PyFile, PyQueue, PySubscription, PyTensor, PyTopic},
        devices::blob::{device_of, from_blob},
        devices::device_type::{PyDeviceType, registered},
        devices::event::PyEvent,
        devices::future::PyFuture,
        devices::stream::PyStream,
        devices::tensor::tensor_from_bytes,
        initialize,
        interop::framework::{py_as_tensor, py_to_framework, reduce_unless_plain},
        interop::ndarray::{array_bytes, array_over},
        interop::protocols::from_dlpack,
        ipc::arena::{default_arena, empty, empty_implicit, lend, run_keeper, share},
        ipc::atomics::{atomic_add, atomic_replace},
        ipc::pipe::{
            pipe_discard, pipe_pair, pipe_poll, pipe_receive, pipe_send, pipe_send_bytes, select,
        },
        ipc::queue::{drain_fences, end_loans},
        ipc::store::PyStore,
        ipc::ticket::{PyRedeemedTicket, PyTicket, arena_of, downgrade, is_in_arena, upgrade},
        ipc::topic::restore_channel,
        ipc::workers::{abandon_blocks, keeps_arena_memory, mark_background_thread},
    };

    #[cfg(feature = "server")]
    #[pymodule_export]
    use crate::serving::{
        Engine, IncomingRequest, Inference, PyBlsCall, PyLink, Responder, check_models, serve,
        serving_schema,
    };

    #[cfg(not(feature = "server"))]
    #[pymodule_export]
    use crate::missing;

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
