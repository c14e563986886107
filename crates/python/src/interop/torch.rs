//! Plain torch tensors as tensors and back: by DLPack's C exchange table where torch has it, and
//! by capsules otherwise. Everything that is not plain is taken apart in `torch_parts.py`.

use std::ptr::{self, NonNull};
use std::sync::{Mutex, OnceLock};

use dlpark::DlpackFlags;
use dlpark::ffi::{DLManagedTensor, DLPackExchangeAPI, DLPackExchangeAPIHeader};
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{ffi, intern};
use tensorferry_core::process::locked;
use tensorferry_core::{
    DType, Device, DeviceType, Error, RawStream, Result, Storage, Stream, Tensor,
};

use crate::interop::dlpack::{self, Owned};
use crate::support::errors::to_exception;
use crate::support::lazy::{hook, imported, once};

pub struct Torch {
    module: Py<PyAny>,
    tensor_type: Py<PyAny>,
    storage_type: Py<PyAny>,
    /// A tuple of the types that `torch_parts.py` takes apart.
    composite_types: Py<PyAny>,
    /// Gives a dict that is empty unless a tensor is a negative or a conjugate view. `is_neg` would
    /// give up the GIL, which is slow beside a busy thread and aborts a daemon thread at exit.
    hidden_bits: Py<PyAny>,
    /// Whether a storage is in torch's own shared memory. `is_shared` says yes to ours too.
    is_shared: Py<PyAny>,
    exchange: Option<ExchangeTable>,
}

#[derive(Clone, Copy)]
struct ExchangeTable(&'static DLPackExchangeAPI);

// SAFETY: the table is constant and lives as long as the process.
unsafe impl Send for ExchangeTable {}
// SAFETY: as above.
unsafe impl Sync for ExchangeTable {}

static TORCH: OnceLock<Torch> = OnceLock::new();

impl Torch {
    pub fn import(py: Python) -> PyResult<&'static Self> {
        once(&TORCH, || {
            let module = py.import("torch")?.into_any();
            let tensor_type = module.getattr("Tensor")?;
            let storages = (module.getattr("UntypedStorage")?, module.getattr("TypedStorage")?);
            Ok(Self {
                hidden_bits: module.getattr("_C")?.getattr("_get_tensor_metadata")?.unbind(),
                is_shared: module
                    .getattr("_C")?
                    .getattr("StorageBase")?
                    .getattr("is_shared")?
                    .unbind(),
                exchange: exchange_table(&tensor_type),
                storage_type: storages.0.clone().unbind(),
                composite_types: (&tensor_type, storages).into_pyobject(py)?.into_any().unbind(),
                tensor_type: tensor_type.unbind(),
                module: module.unbind(),
            })
        })
    }

    pub fn if_imported(py: Python) -> Option<&'static Self> {
        TORCH.get().or_else(|| imported(intern!(py, "torch")).and_then(|_| Self::import(py).ok()))
    }

    pub fn composite_types<'py>(&self, py: Python<'py>) -> &Bound<'py, PyAny> {
        self.composite_types.bind(py)
    }

    pub fn is_tensor(&self, object: &Bound<PyAny>) -> PyResult<bool> {
        object.is_instance(self.tensor_type.bind(object.py()))
    }

    pub fn is_storage(&self, object: &Bound<PyAny>) -> bool {
        object.get_type_ptr().cast() == self.storage_type.as_ptr()
    }

    pub fn is_shared(&self, storage: &Bound<PyAny>) -> PyResult<bool> {
        self.is_shared.bind(storage.py()).call1((storage,))?.is_truthy()
    }

    /// The object as a tensor, if it is an exact `torch.Tensor` that DLPack can describe in full.
    pub fn view(&self, object: &Bound<PyAny>) -> PyResult<Option<Tensor>> {
        let py = object.py();
        // torch exports these without a word, and the receiver would get other values or less.
        if object.get_type_ptr().cast() != self.tensor_type.as_ptr()
            || object.getattr(intern!(py, "requires_grad"))?.is_truthy()?
            || self.hidden_bits.bind(py).call1((object,)).map_or(Ok(true), |it| it.is_truthy())?
            || object.getattr(intern!(py, "__dict__"))?.is_truthy()?
        {
            return Ok(None);
        }
        let tensor = match self.export(object) {
            Ok(Ok(tensor)) => tensor,
            Ok(Err(error @ Error::Device(_))) => return Err(to_exception(py, error)),
            Ok(Err(_)) | Err(_) => return Ok(None),
        };
        let faithful = match tensor.dtype() {
            // Integers of fewer than eight bits are exported as these.
            DType::Int8 => self.has_dtype(object, intern!(py, "int8"))?,
            DType::UInt8 => self.has_dtype(object, intern!(py, "uint8"))?,
            _ => true,
        };
        Ok(faithful.then_some(tensor))
    }

    fn has_dtype(&self, object: &Bound<PyAny>, name: &Bound<PyString>) -> PyResult<bool> {
        let py = object.py();
        Ok(object.getattr(intern!(py, "dtype"))?.is(self.module.bind(py).getattr(name)?))
    }

    /// Any tensor that DLPack takes, with no check and no ordering of streams.
    pub fn export(&self, object: &Bound<PyAny>) -> PyResult<Result<Tensor>> {
        let py = object.py();
        // The export keeps only the tensor, which another thread may point at other memory.
        let storage = object.call_method0(intern!(py, "untyped_storage"))?.into();
        let Some(export) = self.exchange.and_then(|it| it.0.managed_tensor_from_py_object_no_sync)
        else {
            let alias = object.call_method0("detach")?;
            let capsule = self.module.bind(py).call_method1("to_dlpack", (&alias,))?;
            return match dlpack::consume(&capsule, Some(storage))? {
                // Older releases give such a dimension a stride of 1, which can change the format.
                Ok(tensor) if tensor.shape().iter().any(|&len| len < 2) => {
                    let strides: Vec<isize> = alias.call_method0("stride")?.extract()?;
                    Ok(tensor.view(tensor.shape(), &strides, 0))
                }
                outcome => Ok(outcome),
            };
        };
        let mut managed = ptr::null_mut();
        // SAFETY: the object is of the table's type, and on success the result is ours to delete.
        unsafe {
            match (export(object.as_ptr().cast(), &raw mut managed), NonNull::new(managed)) {
                (0, Some(managed)) => Ok(Owned::from_raw(managed).into_tensor(Some(storage))),
                _ => Err(PyErr::fetch(py)),
            }
        }
    }

    /// A torch tensor over the tensor's own memory.
    pub fn tensor<'py>(&self, py: Python<'py>, tensor: Tensor) -> PyResult<Bound<'py, PyAny>> {
        if tensor.device().is_host() {
            return self.wrap(py, tensor);
        }
        // Afterwards, since wrapping may be what starts torch on the device.
        let storage = tensor.storage().clone();
        let object = self.wrap(py, tensor)?;
        record_use_by_torch(py, &storage, storage.device()).map(|()| object)
    }

    fn wrap<'py>(&self, py: Python<'py>, tensor: Tensor) -> PyResult<Bound<'py, PyAny>> {
        // Only the capsule's route starts torch's runtime for a device, such as `torch.cuda`, or
        // says why it cannot. This is locked only with the GIL held, so never at a `fork`.
        static STARTED: Mutex<Vec<DeviceType>> = Mutex::new(Vec::new());
        let kind = tensor.device().device_type();
        let is_ready = kind.is_host() || locked(&STARTED).contains(&kind);
        let (flags, exchange) = (DlpackFlags::empty(), self.exchange.filter(|_| is_ready));
        let Some(import) = exchange.and_then(|it| it.0.managed_tensor_to_py_object_no_sync) else {
            let capsule = Owned::<DLManagedTensor>::export(tensor, flags).into_capsule(py)?;
            let object = self.module.bind(py).call_method1("from_dlpack", (capsule,))?;
            locked(&STARTED).extend((!is_ready).then_some(kind));
            return Ok(object);
        };
        let mut object = ptr::null_mut();
        // SAFETY: the call takes over the managed tensor, and gives a new reference or an exception.
        unsafe {
            import(Owned::export(tensor, flags).into_raw(), &raw mut object);
            Bound::from_owned_ptr_or_err(py, object.cast())
        }
    }
}

