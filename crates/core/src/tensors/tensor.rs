//! A typed, shaped view of a storage.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, slice};

use crate::{Address, DType, Device, Element, Error, Layout, Result, Storage, Stream};

/// Elements of one type, in any layout, on any device. A clone is another view of the same memory.
///
/// Other views, in this process or another, may write at any time. The safe methods therefore
/// copy, and those that lend a slice are `unsafe`.
#[derive(Clone)]
pub struct Tensor {
    storage: Arc<Storage>,
    /// Bytes from the storage's start to the first element.
    offset: usize,
    layout: Layout,
    read_only: bool,
}

impl Tensor {
    /// A view of `storage` whose first element is `offset` bytes in.
    #[doc(hidden)]
    pub fn new(storage: Arc<Storage>, offset: usize, layout: Layout) -> Result<Self> {
        let span = layout.span();
        let inside = offset.checked_add_signed(span.start).is_some()
            && offset.checked_add_signed(span.end).is_some_and(|end| end <= storage.nbytes());
        if !inside {
            return Err(Error::Invalid(format!(
                "shape {:?} with strides {:?} at byte {offset} reaches outside a storage of {} bytes",
                layout.shape(),
                layout.strides(),
                storage.nbytes()
            )));
        }
        Ok(Self { storage, offset, layout, read_only: false })
    }

    /// A view of memory that `owner` keeps alive, whose first element is at `address`.
    ///
    /// # Safety
    /// Every element is valid on `device` until `owner` is dropped.
    #[doc(hidden)]
    pub unsafe fn wrap(
        device: Device,
        address: Address,
        layout: Layout,
        owner: impl Any + Send + Sync,
    ) -> Self {
        let span = layout.span();
        let offset = span.start.unsigned_abs();
        // SAFETY: the span reaches from the lowest element to the highest.
        let storage =
            unsafe { Storage::wrap(device, address.wrapping_sub(offset), span.len(), owner) };
        Self { storage, offset, layout, read_only: false }
    }

    /// A tensor private to this process, with unspecified contents, from the caching allocator.
    /// It is for the device's current stream; [`record_stream`](Self::record_stream) any other.
    pub fn empty(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        let layout = Layout::contiguous(shape, dtype)?;
        Self::new(Storage::allocate(&device.current_stream(), layout.nbytes())?, 0, layout)
    }

    /// Keeps the memory from being reused or deleted until `stream` has finished the work that it
    /// has when the last view is dropped. Copies do this for the streams that they use.
    pub fn record_stream(&self, stream: &Stream) {
        self.storage.record_stream(stream);
    }

    /// A host tensor that takes over `values`, in row-major order.
    pub fn from_vec<T: Element>(mut values: Vec<T>, shape: &[usize]) -> Result<Self> {
        let layout = layout_of::<T>(values.len(), shape)?;
        // SAFETY: the vector holds every element, and moving it does not move them.
        Ok(unsafe { Self::wrap(Device::cpu(), values.as_mut_ptr() as Address, layout, values) })
    }

    /// Another view of the same storage. `offset` is from this tensor's first element to the
    /// view's; it and `strides` count elements.
    pub fn view(&self, shape: &[usize], strides: &[isize], offset: isize) -> Result<Self> {
        let layout = Layout::strided(shape, strides, self.dtype())?;
        let offset = offset
            .checked_mul(self.dtype().size() as isize)
            .and_then(|bytes| self.offset.checked_add_signed(bytes))
            .ok_or_else(|| Error::Invalid(format!("offset {offset} is outside the storage")))?;
        Ok(Self::new(self.storage.clone(), offset, layout)?.with_read_only(self.read_only))
    }

