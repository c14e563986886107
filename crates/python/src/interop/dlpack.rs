//! DLPack, both ways, as managed tensors and as capsules.

use std::ffi::{CStr, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::{self, NonNull};
use std::slice;

use dlpark::DlpackFlags;
use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLManagedTensor, DLManagedTensorVersioned, DLPACK_MAJOR_VERSION,
    DLPACK_MINOR_VERSION, DLPackVersion, DLTensor,
};
use pyo3::ffi;
use pyo3::prelude::*;
use tensorferry_core::{DType, Dims, Error, Layout, Result, Tensor};

use crate::interop::dlpack_device;
use crate::support::attach::{Reference, unless_exiting};
use crate::support::errors::invalid;

pub const VERSION: (u32, u32) = (DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION);

/// What the two generations of managed tensor have in common.
pub trait Managed: Sized + 'static {
    const NAME: &CStr;
    const USED_NAME: &CStr;

    fn new(tensor: DLTensor, flags: DlpackFlags, deleter: Deleter<Self>) -> Self;
    fn deleter(&self) -> Option<Deleter<Self>>;
    fn contents(&self) -> Result<(&DLTensor, DlpackFlags)>;
}

type Deleter<M> = unsafe extern "C" fn(*mut M);

impl Managed for DLManagedTensorVersioned {
    const NAME: &CStr = c"dltensor_versioned";
    const USED_NAME: &CStr = c"used_dltensor_versioned";

    fn new(dl_tensor: DLTensor, flags: DlpackFlags, deleter: Deleter<Self>) -> Self {
        let version = DLPackVersion { major: VERSION.0, minor: VERSION.1 };
        Self { version, manager_ctx: ptr::null_mut(), deleter: Some(deleter), flags, dl_tensor }
    }

    fn deleter(&self) -> Option<Deleter<Self>> {
        self.deleter
    }

    fn contents(&self) -> Result<(&DLTensor, DlpackFlags)> {
        match self.version.major {
            DLPACK_MAJOR_VERSION => Ok((&self.dl_tensor, self.flags)),
            other => Err(Error::Invalid(format!("DLPack {other}.x is not supported, only 1.x"))),
        }
    }
}

impl Managed for DLManagedTensor {
    const NAME: &CStr = c"dltensor";
    const USED_NAME: &CStr = c"used_dltensor";

    fn new(dl_tensor: DLTensor, _flags: DlpackFlags, deleter: Deleter<Self>) -> Self {
        Self { dl_tensor, manager_ctx: ptr::null_mut(), deleter: Some(deleter) }
    }

    fn deleter(&self) -> Option<Deleter<Self>> {
        self.deleter
    }

    fn contents(&self) -> Result<(&DLTensor, DlpackFlags)> {
        Ok((&self.dl_tensor, DlpackFlags::empty()))
    }
}

/// A managed tensor whose deleter we owe one call.
pub struct Owned<M: Managed>(NonNull<M>);

// SAFETY: DLPack lets a deleter be called from any thread, and nothing else is done with it.
unsafe impl<M: Managed> Send for Owned<M> {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl<M: Managed> Sync for Owned<M> {}

impl<M: Managed> Drop for Owned<M> {
    fn drop(&mut self) {
        // SAFETY: the tensor is valid until this one call.
        unless_exiting(|| unsafe { self.0.as_ref().deleter().map(|it| it(self.0.as_ptr())) });
    }
}

/// A managed tensor of ours, with what it points to.
#[repr(C)]
struct Export<M> {
    managed: MaybeUninit<M>,
    shape: Dims<i64>,
    strides: Dims<i64>,
    tensor: Tensor,
}

impl<M: Managed> Owned<M> {
    /// # Safety
    /// `managed` is a valid managed tensor that is now the caller's to delete.
    pub unsafe fn from_raw(managed: NonNull<M>) -> Self {
        Self(managed)
    }

    pub fn into_raw(self) -> *mut M {
        ManuallyDrop::new(self).0.as_ptr()
    }

    /// The deleter is pure Rust: torch calls it without the GIL, and maybe after Python has gone.
    /// The caller records on the storage which streams its consumer may use.
    pub fn export(tensor: Tensor, mut flags: DlpackFlags) -> Self {
        unsafe extern "C" fn delete<M>(managed: *mut M) {
            // SAFETY: `managed` is the first field of an `Export` that was boxed below.
            drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
        }
        flags.set(DlpackFlags::READ_ONLY, tensor.is_read_only());
        let (code, bits, lanes) = tensor.dtype().to_dlpack();
        let export = Box::leak(Box::new(Export::<M> {
            managed: MaybeUninit::uninit(),
            shape: tensor.shape().iter().map(|&len| len as i64).collect(),
            strides: tensor.strides().iter().map(|&stride| stride as i64).collect(),
            tensor,
        }));
        let tensor = &export.tensor;
        let described = DLTensor {
            data: if tensor.nbytes() == 0 { ptr::null_mut() } else { tensor.data_ptr().cast() },
            device: dlpack_device::describe(tensor.device()),
            ndim: export.shape.len() as i32,
            dtype: DLDataType { code: DLDataTypeCode(code), bits, lanes },
            shape: export.shape.as_mut_ptr(),
            strides: export.strides.as_mut_ptr(),
            byte_offset: 0,
        };
        export.managed.write(M::new(described, flags, delete::<M>));
        Self(NonNull::from(export).cast())
    }