/// The torch storage of a tensor that [`Torch::export`] made.
pub fn storage_of<'py>(py: Python<'py>, tensor: &Tensor) -> Option<Bound<'py, PyAny>> {
    dlpack::also_kept(tensor)?.get(py)
}

/// Keeps memory that torch is given until each of torch's streams on `device` has passed its drop.
pub fn record_use_by_torch(py: Python, storage: &Storage, device: Device) -> PyResult<()> {
    if device.library_streams().is_none() {
        let name = device.device_type().backend().torch_name();
        let all = hook(py, "all_torch_streams")?.call1((name, device.index()))?;
        if let Some(handles) = all.extract::<Option<Vec<RawStream>>>()? {
            // SAFETY: torch never destroys the streams of its pool.
            let wrap = |raw| unsafe { Stream::from_raw(device, raw, ()) };
            device.set_library_streams(handles.into_iter().map(wrap).collect());
        }
    }
    storage.record_library_use(device);
    Ok(())
}

/// The type's exchange table of our major version, if it has one.
fn exchange_table(tensor_type: &Bound<PyAny>) -> Option<ExchangeTable> {
    let capsule = tensor_type.getattr("__dlpack_c_exchange_api__").ok()?;
    let name = c"dlpack_exchange_api".as_ptr();
    // SAFETY: a capsule of this name points to a static chain of tables, newest first.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule.as_ptr(), name) != 1 {
            return None;
        }
        let mut header =
            ffi::PyCapsule_GetPointer(capsule.as_ptr(), name).cast::<DLPackExchangeAPIHeader>();
        while header.as_ref()?.version.major != dlpack::VERSION.0 {
            header = (*header).prev_api;
        }
        Some(ExchangeTable(&*header.cast()))
    }
}
