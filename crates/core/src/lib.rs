//! The device runtime: the part of tensorferry that knows nothing of other processes.
//!
//! | Layer | Job |
//! |---|---|
//! | `base/` | Errors, element types, layouts and waits |
//! | `driver/` | The `Backend` trait, and the host's backend |
//! | `runtime/` | The registry, devices, streams, the allocator and storage |
//! | `tensors/` | Tensors and copies |
//! | `foreign/`, `future/`, `plugin/` | Memory of other processes; futures; the C interface |
//!
//! - A [`Backend`] is all that a kind of device implements. It does not validate its arguments;
//!   the types of this crate do, once. What it lacks is done for it here, or is an error.
//! - A [`DeviceType`] is a registered backend, and a [`Device`] one of its devices. Every driver
//!   call goes through [`Device::driver`], which refuses in a child that was forked too late.
//! - A [`Storage`] is a range of one device's memory and whatever keeps it alive. It lets go of
//!   that only after every [`Stream`] that used it has passed.
//! - A [`Tensor`] is a [`Layout`] over a storage. Making one proves that it lies inside.
//! - A [`Future`] carries a value, and the place in each stream where its tensors are ready.
//!
//! No lock is held across a call to a backend: one written in Python needs the GIL.
//!
//! This crate is an implementation detail. Only what the `tensorferry` crate re-exports is stable.

mod base;
mod driver;
mod foreign;
pub mod future;
pub mod plugin;
mod runtime;
mod tensors;

pub use base::dtype::{DType, Element};
pub use base::error::{Error, Result, parse_size, size};
pub use base::layout::{Dims, Layout};
pub use base::process;
pub use base::wait::{Backoff, Blocker, Wait};
pub use driver::backend::{
    Abilities, Address, Backend, Callback, Direction, Loan, LoanHandle, Properties, RawEvent,
    RawStream, Rows, Transfer,
};
pub use driver::host;
pub use foreign::Foreign;
pub use future::{Future, HasTensors, collect_all, wait_all};
pub use plugin::load_plugin;
pub use runtime::allocator::MemoryStats;
pub use runtime::current::{DeviceGuard, StreamGuard};
pub use runtime::deferred::release_parked;
pub use runtime::device::Device;
pub use runtime::event::Event;
pub use runtime::registry::{
    BuiltIn, DeviceType, backend, backends, register_backend, registered, set_discovery,
};
pub use runtime::storage::Storage;
pub use runtime::stream::Stream;
pub use runtime::worker::Worker;
pub use tensors::blob::device_of;
pub use tensors::tensor::Tensor;
