//! Queues, topics and writable tensors that any member finds by a key.

use std::sync::atomic::Ordering::SeqCst;

use tensorferry_core::{DType, Device, Error, Layout, Result, Tensor, Wait};

use super::{Arena, Value};
use crate::channel::Queue;
use crate::heap::{Key, Space};
use crate::layout::Sharing;
use crate::member::can_share;
use crate::message::{Copying, MessageBuilder};
use crate::store::{find_version, publish_first};

/// A new tensor is cleared in pieces of this size, so that clearing takes little other memory.
const ZEROS_LEN: usize = 4 << 20;

impl Arena {
    /// The queue that has this key, made if there is none. It lasts as long as the arena.
    ///
    /// Any one caller may give it a bound; zero takes the queue as it is. Two that give different
    /// bounds cannot both be right, so the second fails.
    pub fn queue(&self, key: &str, maxsize: usize) -> Result<Queue> {
        self.keyed_queue(key, maxsize, Wait::FOREVER)
    }

    /// The tensor that has this key, made of zeros if there is none. Every process that has it
    /// sees the others' writes, and it lasts as long as the arena.
    ///
    /// It fails if the tensor has another shape, element type or device.
    pub fn tensor(
        &self,
        key: &str,
        shape: &[usize],
        dtype: DType,
        device: Device,
    ) -> Result<Tensor> {
        self.keyed_tensor(key, Layout::contiguous(shape, dtype)?, device, Wait::FOREVER)
    }

    /// The tensor that [`Self::tensor`] made with this key, or [`Error::NotFound`].
    pub fn find_tensor(&self, key: &str) -> Result<Tensor> {
        self.known_tensor(key, Wait::FOREVER)
    }

    #[doc(hidden)]
    pub fn keyed_queue(&self, key: &str, maxsize: usize, wait: Wait) -> Result<Queue> {
        self.keyed(Space::Queues, key, maxsize, wait)
    }

    pub(super) fn keyed(
        &self,
        space: Space,
        text: &str,
        bound: usize,
        wait: Wait,
    ) -> Result<Queue> {
        let key = Key::new(space, text)?;
        let version = match find_version(&self.member, key, 0, wait)? {
            Some(version) => version,
            None => {
                let (mut builder, queue) =
                    (MessageBuilder::new(self), Queue::create(self, bound, wait)?);
                queue.state().role.is_topic.set((space == Space::Topics).into());
                builder.push_queue(queue)?;
                publish_first(&builder, key, Copying::Never, wait)?
            }
        };
        let queue = version.read(wait, |reader| reader.queue())??;
        let (kind, noun) = if queue.is_topic() { ("topic", "depth") } else { ("queue", "maxsize") };
        let wanted = bound as u64;
        match queue.state().maxsize.atomically(|it| it.compare_exchange(0, wanted, SeqCst, SeqCst))
        {
            Err(bound) if ![0, bound].contains(&wanted) => Err(Error::Invalid(format!(
                "the {kind} {text:?} has a {noun} of {bound}, not {wanted}; give the same or none"
            ))),
            _ => Ok(queue),
        }
    }

    #[doc(hidden)]
    pub fn known_tensor(&self, text: &str, wait: Wait) -> Result<Tensor> {
        let version = find_version(&self.member, Key::new(Space::Tensors, text)?, 0, wait)?;
        let missing =
            || Error::NotFound(format!("no tensor has the key {text:?}; give a shape to make it"));
        version.ok_or_else(missing)?.read_shared(wait, Value::read)??.try_into()
    }

    #[doc(hidden)]
    pub fn keyed_tensor(
        &self,
        text: &str,
        layout: Layout,
        device: Device,
        wait: Wait,
    ) -> Result<Tensor> {
        let key = Key::new(Space::Tensors, text)?;
        let is_missing = || find_version(&self.member, key, 0, wait).map(|it| it.is_none());
        if is_missing()? {
            // The arena may have room for only one.
            let store = self.store();
            let guard = store.lock_key(key, wait)?;
            if is_missing()? {
                let zeros = Value::from(self.zeros(layout.clone(), device, wait)?);
                guard.publish(&zeros.into_message(&self.member)?, Copying::Never, wait)?;
            }
        }
        let tensor = self.known_tensor(text, wait)?;
        if (tensor.shape(), tensor.dtype(), tensor.device())
            != (layout.shape(), layout.dtype(), device)
        {
            let (shape, dtype) = (layout.shape(), layout.dtype());
            return Err(Error::Invalid(format!(
                "the key {text:?} has {tensor:?}, not a tensor of shape {shape:?} and {dtype} on {device}"
            )));
        }
        Ok(tensor)
    }

    fn zeros(&self, layout: Layout, device: Device, wait: Wait) -> Result<Tensor> {
        if !can_share(device) {
            let text =
                format!("{device} cannot share its memory, so a tensor there cannot have a key");
            return Err(Error::Device(text));
        }
        let tensor = self.allocate(layout, device, Sharing::Explicit, wait)?;
        let len = tensor.nbytes();
        let zeros = Tensor::from_vec(vec![0u8; len.min(ZEROS_LEN)], &[len.min(ZEROS_LEN)])?;
        let clear = |start: usize| {
            let piece = Layout::contiguous(&[ZEROS_LEN.min(len - start)], DType::UInt8)?;
            let source = Tensor::new(zeros.storage().clone(), 0, piece.clone())?;
            Tensor::new(tensor.storage().clone(), start, piece)?.copy_from(&source)
        };
        wait.run(|| (0..len).step_by(ZEROS_LEN).try_for_each(clear))?;
        Ok(tensor)
    }
}
