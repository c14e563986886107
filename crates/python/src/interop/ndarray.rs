//! NumPy arrays as tensors and back, through NumPy's C interface.

use std::ffi::c_int;
use std::ptr;
use std::sync::OnceLock;

use numpy::npyffi::{NPY_ARRAY_WRITEABLE, npy_intp};
use numpy::{
    PY_ARRAY_API, PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods,
};
use pyo3::intern;
use pyo3::prelude::*;
use tensorferry_core::{DType, Device, Dims, Layout, Tensor};

use crate::classes::PyTensor;
use crate::support::errors::{OrRaise, invalid};
use crate::support::lazy::{hook, imported, once};

pub struct NumPy {
    array_type: Py<PyAny>,
    /// The element types that NumPy has without extensions.
    dtypes: Vec<(DType, Py<PyArrayDescr>)>,
}

static NUMPY: OnceLock<NumPy> = OnceLock::new();

impl NumPy {
    pub fn import(py: Python) -> PyResult<&'static Self> {
        once(&NUMPY, || {
            let array_type = py.import("numpy")?.getattr("ndarray")?.unbind();
            let builtin = |&dtype: &DType| {
                let descr = PyArrayDescr::new(py, dtype.name()).ok()?;
                (descr.getattr("isbuiltin").ok()?.extract::<u8>().ok()? == 1)
                    .then(|| (dtype, descr.unbind()))
            };
            Ok(Self { array_type, dtypes: DType::ALL.iter().filter_map(builtin).collect() })
        })
    }

    pub fn if_imported(py: Python) -> Option<&'static Self> {
        NUMPY.get().or_else(|| imported(intern!(py, "numpy")).and_then(|_| Self::import(py).ok()))
    }

    pub fn array_type<'py>(&self, py: Python<'py>) -> &Bound<'py, PyAny> {
        self.array_type.bind(py)
    }

    /// The object as a tensor, if it is an exact `ndarray` that a tensor can describe in full.
    pub fn view(&self, object: &Bound<PyAny>) -> Option<Tensor> {
        if object.get_type_ptr().cast() != self.array_type.as_ptr() {
            return None;
        }
        // SAFETY: its type was just checked.
        let array = unsafe { object.cast_unchecked::<PyUntypedArray>() };
        let dtype = self.dtype_of(&array.dtype())?;
        let item = dtype.size() as isize;
        let strides =
            array.strides().iter().map(|&bytes| (bytes % item == 0).then_some(bytes / item));
        let layout = Layout::strided(array.shape(), &strides.collect::<Option<Dims<_>>>()?, dtype);
        Some(wrap(array, layout.ok()?))
    }

    fn dtype_of(&self, descr: &Bound<PyArrayDescr>) -> Option<DType> {
        let py = descr.py();
        let (dtype, builtin) =
            self.dtypes.iter().find(|(_, it)| it.bind(py).num() == descr.num())?;
        let plain = || {
            descr.is_native_byteorder() != Some(false)
                && !descr.has_fields()
                && descr.getattr(intern!(py, "metadata")).is_ok_and(|it| it.is_none())
        };
        (descr.is(builtin) || plain()).then_some(*dtype)
    }

    /// An array over the tensor's own memory.
    pub fn array<'py>(&self, tensor: Bound<'py, PyTensor>) -> PyResult<Bound<'py, PyAny>> {
        let (py, inner) = (tensor.py(), tensor.get().on_host(tensor.py())?);
        let descr = match self.dtypes.iter().find(|(dtype, _)| *dtype == inner.dtype()) {
            Some((_, descr)) => descr.bind(py).clone(),
            None => hook(py, "extension_dtype")?.call1((inner.dtype().name(),))?.cast_into()?,
        };
        // SAFETY: the dtype has the size of the tensor's elements.
        unsafe { self.array_with(&tensor, descr, inner.shape().len()) }
    }

    /// # Safety
    /// With `descr` for its elements, the first `ndim` dimensions lie within the host tensor.
    unsafe fn array_with<'py>(
        &self,
        tensor: &Bound<'py, PyTensor>,
        descr: Bound<'py, PyArrayDescr>,
        ndim: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, inner) = (tensor.py(), &tensor.get().0);
        let item = inner.dtype().size() as npy_intp;
        let mut shape: Dims<_> = inner.shape().iter().map(|&len| len as npy_intp).collect();
        let mut strides: Dims<_> = inner.strides().iter().map(|&step| step * item).collect();
        // SAFETY: the array's base keeps the memory alive. Both calls steal a reference.
        unsafe {
            let array = PY_ARRAY_API.PyArray_NewFromDescr(
                py,
                self.array_type.as_ptr().cast(),
                descr.into_dtype_ptr(),
                ndim as c_int,
                shape.as_mut_ptr(),
                strides.as_mut_ptr(),
                inner.data_ptr().cast(),
                if inner.is_read_only() { 0 } else { NPY_ARRAY_WRITEABLE },
                ptr::null_mut(),
            );
            let array = Bound::from_owned_ptr_or_err(py, array)?;
            let base = tensor.clone().into_ptr();
            match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), base) {
                0 => Ok(array),
                _ => Err(PyErr::fetch(py)),
            }
        }
    }
}

fn wrap(array: &Bound<PyUntypedArray>, layout: Layout) -> Tensor {
    // SAFETY: the layout is the array's own, and the array is kept as the owner.
    unsafe {
        let fields = &*numpy::npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr());
        Tensor::wrap(Device::cpu(), fields.data as usize, layout, array.clone().unbind())
            .with_read_only(fields.flags & NPY_ARRAY_WRITEABLE == 0)
    }
}

/// Any array as one of `uint8`, with one more dimension for the bytes of an element.
#[pyfunction]
pub fn array_bytes<'py>(array: &Bound<'py, PyUntypedArray>) -> PyResult<Bound<'py, PyAny>> {
    let (py, shape) = (array.py(), [array.shape(), &[array.dtype().itemsize()]].concat());
    let layout = Layout::strided(&shape, &[array.strides(), &[1]].concat(), DType::UInt8);
    NumPy::import(py)?.array(Bound::new(py, PyTensor(wrap(array, layout.or_raise(py)?)))?)
}

/// The inverse of `array_bytes`.
#[pyfunction]
pub fn array_over<'py>(
    bytes: &Bound<'py, PyAny>,
    dtype: Bound<'py, PyArrayDescr>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = bytes.py();
    let view = NumPy::import(py)?.view(bytes).ok_or_else(|| invalid(py, "not a plain array"))?;
    let bytes = &Bound::new(py, PyTensor(view))?;
    let inner = &bytes.get().0;
    let fits = inner.dtype() == DType::UInt8
        && inner.shape().last() == Some(&dtype.itemsize())
        && (inner.strides().last() == Some(&1) || inner.nbytes() == 0 || dtype.itemsize() == 1);
    if !fits || dtype.has_object() {
        return Err(invalid(py, format!("{inner:?} is not the bytes of an array of {dtype}")));
    }
    // SAFETY: the last dimension is exactly one element, and no element is a pointer.
    unsafe { NumPy::import(py)?.array_with(bytes, dtype, inner.shape().len() - 1) }
}