    /// Returns this view, which refuses writes if it did before or if `read_only` is set.
    #[doc(hidden)]
    pub fn with_read_only(mut self, read_only: bool) -> Self {
        self.read_only |= read_only;
        self
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The step of each dimension, in elements.
    pub fn strides(&self) -> &[isize] {
        self.layout.strides()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.layout.dtype()
    }

    /// The device that has the elements.
    pub fn device(&self) -> Device {
        self.storage.device()
    }

    /// The number of elements times their size.
    pub fn nbytes(&self) -> usize {
        self.layout.nbytes()
    }

    /// The first element, in the address space of [`device`](Self::device).
    pub fn data_ptr(&self) -> *mut u8 {
        (self.storage.address() + self.offset) as *mut u8
    }

    /// Whether this view refuses writes.
    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    #[doc(hidden)]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    #[doc(hidden)]
    pub fn storage(&self) -> &Arc<Storage> {
        &self.storage
    }

    /// The addresses from the lowest element to the end of the highest.
    #[doc(hidden)]
    pub fn span(&self) -> Range<Address> {
        let (first, span) = (self.data_ptr() as Address, self.layout.span());
        first.wrapping_add_signed(span.start)..first.wrapping_add_signed(span.end)
    }

    /// Copies the elements out, in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let layout = Layout::contiguous(self.shape(), T::DTYPE)?;
        let (mut values, source) = (vec![T::default(); layout.numel()], self.to(Device::cpu())?);
        // SAFETY: the vector holds every element, outlives the view, and any bytes are a valid `T`.
        unsafe { Self::wrap(Device::cpu(), values.as_mut_ptr() as Address, layout, ()) }
            .copy_from(&source)?;
        Ok(values)
    }

    /// Overwrites the elements with `values`, in row-major order.
    pub fn copy_from_slice<T: Element>(&self, values: &[T]) -> Result<()> {
        let layout = layout_of::<T>(values.len(), self.shape())?;
        if !self.device().is_host() {
            // A copy that fails midway may go on reading after this call has returned.
            return self.copy_from(&Self::from_vec(values.to_vec(), self.shape())?);
        }
        // SAFETY: the slice holds every element and outlives the view, which is only read.
        self.copy_from(&unsafe {
            Self::wrap(Device::cpu(), values.as_ptr() as Address, layout, ())
        })
    }

    /// The elements of a contiguous host tensor, in place.
    ///
    /// # Safety
    /// Nobody, in any process, writes them while the slice lives.
    pub unsafe fn as_slice<T: Element>(&self) -> Result<&[T]> {
        // SAFETY: `elements` checked type, place and alignment; the caller rules out writers.
        Ok(unsafe { slice::from_raw_parts(self.elements()?, self.layout.numel()) })
    }

    /// The elements of a contiguous host tensor, in place, for writing.
    ///
    /// # Safety
    /// Nobody else, in any process, reads or writes them while the slice lives.
    pub unsafe fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        if self.read_only {
            return Err(Error::Invalid(format!("cannot write to read-only {self:?}")));
        }
        // SAFETY: `elements` checked type, place and alignment; the caller rules out other users.
        Ok(unsafe { slice::from_raw_parts_mut(self.elements()?, self.layout.numel()) })
    }

    fn elements<T: Element>(&self) -> Result<*mut T> {
        let first = self.data_ptr().cast::<T>();
        let usable = self.dtype() == T::DTYPE
            && self.device().is_host()
            && self.layout.is_contiguous()
            && first.is_aligned();
        usable.then_some(first).ok_or_else(|| {
            let dtype = T::DTYPE;
            Error::Invalid(format!("{self:?} is not aligned, contiguous {dtype} on the host"))
        })
    }
}

fn layout_of<T: Element>(count: usize, shape: &[usize]) -> Result<Layout> {
    let layout = Layout::contiguous(shape, T::DTYPE)?;
    if layout.numel() != count {
        return Err(Error::Invalid(format!("{count} values do not fill shape {shape:?}")));
    }
    Ok(layout)
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shape, dtype, device) = (self.shape(), self.dtype(), self.device());
        write!(f, "Tensor(shape={shape:?}, dtype={dtype}, device={device})")
    }
}
