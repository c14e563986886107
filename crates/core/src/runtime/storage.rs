//! A range of device memory, what keeps it alive, and who may still be using it.

use std::any::Any;
use std::mem;
use std::sync::{Arc, Mutex, PoisonError};

use crate::process::locked;
use crate::runtime::allocator::Allocation;
use crate::runtime::deferred::{After, Kept, Mark};
use crate::{Abilities, Address, Device, Stream};

/// Bytes on one device. They stay valid until the last tensor over them is dropped, and every
/// stream that was recorded on them has passed that moment.
pub struct Storage {
    device: Device,
    address: Address,
    len: usize,
    owner: Box<dyn Any + Send + Sync>,
    users: Mutex<Vec<User>>,
}

#[derive(PartialEq)]
enum User {
    Stream(Stream),
    /// Another library has the address, and may use it on any stream of the device.
    Unseen(Device),
    /// The library whose streams the device knows has the address.
    Library(Device),
    /// Letting go may block, so it is for the device's own thread.
    Background(Device),
}

impl User {
    fn device(&self) -> Device {
        match self {
            Self::Stream(stream) => stream.device(),
            Self::Unseen(device) | Self::Library(device) | Self::Background(device) => *device,
        }
    }
}

impl Storage {
    /// Where storage of no bytes points: not null, and aligned for every element type.
    const DANGLING: Address = 256;

    /// Storage of no bytes.
    pub fn empty(device: Device) -> Arc<Self> {
        // SAFETY: no byte is claimed.
        unsafe { Self::wrap(device, Self::DANGLING, 0, ()) }
    }

    /// Wraps memory that `owner` keeps alive.
    ///
    /// # Safety
    /// `len` bytes from `address` are valid on `device` until `owner` is dropped.
    pub unsafe fn wrap(
        device: Device,
        address: Address,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Arc<Self> {
        let address = if len == 0 && address == 0 { Self::DANGLING } else { address };
        Arc::new(Self { device, address, len, owner: Box::new(owner), users: Mutex::default() })
    }

    /// The device that has the bytes.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The first byte.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The number of bytes.
    pub fn nbytes(&self) -> usize {
        self.len
    }

    /// The owner, if it is a `T`.
    pub fn owner<T: Any>(&self) -> Option<&T> {
        self.owner.downcast_ref()
    }

    /// Keeps the bytes until `stream` has finished the work that it has when they are dropped.
    pub fn record_stream(&self, stream: &Stream) {
        if stream.is_per_thread() {
            // The thread that drops the bytes could not name it.
            return self.record_unseen_use(stream.device());
        }
        // A cached block goes back to the stream that it came from, whose order protects it.
        if !self.owner::<Allocation>().is_some_and(|it| it.returns_to(stream)) {
            self.add(User::Stream(stream.clone()));
        }
    }

    /// Records a use on every stream of `device`, for bytes that another library is given.
    pub fn record_unseen_use(&self, device: Device) {
        self.add(User::Unseen(device));
    }

    /// Records a use on the streams of [`Device::set_library_streams`], if `device` has them.
    pub fn record_library_use(&self, device: Device) {
        let is_known = device.library_streams().is_some_and(|streams| !streams.is_empty());
        self.add(if is_known { User::Library(device) } else { User::Unseen(device) });
    }

    /// Has the owner dropped on the device's own thread.
    pub fn release_in_background(&self) {
        self.add(User::Background(self.device));
    }

    fn add(&self, user: User) {
        let device = user.device();
        if device.can(Abilities::STREAMS) && device.driver().is_ok() {
            let mut users = locked(&self.users);
            if !users.contains(&user) {
                users.push(user);
            }
        }
    }

    #[cold]
    fn defer_release(&mut self, users: Vec<User>) {
        let owner: Kept = mem::replace(&mut self.owner, Box::new(())).into();
        let in_library = |stream: &Stream| {
            users.contains(&User::Library(stream.device()))
                && stream.device().library_streams().is_some_and(|all| all.contains(stream))
        };
        // In a forked child the work is the parent's, which has its own hold.
        for user in users.iter().filter(|user| user.device().driver().is_ok()) {
            let after = match user {
                User::Stream(stream) if in_library(stream) => continue,
                // A plug-in cannot say which of its streams is capturing a graph.
                User::Stream(stream)
                    if !stream.device().has_graphs() && stream.device().releases_are_paused() =>
                {
                    After::Everything
                }
                User::Stream(stream) if stream.is_surely_idle() => continue,
                User::Stream(stream) => After::Marks(vec![Mark::new(stream.clone())]),
                User::Unseen(_) => After::Everything,
                User::Library(_) => After::Library,
                User::Background(_) => After::Marks(Vec::new()),
            };
            user.device().keep_until(after, owner.clone());
        }
    }
}

impl Drop for Storage {
    #[inline]
    fn drop(&mut self) {
        let users = self.users.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !users.is_empty() {
            let users = mem::take(users);
            self.defer_release(users);
        }
    }
}
