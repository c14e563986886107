//! `_native.Engine` and `_native.Inference`: a server in this process, and one request to it.

use std::pin::{Pin, pin};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use futures_core::Stream;
use pyo3::prelude::*;
use tensorferry_core::process::{generation, locked};
use tensorferry_core::{Error, Result};
use tensorferry_protocol::{self as protocol, DataType, Failure};
use tensorferry_server::{Call, Embedded, Event, Payload};

use super::aliases::{AliasTracker, Copies};
use super::convert;
use crate::classes::PyArena;
use crate::support::errors::{OrRaise, exception};

/// How soon a thread that waits for a response notices Ctrl-C.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The server's threads never take the GIL. They report that a request is ready, and a Python
/// thread waits for that.
#[pyclass(module = "tensorferry._native", frozen)]
pub struct Engine {
    server: Embedded,
    aliases: Arc<AliasTracker>,
    /// Carries the token of a request that is ready to poll, or `None` once the server has stopped.
    ready_sender: Sender<Option<u64>>,
    ready_receiver: Mutex<Receiver<Option<u64>>>,
}

struct NotifyReady(Sender<Option<u64>>, u64);

impl Wake for NotifyReady {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(Some(self.1));
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Polls until there is a value, or Ctrl-C.
fn block_on<T>(py: Python, mut poll: impl FnMut(&Waker) -> Poll<T>) -> PyResult<T> {
    let waker = Arc::new(Unpark(thread::current())).into();
    loop {
        if let Poll::Ready(value) = poll(&waker) {
            return Ok(value);
        }
        py.detach(|| thread::park_timeout(SIGNAL_CHECK_INTERVAL));
        py.check_signals()?;
    }
}

#[pymethods]
impl Engine {
    /// `options` is JSON.
    #[new]
    fn new(py: Python, options: &str, arena: &PyArena) -> PyResult<Self> {
        let server = Embedded::new(super::parse(py, options)?, arena.0.clone());
        let server = server.map_err(|cause| exception(py, "Error", cause))?;
        let (ready_sender, ready_receiver) = mpsc::channel();
        let aliases = Arc::new(AliasTracker::new(arena.0.clone()));
        Ok(Self { server, aliases, ready_sender, ready_receiver: Mutex::new(ready_receiver) })
    }

    /// Serves until `stop`. `on_ready` is given the name and address of each open port.
    fn run(&self, py: Python, on_ready: Py<PyAny>) -> PyResult<()> {
        let outcome = py.detach(|| {
            self.server.run(|ports| {
                let ports: Vec<_> =
                    ports.iter().map(|(name, it)| (*name, it.to_string())).collect();
                super::call_back(&on_ready, ports);
            })
        });
        let _ = self.ready_sender.send(None);
        outcome.map_err(|cause| exception(py, "Error", cause))
    }

    /// The first call drains, and the second kills the workers.
    fn stop(&self) {
        self.server.stop();
    }

    /// The server, or the model with this name and version.
    fn is_ready(&self, py: Python, model: Option<(String, String)>) -> bool {
        py.detach(|| self.server.is_ready(model))
    }

    /// Waits for the token of a request that is ready to `poll` again. `None` after the last.
    fn next_ready(&self, py: Python) -> Option<u64> {
        py.detach(|| locked(&self.ready_receiver).recv().ok().flatten())
    }

