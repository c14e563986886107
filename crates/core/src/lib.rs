//! The device runtime: the part of tensorferry that knows nothing of other processes.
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

mod allocator;
mod backend;
mod blob;
mod copy;
mod current;
mod deferred;
mod device;
mod dtype;
mod error;
mod event;
mod foreign;
pub mod future;
pub mod host;
mod layout;
pub mod plugin;
pub mod process;
mod registry;
mod storage;
mod stream;
mod tensor;
mod transfer;
mod wait;
mod worker;

pub use allocator::MemoryStats;
pub use backend::{
    Abilities, Address, Backend, Callback, Direction, Loan, LoanHandle, Properties, RawEvent,
    RawStream, Rows, Transfer,
};
pub use blob::device_of;
pub use current::{DeviceGuard, StreamGuard};
pub use deferred::release_parked;
pub use device::Device;
pub use dtype::{DType, Element};
pub use error::{Error, Result, size};
pub use event::Event;
pub use foreign::Foreign;
pub use future::{Future, HasTensors, collect_all, wait_all};
pub use layout::{Dims, Layout};
pub use plugin::load_plugin;
pub use registry::{
    BuiltIn, DeviceType, backend, backends, register_backend, registered, set_discovery,
};
pub use storage::Storage;
pub use stream::Stream;
pub use tensor::Tensor;
pub use wait::{Backoff, Blocker, Wait};
pub use worker::Worker;
