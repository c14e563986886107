//! Inputs that the worker makes itself, so that the scheduler touches no elements under its lock.

use bytes::Bytes;
use tensorferry::Result;
use tensorferry_protocol::Tensor;

use super::payload::Payload;

impl Payload {
    /// Stands for as many zeroes, or empty strings, as the input's shape takes.
    pub(crate) fn zeroes() -> Self {
        Self::Inline(Bytes::new())
    }

    /// The server may send this input again, so the model must get a copy to write in.
    pub(crate) fn mark_shared(&mut self) {
        if let Self::Tensor(tensor) = self {
            *tensor = tensor.clone().with_read_only(true);
        }
    }
}

/// Makes an input what the model is to see.
pub fn resolve(input: &mut Tensor<Payload>) -> Result<()> {
    match &input.data {
        Payload::Inline(bytes) if bytes.is_empty() => {
            let len = input.count() * input.datatype.size().unwrap_or(size_of::<u32>());
            input.data = Payload::Inline(vec![0; len].into());
        }
        Payload::Tensor(kept) if kept.is_read_only() => {
            let copy = kept.empty_like(kept.device())?;
            copy.copy_from(kept)?;
            if !copy.device().is_host() {
                // The model's streams know nothing of ours.
                copy.device().current_stream().synchronize()?;
            }
            input.data = Payload::Tensor(copy);
        }
        _ => {}
    }
    Ok(())
}
