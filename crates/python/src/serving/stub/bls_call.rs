//! `_native.BlsCall`: one call from the model to another.

use std::sync::Arc;

use pyo3::prelude::*;
use tensorferry_protocol::{Code, Failure, Result};
use tensorferry_server::{Blocked, BlsRequest, Parents, failure};

use super::link::Connection;
use crate::serving::aliases::Copies;
use crate::serving::convert::{self, Arrival};
use crate::support::errors::invalid;

/// Dropping it cancels the call.
#[pyclass(name = "BlsCall", module = "tensorferry._native", frozen)]
pub struct PyBlsCall {
    connection: Arc<Connection>,
    /// Or why it did not start.
    number: Result<u64, Failure>,
    is_stream: bool,
}

/// Whether the waiting thread is the main one, and whether it runs the loop of `execute`.
type Waiter = (bool, bool);

impl PyBlsCall {
    pub fn start(
        py: Python,
        connection: Arc<Connection>,
        mut call: BlsRequest,
        parents: Parents,
    ) -> PyResult<Self> {
        let is_stream = call.stream;
        let is_inline = convert::tensors(&mut call.request.inputs).next().is_none();
        let start = || {
            let mut copies = Copies::default();
            let inputs = convert::tensors(&mut call.request.inputs);
            connection.aliases.protect(inputs, &mut copies).map_err(failure)?;
            let number = connection.link.call(call, parents).map_err(failure)?;
            let number = number.ok_or_else(|| Code::Cancelled.because("the client has left"))?;
            let waited = copies.wait().inspect_err(|_| connection.link.bls.close(number));
            waited.map(|()| number).map_err(failure)
        };
        let number = if is_inline { start() } else { py.detach(start) };
        Ok(Self { connection, number, is_stream })
    }

    fn blocked(&self, (is_main, runs_the_loop): Waiter) -> Option<Blocked> {
        let batch = is_main.then(|| Blocked::Batch(self.connection.link.latest_batch()));
        batch.or(runs_the_loop.then_some(Blocked::Loop))
    }
}

#[pymethods]
impl PyBlsCall {
    /// The next response, and whether it is the last. With no `waiter`, `None` if there is none yet.
    fn take<'py>(&self, py: Python<'py>, waiter: Option<Waiter>) -> PyResult<Option<Arrival<'py>>> {
        let arrival = |outcome, last| convert::arrival(py, &self.connection.aliases, outcome, last);
        let number = match &self.number {
            Ok(number) => *number,
            Err(failure) => return arrival(Some(Err(failure.clone())), true).map(Some),
        };
        if self.connection.is_forked() {
            return Err(invalid(
                py,
                "a process that a model forked cannot wait for the model's call",
            ));
        }
        let bls = &self.connection.link.bls;
        let mut answer = bls.try_recv(number);
        while let (None, Some(waiter)) = (&answer, waiter) {
            py.check_signals()?;
            let blocked = self.blocked(waiter);
            answer = py.detach(|| bls.recv(number, blocked));
        }
        answer.map(|answer| arrival(answer.outcome, answer.last)).transpose()
    }

    /// What `Link.ready_calls` gives for it. `None` if it has failed already.
    #[getter]
    fn number(&self) -> Option<u64> {
        self.number.as_ref().ok().copied()
    }

    /// Has `Link.ready_calls` tell of it once, when `take` would not wait. The `execute` of `batch` is
    /// taken to await it.
    fn watch(&self, batch: Option<u64>) {
        if let Ok(number) = self.number {
            self.connection.link.bls.watch(number, batch.map(Blocked::Batch));
        }
    }

    fn cancel(&self) {
        let bls = &self.connection.link.bls;
        match self.number {
            Ok(number) if self.is_stream => bls.stop(number),
            Ok(number) => bls.cancel(number),
            Err(_) => {}
        }
    }
}

impl Drop for PyBlsCall {
    fn drop(&mut self) {
        // A child that the model forked has copies, which speak for nobody.
        if let (Ok(number), false) = (&self.number, self.connection.is_forked()) {
            self.connection.link.bls.close(*number);
        }
    }
}
