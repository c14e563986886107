//! `tensorferry._native`: the Python face of the Rust crates, one file a class.
//!
//! Importing it imports neither NumPy nor torch, starts no thread and touches no driver.

mod adapter;
mod arena;
mod arguments;
mod attach;
mod blob;
mod blocking;
mod buffer;
mod contents;
mod cupy;
mod decode;
mod device;
mod device_type;
mod dlpack;
mod dlpack_device;
mod encode;
mod errors;
mod event;
mod exchange;
mod file;
mod flavor;
mod framework;
mod future;
mod lazy;
mod ndarray;
mod queue;
mod serving;
mod store;
mod stream;
mod tensor;
mod ticket;
mod torch;
mod torch_storage;
mod workers;

use pyo3::prelude::*;
// Linking it registers the backend.
use tensorferry_cuda as _;

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        arena::{PyArena, default_arena, empty, empty_unasked, lend, run_keeper, share},
        blob::{device_of, from_blob},
        device::PyDevice,
        device_type::{PyDeviceType, registered},
        event::PyEvent,
        exchange::from_dlpack,
        file::PyFile,
        flavor::{as_plain, dress},
        framework::take_apart_unless_plain,
        future::PyFuture,
        lazy::load_helpers,
        ndarray::{array_bytes, array_over},
        queue::{PyQueue, drain_fences, end_loans},
        serving::{Engine, Exchange, Inference, PyLink, PyOutcall, serve, serving_schema},
        store::PyStore,
        stream::PyStream,
        tensor::{PyTensor, tensor_from_bytes},
        ticket::{
            PyAdmission, PyTicket, arena_of, downgrade, is_in_arena, keeps_arena_memory, upgrade,
        },
        workers::{atomic_add, atomic_replace, forsake, mark_background_thread},
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