    /// The tensor keeps `also` too.
    pub fn into_tensor(self, also: Option<Reference>) -> Result<Tensor> {
        // SAFETY: the managed tensor is valid while we own it.
        let (described, flags) = unsafe { self.0.as_ref() }.contents()?;
        let device = dlpack_device::resolve(described.device, described.data as usize)?;
        let layout = layout_of(described)?;
        if described.data.is_null() && layout.numel() > 0 {
            return Err(Error::Invalid("a DLPack tensor has elements but no data".into()));
        }
        let address = (described.data as usize).wrapping_add(described.byte_offset as usize);
        // SAFETY: the producer keeps the elements valid until the deleter runs.
        let tensor = unsafe { Tensor::wrap(device, address, layout, (self, also)) };
        Ok(tensor.with_read_only(flags.contains(DlpackFlags::READ_ONLY)))
    }

    pub fn into_capsule(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        unsafe extern "C" fn destroy<M: Managed>(capsule: *mut ffi::PyObject) {
            // SAFETY: a capsule that no consumer renamed still owns its managed tensor.
            unsafe {
                if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
                    let managed = ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr());
                    drop(NonNull::new(managed.cast::<M>()).map(Owned));
                }
            }
        }
        let managed: *mut c_void = self.0.as_ptr().cast();
        // SAFETY: the name is static, and the call returns a new reference or sets an exception.
        let capsule = unsafe {
            let capsule = ffi::PyCapsule_New(managed, M::NAME.as_ptr(), Some(destroy::<M>));
            Bound::from_owned_ptr_or_err(py, capsule)?
        };
        self.into_raw();
        Ok(capsule)
    }

    /// Takes the managed tensor out of an unused capsule of this generation.
    fn from_capsule(capsule: &Bound<PyAny>) -> Option<Self> {
        let capsule = capsule.as_ptr();
        // SAFETY: the name vouches for the pointer's type, and renaming makes it ours.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 1 {
                return None;
            }
            let managed =
                NonNull::new(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast())?;
            ffi::PyCapsule_SetName(capsule, M::USED_NAME.as_ptr());
            Some(Self(managed))
        }
    }
}

/// Consumes a capsule of either generation. The tensor keeps `also` too.
pub fn consume(capsule: &Bound<PyAny>, also: Option<Reference>) -> PyResult<Result<Tensor>> {
    if let Some(versioned) = Owned::<DLManagedTensorVersioned>::from_capsule(capsule) {
        return Ok(versioned.into_tensor(also));
    }
    Owned::<DLManagedTensor>::from_capsule(capsule).map(|it| it.into_tensor(also)).ok_or_else(
        || invalid(capsule.py(), format!("{capsule:?} is not an unused DLPack capsule")),
    )
}

/// What [`Owned::into_tensor`] was given to keep.
pub fn also_kept(tensor: &Tensor) -> Option<&Reference> {
    fn of<M: Managed>(tensor: &Tensor) -> Option<&Reference> {
        tensor.storage().owner::<(Owned<M>, Option<Reference>)>()?.1.as_ref()
    }
    of::<DLManagedTensorVersioned>(tensor).or_else(|| of::<DLManagedTensor>(tensor))
}

fn layout_of(described: &DLTensor) -> Result<Layout> {
    let DLDataType { code, bits, lanes } = described.dtype;
    let dtype = DType::from_dlpack(code.0, bits, lanes).ok_or_else(|| {
        let code = code.0;
        Error::Invalid(format!("unsupported DLPack dtype: code {code}, {bits} bits, {lanes} lanes"))
    })?;
    let dims = |values: *mut i64| match usize::try_from(described.ndim) {
        Ok(0) => Some(&[][..]),
        // SAFETY: DLPack gives shape and strides `ndim` values each.
        Ok(ndim) if !values.is_null() => Some(unsafe { slice::from_raw_parts(values, ndim) }),
        _ => None,
    };
    let shape = dims(described.shape)
        .and_then(|shape| shape.iter().map(|&len| len.try_into().ok()).collect::<Option<Dims<_>>>())
        .ok_or_else(|| Error::Invalid("a DLPack tensor has no valid shape".into()))?;
    match dims(described.strides) {
        None => Layout::contiguous(&shape, dtype),
        Some(strides) => Layout::strided(
            &shape,
            &strides.iter().map(|&it| it as isize).collect::<Dims<_>>(),
            dtype,
        ),
    }
}
