//! Which of the tensors that a model sends may travel as they are, and which must be copied. The
//! caller of an in-process server is held to the same rules.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use tensorferry_core::process::locked;
use tensorferry_core::{Address, Device, Result, Storage, Tensor};
use tensorferry_ipc::Arena;

pub struct AliasTracker {
    arena: Arena,
    received: Mutex<Received>,
    /// A forked child cannot tell which of the arena's tensors its parent received.
    is_forked: bool,
}

/// The blocks that came as inputs or from calls, while the model can still reach them.
#[derive(Default)]
struct Received {
    /// By where they start. One block may have come twice, so the key ends in which time it was.
    storages: BTreeMap<(Device, Address, u64), Weak<Storage>>,
    count: u64,
    /// How many were alive at the last sweep.
    alive: usize,
}

/// What is known of the tensors of one message.
#[derive(Default)]
pub struct Copies {
    /// The devices on which sending copies one.
    devices: Vec<Device>,
    /// Where each that travels as it is starts and ends. They do not overlap.
    sent: BTreeMap<(Device, Address), Address>,
}

impl Copies {
    /// The model is about to get its tensors back, and may overwrite them from any stream.
    pub fn wait(self) -> Result<()> {
        self.devices.into_iter().try_for_each(|device| device.current_stream().synchronize())
    }
}

impl Received {
    fn add(&mut self, storage: &Arc<Storage>) {
        if self.storages.len() > 2 * self.alive {
            self.storages.retain(|_, storage| storage.strong_count() > 0);
            self.alive = self.storages.len();
        }
        self.count += 1;
        let key = (storage.device(), storage.address(), self.count);
        self.storages.insert(key, Arc::downgrade(storage));
    }

    /// The only one that could have the address, as living blocks do not overlap.
    fn nearest(&self, device: Device, address: Address) -> Option<Arc<Storage>> {
        let before = self.storages.range((device, 0, 0)..=(device, address, u64::MAX));
        before.rev().find_map(|(_, storage)| storage.upgrade())
    }
}

impl AliasTracker {
    pub fn new(arena: Arena) -> Self {
        Self { arena, received: Mutex::default(), is_forked: false }
    }

    pub fn for_child(arena: Arena) -> Self {
        Self { is_forked: true, ..Self::new(arena) }
    }

    /// Takes note of tensors that the model is about to be given.
    pub fn receive<'a>(&self, tensors: impl Iterator<Item = &'a mut Tensor>) {
        tensors.for_each(|tensor| locked(&self.received).add(tensor.storage()));
    }

    /// Makes those that lie in the arena hold their blocks directly, not through Python objects.
    pub fn hold_directly<'a>(&self, tensors: impl Iterator<Item = &'a mut Tensor>) -> Result<()> {
        for tensor in tensors.filter(|it| self.is_in_arena(it)) {
            *tensor = self.arena.share(tensor.clone())?.try_into()?;
        }
        Ok(())
    }

    /// Replaces with a copy each tensor that the model received and could still reach, each that
    /// overlaps another of the message, since each receiver may write its own, and each that is not
    /// contiguous and writable, since receivers count on that.
    ///
    /// Any other is safe to `put`. It is outside the arena and will be copied, or the model has
    /// let go of it, or the model made it in the arena and so asked for it to be shared.
    pub fn protect<'a>(
        &self,
        tensors: impl Iterator<Item = &'a mut Tensor>,
        copies: &mut Copies,
    ) -> Result<()> {
        for tensor in tensors {
            let (device, span) = (tensor.device(), tensor.span());
            let before = copies.sent.range((device, 0)..(device, span.end)).next_back();
            let overlaps = before.is_some_and(|(_, &end)| span.start < end);
            let nearest = locked(&self.received).nearest(device, span.start);
            let is_reachable = nearest.is_some_and(|it| span.start < it.address() + it.nbytes())
                || self.is_forked && self.is_in_arena(tensor);
            let is_unfit = !tensor.layout().is_contiguous() || tensor.is_read_only();
            if is_reachable || is_unfit || overlaps {
                *tensor = self.arena.snapshot(tensor, device)?;
                continue;
            }
            if !device.is_host() && !self.is_in_arena(tensor) {
                copies.devices.push(device);
            }
            copies.sent.insert((device, span.start), span.end);
        }
        Ok(())
    }

    pub fn is_in_arena(&self, tensor: &Tensor) -> bool {
        Arena::containing(tensor).as_ref() == Some(&self.arena)
    }
}
