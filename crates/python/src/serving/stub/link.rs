//! `_native.Link`: a worker's connection to its server.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};
use tensorferry_core::process::{generation, locked};
use tensorferry_protocol::{Request, TraceContext};
use tensorferry_server::{Answer, BlsRequest, Level, Link, Order, Payload, Progress, Reply};

use super::bls_call::PyBlsCall;
use super::responder::Responder;
use crate::serving::aliases::{AliasTracker, Copies};
use crate::serving::convert;
use crate::support::errors::{OrRaise, invalid};

/// Joins the server that started this process, and makes its arena the default one.
#[pyclass(name = "Link", module = "tensorferry._native", frozen)]
pub struct PyLink(
    Arc<Connection>,
    /// That of a child that the model forked. It is locked only with the GIL, so never at a fork.
    Mutex<Option<Arc<Connection>>>,
);

pub struct Connection {
    pub link: Arc<Link>,
    process: u32,
    /// The responses that `execute` returned, until its call is reported.
    pub staged: Mutex<Vec<Answer>>,
    /// Those of the requests that will come back, so that a sender from an earlier call still works.
    pub rescheduled: Mutex<HashMap<u64, Py<Responder>>>,
    pub aliases: AliasTracker,
}

/// A request of a batch, from which Python makes an `InferenceRequest`.
#[pyclass(module = "tensorferry._native", frozen, get_all)]
pub struct IncomingRequest {
    responder: Py<Responder>,
    inputs: Py<PyList>,
    outputs: Py<PyList>,
    id: String,
    /// As JSON, if there are any.
    parameters: Option<String>,
    correlation_id: Option<Py<PyAny>>,
    flags: u32,
    timeout_microseconds: u64,
    trace: Option<TraceContext>,
}

impl Connection {
    fn new(link: Arc<Link>, aliases: AliasTracker) -> Arc<Self> {
        let (staged, rescheduled) = <_>::default();
        Arc::new(Self { link, process: generation(), staged, rescheduled, aliases })
    }

    /// Whether this is a copy, in a child that the model forked.
    pub fn is_forked(&self) -> bool {
        generation() != self.process
    }

    fn incoming(
        self: &Arc<Self>,
        py: Python,
        (number, mut request): (u64, Request<Payload>),
    ) -> PyResult<IncomingRequest> {
        let inputs = convert::received(py, &self.aliases, std::mem::take(&mut request.inputs))?;
        let parameters = (!request.parameters.is_empty()).then(|| request.parameters_json());
        let correlation_id = request.correlation_id.map(|it| convert::parameter(py, &it));
        let outputs = PyList::new(py, &request.outputs)?;
        let earlier =
            correlation_id.as_ref().and_then(|_| locked(&self.rescheduled).remove(&number));
        let responder = match earlier.filter(|it| it.get().is_open()) {
            Some(responder) => responder,
            None => Py::new(py, Responder::new(self.clone(), number, request.outputs))?,
        };
        Ok(IncomingRequest {
            responder,
            inputs: inputs.unbind(),
            outputs: outputs.unbind(),
            id: request.id,
            parameters,
            correlation_id: correlation_id.transpose()?.map(Bound::unbind),
            flags: request.flags,
            timeout_microseconds: request.timeout_microseconds,
            trace: request.trace.map(|it| *it),
        })
    }
}

impl PyLink {
    /// The connection on which this process calls other models.
    fn for_calls(&self, py: Python) -> PyResult<Arc<Connection>> {
        if !self.0.is_forked() {
            return Ok(self.0.clone());
        }
        if let Some(ours) = locked(&self.1).clone().filter(|it| !it.is_forked()) {
            return Ok(ours);
        }
        let link = self.0.link.for_child().or_raise(py)?;
        let ours = Connection::new(link, AliasTracker::for_child(self.0.link.arena()));
        *locked(&self.1) = Some(ours.clone());
        Ok(ours)
    }

    fn send(&self, py: Python, reply: Reply) -> PyResult<()> {
        py.detach(|| self.0.link.send(&reply)).or_raise(py)
    }
}

#[pymethods]
impl PyLink {
    #[new]
    fn new(py: Python) -> PyResult<Self> {
        let link = Link::inherited().or_raise(py)?;
        link.arena().make_default();
        let aliases = AliasTracker::new(link.arena());
        Ok(Self(Connection::new(link, aliases), Mutex::default()))
    }

