//! Safe access to a tensor's bytes, for the only one who can reach them.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use tensorferry_core::{Device, Result, Tensor};

use crate::member::Hold;

/// A contiguous host tensor in an arena, of which no other view exists in any process. So it can
/// lend its bytes, to a socket say, with no copy and no `unsafe`.
///
/// ```
/// # use tensorferry_core::{DType, Device};
/// # use tensorferry_ipc::{Arena, Exclusive};
/// let tensor = Arena::new()?.empty(&[3], DType::UInt8, Device::cpu())?;
/// let view = tensor.clone();
/// let tensor = Exclusive::try_from(tensor).unwrap_err();
/// drop(view);
/// let mut bytes = Exclusive::try_from(tensor).unwrap();
/// bytes.as_mut().copy_from_slice(b"abc");
/// assert_eq!(bytes.into_tensor().to_vec::<u8>()?, b"abc");
/// # Ok::<(), tensorferry_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Exclusive(Tensor);

impl TryFrom<Tensor> for Exclusive {
    /// The tensor, which is shared or is of another kind.
    type Error = Tensor;

    fn try_from(tensor: Tensor) -> Result<Self, Tensor> {
        let storage = tensor.storage();
        let exclusive = tensor.device() == Device::cpu()
            && tensor.layout().is_contiguous()
            && !tensor.is_read_only()
            && (tensor.nbytes() == 0
                || (Arc::strong_count(storage), Arc::weak_count(storage)) == (1, 0)
                    && storage.owner::<Hold>().is_some_and(Hold::is_unique));
        // The counts are read `Relaxed`, and another thread may just have dropped its view.
        fence(Acquire);
        if exclusive { Ok(Self(tensor)) } else { Err(tensor) }
    }
}

impl Exclusive {
    /// The tensor, which can be cloned and sent again.
    pub fn into_tensor(self) -> Tensor {
        self.0
    }
}

impl AsRef<[u8]> for Exclusive {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes are contiguous host memory, and only a holder can make another view.
        unsafe { slice::from_raw_parts(self.0.data_ptr(), self.0.nbytes()) }
    }
}

impl AsMut<[u8]> for Exclusive {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `as_ref`, and the tensor is not read-only.
        unsafe { slice::from_raw_parts_mut(self.0.data_ptr(), self.0.nbytes()) }
    }
}