    /// Starts a request. `copy` is as for `Server.infer`.
    fn start(
        &self,
        target: (String, String),
        request: &Bound<PyAny>,
        stream: bool,
        copy: Option<bool>,
        token: u64,
    ) -> PyResult<Inference> {
        let (py, mut request) = (request.py(), convert::request(request)?);
        let parameters = std::mem::take(&mut request.parameters);
        let understood =
            parameters.into_iter().try_for_each(|(key, value)| request.set_parameter(&key, value));
        let mut resolving = pin!(self.server.resolve(&target.0, &target.1));
        let model = block_on(py, |waker| resolving.as_mut().poll(&mut Context::from_waker(waker)))?;
        let started = py.detach(|| -> Result<_> {
            self.take_over(&mut request.inputs, copy)?;
            Ok(understood.and_then(|()| model?.call(request, stream)))
        });
        let state = match started.or_raise(py)? {
            Ok(call) => State::Open(Box::new(call)),
            Err(failure) => State::Refused(failure),
        };
        let waker = Arc::new(NotifyReady(self.ready_sender.clone(), token)).into();
        let (state, aliases) = (Mutex::new(state), self.aliases.clone());
        Ok(Inference { state, waker, aliases, process: generation() })
    }
}

impl Engine {
    /// Leaves the inputs finished and in the arena. They then hold no Python object, so that the
    /// server can keep them for any time and drop them on any thread.
    fn take_over(
        &self,
        inputs: &mut [protocol::Tensor<Payload>],
        copy: Option<bool>,
    ) -> Result<()> {
        let arena = self.server.arena();
        if copy.is_none() {
            self.aliases.protect(convert::tensors(inputs), &mut Copies::default())?;
        }
        for protocol::Tensor { name, datatype, data, .. } in inputs {
            let Payload::Tensor(tensor) = data else { continue };
            let is_movable = self.aliases.is_in_arena(tensor)
                && tensor.layout().is_contiguous()
                && !tensor.is_read_only();
            if is_movable && copy != Some(true) {
                tensor.device().current_stream().synchronize()?;
                *tensor = arena.share(tensor.clone())?.try_into()?;
            } else if copy == Some(false) && *datatype != DataType::Bytes {
                return Err(Error::CopyRequired(format!(
                    "input '{name}' is not a contiguous tensor in the server's arena; make it with \
                     ferry.empty, or allow the copy"
                )));
            } else {
                *tensor = arena.snapshot(tensor, tensor.device())?;
            }
        }
        Ok(())
    }
}

/// Dropping it cancels the request.
#[pyclass(module = "tensorferry._native", frozen)]
pub struct Inference {
    state: Mutex<State>,
    waker: Waker,
    aliases: Arc<AliasTracker>,
    process: u32,
}

#[derive(Default)]
enum State {
    Open(Box<Call<Payload>>),
    Refused(Failure),
    #[default]
    Over,
}

impl Inference {
    /// After the last event come empty ones, which are last too.
    fn next(&self, waker: &Waker) -> Poll<Event<Payload>> {
        let end = |outcome| Event { outcome, last: true, cost: 0 };
        let mut state = locked(&self.state);
        if let State::Open(call) = &mut *state {
            let event =
                std::task::ready!(Pin::new(&mut **call).poll_next(&mut Context::from_waker(waker)));
            if let Some(event) = event {
                if event.last {
                    // It keeps its model loaded.
                    *state = State::Over;
                }
                return Poll::Ready(event);
            }
        }
        Poll::Ready(match std::mem::take(&mut *state) {
            State::Refused(failure) => end(Some(Err(failure))),
            _ => end(None),
        })
    }
}

#[pymethods]
impl Inference {
    /// The next response and whether it is the last. If there is none yet, `next_ready` will tell.
    fn poll<'py>(&self, py: Python<'py>) -> PyResult<Option<convert::Arrival<'py>>> {
        match self.next(&self.waker) {
            Poll::Ready(event) => {
                convert::arrival(py, &self.aliases, event.outcome, event.last).map(Some)
            }
            Poll::Pending => Ok(None),
        }
    }

    /// Waits for the next response, and tells whether it is the last.
    fn wait<'py>(&self, py: Python<'py>) -> PyResult<convert::Arrival<'py>> {
        let event = block_on(py, |waker| self.next(waker))?;
        convert::arrival(py, &self.aliases, event.outcome, event.last)
    }

    fn cancel(&self, py: Python) {
        let state = std::mem::take(&mut *locked(&self.state));
        if self.process == generation() {
            py.detach(|| drop(state));
            self.waker.wake_by_ref();
        } else {
            // A forked child's copy speaks for nobody.
            std::mem::forget(state);
        }
    }
}

impl Drop for Inference {
    fn drop(&mut self) {
        if self.process != generation() {
            std::mem::forget(std::mem::take(&mut *locked(&self.state)));
        }
    }
}
