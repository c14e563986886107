//! Hands tensors between processes with no copy, and survives any of them being killed.
//!
//! An [`Arena`] is memory that processes share. A [`Tensor`] born in it travels through a [`Queue`]
//! by reference; any other is copied once, during `put`.
//!
//! ```
//! use tensorferry::{Arena, DType, Device, Queue, Tensor};
//!
//! let arena = Arena::new()?;
//! let queue = Queue::new(&arena, 0)?;
//!
//! let frame = arena.empty(&[2, 2], DType::Float32, Device::cpu())?;
//! frame.copy_from_slice(&[1.0f32, 2.0, 3.0, 4.0])?;
//! queue.put(frame)?;
//!
//! let received = Tensor::try_from(queue.get()?)?;
//! assert_eq!(received.to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
//! assert_eq!(arena.stats()?.copied_bytes, 0);
//! # Ok::<(), tensorferry::Error>(())
//! ```
//!
//! A forked child has all its parent's arenas, queues and tensors. [`Queue::spawn`] passes a queue
//! to another program, in Rust or in Python. Unrelated programs meet by [`Arena::open`], and find
//! there queues by key and a [`Store`] of versioned objects.
//!
//! A [`Topic`] sends each message to every subscriber, a [`Connection`] is a pipe that notices the
//! other end's death, and [`wait`] sleeps until one of many channels has something to read.
//!
//! A [`Device`] of any [`backend`] has [`Stream`]s and [`Event`]s, and a [`Future`] carries a value
//! from one stream to another. [`vendor`] and [`export_plugin!`] add a kind of device.
//!
//! Only what these pages show is stable. Hidden items, and the crates behind this one, are not.

pub use tensorferry_core::{
    Abilities, Address, DType, Device, DeviceGuard, DeviceType, Element, Error, Event, Future,
    HasTensors, MemoryStats, Properties, RawStream, Result, Stream, StreamGuard, Tensor, Worker,
    backend, backends, collect_all, device_of, export_plugin, load_plugin, register_backend,
    wait_all,
};
// Linking it registers the backend.
use tensorferry_cuda as _;
pub use tensorferry_ipc::{
    Arena, Connection, Copying, Queue, Stats, Store, Subscription, Topic, Value, Waitable,
    default_arena, lend, pin_memory, wait,
};

/// What a backend is written with. `docs/how-to/add-a-device.md` is the guide.
pub mod vendor {
    pub use tensorferry_core::{
        Abilities, Address, Backend, Callback, Direction, Loan, LoanHandle, Properties, RawEvent,
        RawStream, Rows, Transfer,
    };
}

#[doc(hidden)]
pub use tensorferry_core::Foreign;
#[doc(hidden)]
pub use tensorferry_ipc::Exclusive;
