//! A backend that is written in Python, as a [`Backend`]. Each call takes the GIL.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Mutex;

use pyo3::call::PyCallArgs;
use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use tensorferry_core::process::locked;
use tensorferry_core::{
    Abilities, Address, Backend, Callback, Direction, Error, Loan, LoanHandle, Properties,
    RawEvent, RawStream, Result, Rows, Transfer,
};

use crate::support::attach::{keep_interrupt, report, with_python};
use crate::support::errors::OrRaise;

pub struct Adapter {
    name: String,
    object: Py<PyAny>,
    abilities: Abilities,
    dlpack_device_type: u32,
    torch_name: Option<String>,
}

/// What `launch_callback` is given to call.
#[pyclass(name = "Callback", module = "tensorferry._native", frozen)]
struct PyCallback(Mutex<Option<Callback>>);

#[pymethods]
impl PyCallback {
    #[pyo3(signature = (failure = None))]
    fn __call__(&self, py: Python, failure: Option<&Bound<PyAny>>) {
        let outcome = failure.map_or(Ok(()), |it| Err(Error::Device(it.to_string())));
        let callback = locked(&self.0).take();
        py.detach(|| callback.map(|callback| callback(outcome)));
    }
}

#[derive(FromPyObject)]
struct PyProperties {
    name: String,
    uuid: [u8; 16],
    total_memory: u64,
    major: u32,
    minor: u32,
    multi_processor_count: u32,
    segment_granularity: usize,
    is_software: bool,
}

/// Whatever a method returned that need not return anything.
type Anything = Py<PyAny>;

impl Adapter {
    /// `methods` are those that the object implements.
    pub fn new(name: String, object: &Bound<PyAny>, methods: &[String]) -> PyResult<Self> {
        let abilities = Abilities::of(|method| methods.iter().any(|it| it == method));
        let complain = |error| Error::Device(format!("cannot register {name}: {error}"));
        Ok(Self {
            abilities: abilities.map_err(complain).or_raise(object.py())?,
            name,
            dlpack_device_type: object.getattr("dlpack_device_type")?.extract()?,
            torch_name: object.getattr("torch_name")?.extract()?,
            object: object.clone().unbind(),
        })
    }