    /// A hook's name and argument, or a batch's number and requests, or `None` after `timeout`.
    fn receive<'py>(&self, py: Python<'py>, timeout: f64) -> PyResult<Bound<'py, PyAny>> {
        let order = py.detach(|| self.0.link.next_order(Duration::from_secs_f64(timeout)));
        match order.or_raise(py)? {
            None => Ok(py.None().into_bound(py)),
            Some(Order::Hook(hook)) => (hook.name(), hook.argument()).into_bound_py_any(py),
            Some(Order::Execute(batch, requests)) => {
                let requests = requests.into_iter().map(|request| self.0.incoming(py, request));
                (batch, requests.collect::<PyResult<Vec<_>>>()?).into_bound_py_any(py)
            }
        }
    }

    /// Answers a hook with JSON, or with what went wrong.
    fn answer_hook(&self, py: Python, succeeded: bool, text: &Bound<PyString>) -> PyResult<()> {
        let text = text.to_string_lossy().into_owned();
        let outcome = if succeeded { Ok(text) } else { Err(text) };
        py.detach(|| self.0.link.answer_hook(outcome)).or_raise(py)
    }

    /// Reports that `execute` returned, and sends what was staged. The caller has dropped the
    /// requests and responses, so that an input which came back can travel uncopied.
    fn returned(&self, py: Python) -> PyResult<()> {
        let mut answers = std::mem::take(&mut *locked(&self.0.staged));
        let sent = py.detach(|| {
            let mut copies = Copies::default();
            for answer in &mut answers {
                if let Err(error) =
                    self.0.aliases.protect(convert::outputs(&mut answer.outcome), &mut copies)
                {
                    answer.outcome = Some(Err(tensorferry_server::failure(error)));
                }
            }
            self.0.link.end(answers, Some(Progress::Returned))?;
            copies.wait()
        });
        sent.or_raise(py)
    }

    /// Reports that `execute` goes on as a coroutine.
    fn detached(&self, py: Python) -> PyResult<()> {
        self.send(py, Reply::Answers(Vec::new(), Some(Progress::Detached)))
    }

    /// Reports that the coroutine of `batch` returned.
    fn finished(&self, py: Python, batch: u64) -> PyResult<()> {
        self.send(py, Reply::Answers(Vec::new(), Some(Progress::Finished(batch))))
    }

    fn has_open_requests(&self) -> bool {
        self.0.link.has_open_requests()
    }

    fn log(&self, py: Python, level: usize, message: &Bound<PyString>) -> PyResult<()> {
        let levels = [Level::Info, Level::Warning, Level::Error, Level::Verbose];
        let level =
            levels.get(level).ok_or_else(|| invalid(py, format!("no log level {level}")))?;
        self.send(py, Reply::Log(*level, message.to_string_lossy().into_owned()))
    }

    /// Asks the server a question in JSON. Returns an error's code and message, or `None` and JSON.
    fn ask(&self, py: Python, question: String) -> PyResult<(Option<usize>, String)> {
        if self.0.is_forked() {
            return Err(invalid(py, "a process that a model forked cannot ask the server"));
        }
        Ok(match py.detach(|| self.0.link.ask(&question)).or_raise(py)? {
            Ok(answer) => (None, answer.to_string()),
            Err(failure) => (Some(failure.code as usize), failure.message),
        })
    }

    /// Sends the server JSON that needs no answer.
    fn tell(&self, py: Python, update: String) -> PyResult<()> {
        py.detach(|| self.0.link.tell(&update)).or_raise(py)
    }

    /// Calls the model with this name and version. If it is `cancellable`, the call ends when the
    /// clients of `batch` leave or, with no batch, those of all so far.
    fn call(
        &self,
        target: (String, String),
        request: &Bound<PyAny>,
        stream: bool,
        batch: Option<u64>,
        cancellable: bool,
    ) -> PyResult<PyBlsCall> {
        let connection = self.for_calls(request.py())?;
        let parents = match batch {
            _ if !cancellable => 0..0,
            Some(batch) => batch..batch + 1,
            None => 0..connection.link.latest_batch() + 1,
        };
        let call = BlsRequest {
            model: target.0,
            version: target.1,
            stream,
            request: convert::request(request)?,
        };
        PyBlsCall::start(request.py(), connection, call, parents)
    }

    /// The numbers of the watched calls that have a response, after waiting a while for one.
    fn ready_calls(&self, py: Python) -> PyResult<Vec<u64>> {
        let connection = self.for_calls(py)?;
        Ok(py.detach(|| connection.link.bls.ready_calls()))
    }

    /// Waits until the server asks whether the model is ready.
    fn wait_for_probe(&self, py: Python) {
        py.detach(|| self.0.link.wait_for_probe());
    }

    fn answer_probe(&self, py: Python, ready: bool) -> PyResult<()> {
        self.send(py, Reply::Ready(ready))
    }
}