    fn call<T>(&self, method: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<T>
    where
        T: for<'py> FromPyObjectOwned<'py>,
    {
        let call = |py: Python| {
            let returned = self.object.bind(py).call_method1(method, arguments);
            returned.and_then(|it| it.extract().map_err(Into::into)).map_err(|error| {
                keep_interrupt(py, &error);
                let text = format!("{}: {method} failed: {error}", self.name);
                match error.is_instance_of::<PyMemoryError>(py) {
                    true => Error::OutOfMemory(text),
                    false => Error::Device(text),
                }
            })
        };
        // Python's exit is no failure of the device, whose work may go on.
        with_python(call).unwrap_or(Err(Error::Interrupted))
    }

    fn run(&self, method: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<()> {
        self.call::<Anything>(method, arguments).map(drop)
    }

    /// For the methods that have no way to fail: an exception is logged.
    fn ask<T>(&self, method: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Option<T>
    where
        T: for<'py> FromPyObjectOwned<'py>,
    {
        with_python(|py| {
            let returned = self.object.bind(py).call_method1(method, arguments);
            let answer = returned.and_then(|it| it.extract().map_err(Into::into));
            answer.map_err(|error| report(py, &format!("{}'s {method}", self.name), error)).ok()
        })?
    }

    fn tell(&self, method: &str, arguments: impl for<'py> PyCallArgs<'py>) {
        self.ask::<Anything>(method, arguments);
    }
}

fn direction_name(direction: Direction) -> &'static str {
    match direction {
        Direction::Upload => "upload",
        Direction::Download => "download",
        Direction::Within => "within",
    }
}

impl Backend for Adapter {
    fn name(&self) -> &str {
        &self.name
    }

    fn abilities(&self) -> Abilities {
        self.abilities
    }

    fn dlpack_device_type(&self) -> u32 {
        self.dlpack_device_type
    }

    fn torch_name(&self) -> Option<&str> {
        self.torch_name.as_deref()
    }

    fn device_count(&self) -> Result<u32> {
        self.call("device_count", ())
    }

    fn properties(&self, device: u32) -> Result<Properties> {
        let it: PyProperties = self.call("properties", (device,))?;
        let mut properties = Properties::new(it.name, it.uuid, it.total_memory);
        properties.compute_capability = (it.major, it.minor);
        properties.multi_processor_count = it.multi_processor_count;
        properties.segment_granularity = it.segment_granularity;
        properties.is_software = it.is_software;
        Ok(properties)
    }

    fn allocate(&self, device: u32, len: usize) -> Result<Address> {
        self.call("allocate", (device, len))
    }

    unsafe fn free(&self, device: u32, address: Address, len: usize) {
        self.tell("free", (device, address, len));
    }

    unsafe fn copy(&self, device: u32, stream: RawStream, it: Transfer) -> Result<()> {
        self.run("copy", (device, stream, it.to, it.from, it.len, direction_name(it.direction)))
    }

    fn set_device(&self, device: u32) -> Result<()> {
        self.run("set_device", (device,))
    }

    fn current_device(&self) -> Option<u32> {
        self.ask("current_device", ())?
    }

    fn device_of(&self, address: Address) -> Option<u32> {
        self.ask("device_of", (address,))?
    }

    unsafe fn copy_rows(
        &self,
        device: u32,
        stream: RawStream,
        it: Transfer,
        rows: Rows,
    ) -> Result<()> {
        let (direction, Rows { count, to_pitch, from_pitch }) =
            (direction_name(it.direction), rows);
        self.run(
            "copy_rows",
            (device, stream, it.to, it.from, it.len, direction, count, to_pitch, from_pitch),
        )
    }

    unsafe fn copy_peer(
        &self,
        device: u32,
        stream: RawStream,
        source: u32,
        it: Transfer,
    ) -> Result<()> {
        self.run("copy_peer", (device, stream, it.to, it.from, it.len, source))
    }

    fn create_stream(&self, device: u32) -> Result<RawStream> {
        self.call("create_stream", (device,))
    }

    unsafe fn destroy_stream(&self, device: u32, stream: RawStream) {
        self.tell("destroy_stream", (device, stream));
    }

    unsafe fn query_stream(&self, device: u32, stream: RawStream) -> Result<bool> {
        self.call("query_stream", (device, stream))
    }

    unsafe fn synchronize_stream(&self, device: u32, stream: RawStream) -> Result<()> {
        self.run("synchronize_stream", (device, stream))
    }

    fn synchronize(&self, device: u32) -> Result<()> {
        self.run("synchronize", (device,))
    }

    unsafe fn launch_callback(
        &self,
        device: u32,
        stream: RawStream,
        callback: Callback,
    ) -> Result<()> {
        self.run("launch_callback", (device, stream, PyCallback(Mutex::new(Some(callback)))))
    }

    fn create_event(&self, device: u32, timing: bool) -> Result<RawEvent> {
        self.call("create_event", (device, timing))
    }

    unsafe fn destroy_event(&self, device: u32, event: RawEvent) {
        self.tell("destroy_event", (device, event));
    }

    unsafe fn record_event(&self, device: u32, stream: RawStream, event: RawEvent) -> Result<()> {
        self.run("record_event", (device, stream, event))
    }

    unsafe fn wait_event(&self, device: u32, stream: RawStream, event: RawEvent) -> Result<()> {
        self.run("wait_event", (device, stream, event))
    }

    unsafe fn query_event(&self, device: u32, event: RawEvent) -> Result<bool> {
        self.call("query_event", (device, event))
    }

    unsafe fn synchronize_event(&self, device: u32, event: RawEvent) -> Result<()> {
        self.run("synchronize_event", (device, event))
    }

    unsafe fn elapsed_time(&self, device: u32, start: RawEvent, end: RawEvent) -> Result<f64> {
        self.call("elapsed_time", (device, start, end))
    }

    fn create_segment(&self, device: u32, len: usize) -> Result<OwnedFd> {
        match self.call::<RawFd>("create_segment", (device, len))? {
            ..0 => Err(Error::Device(format!("{}: create_segment gave no descriptor", self.name))),
            // SAFETY: the method gives its descriptor away.
            descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor) }),
        }
    }

    fn map_segment(&self, device: u32, segment: BorrowedFd<'_>, len: usize) -> Result<Address> {
        self.call("map_segment", (device, segment.as_raw_fd(), len))
    }

    unsafe fn unmap_segment(&self, device: u32, address: Address, len: usize) {
        self.tell("unmap_segment", (device, address, len));
    }

    unsafe fn lend(&self, device: u32, address: Address, len: usize) -> Result<Loan> {
        let (bytes, offset): (Vec<u8>, usize) = self.call("lend", (device, address, len))?;
        let mut handle: LoanHandle = [0; _];
        let too_long =
            || Error::Device(format!("{}: a handle of {} bytes", self.name, bytes.len()));
        handle.get_mut(..bytes.len()).ok_or_else(too_long)?.copy_from_slice(&bytes);
        Ok(Loan { handle, offset })
    }

    fn borrow(&self, device: u32, handle: &LoanHandle) -> Result<Address> {
        self.call("borrow", (device, *handle))
    }

    unsafe fn give_back(&self, device: u32, address: Address) {
        self.tell("give_back", (device, address));
    }

    unsafe fn pin(&self, device: u32, address: Address, len: usize) -> Result<()> {
        self.run("pin", (device, address, len))
    }

    unsafe fn unpin(&self, device: u32, address: Address, len: usize) {
        self.tell("unpin", (device, address, len));
    }
}
