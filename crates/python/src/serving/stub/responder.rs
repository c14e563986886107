//! `_native.Responder`: the way back to the client of one request.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use tensorferry_core::Result;
use tensorferry_core::process::locked;
use tensorferry_protocol::Code;
use tensorferry_server::Answer;

use super::link::Connection;
use crate::serving::aliases::Copies;
use crate::serving::convert;
use crate::support::errors::OrRaise;

/// If it is dropped while open, the request ends with an error.
#[pyclass(module = "tensorferry._native", frozen)]
pub struct Responder {
    connection: Arc<Connection>,
    request: u64,
    /// The outputs asked for, sorted. None means all.
    wanted: Vec<String>,
    /// Written only with `sending` locked.
    ended: AtomicBool,
    /// Keeps a response that was accepted from being overtaken by another thread's end. It is
    /// never waited for with the GIL held.
    sending: Mutex<()>,
}

impl Responder {
    pub fn new(connection: Arc<Connection>, request: u64, mut wanted: Vec<String>) -> Self {
        wanted.sort();
        Self { connection, request, wanted, ended: AtomicBool::new(false), sending: Mutex::new(()) }
    }

    pub fn is_open(&self) -> bool {
        !self.ended.load(Relaxed)
    }

    fn answer(&self, response: Option<&Bound<PyAny>>, last: bool) -> PyResult<Answer> {
        let outcome = response.map(|parts| convert::outcome(parts, &self.wanted)).transpose()?;
        Ok(Answer { request: self.request, outcome, last })
    }

    /// The caller has locked `sending`.
    fn put(&self, mut answer: Answer) -> Result<bool> {
        if self.ended.load(Relaxed) {
            return Ok(false);
        }
        let (last, mut copies) = (answer.last, Copies::default());
        self.connection.aliases.protect(convert::outputs(&mut answer.outcome), &mut copies)?;
        self.connection.link.answer(answer)?;
        self.ended.store(last, Relaxed);
        copies.wait().map(|()| true)
    }
}

#[pymethods]
impl Responder {
    /// Sends a response, the end, or both. False if the request has ended already. First it waits
    /// while the client is `windows` times as far behind as it should be.
    fn send(
        &self,
        py: Python,
        response: Option<&Bound<PyAny>>,
        last: bool,
        windows: usize,
    ) -> PyResult<bool> {
        let (link, mut answer) = (&self.connection.link, self.answer(response, last)?);
        // Giving up the GIL would cost a busy model's other threads more than this send takes.
        if convert::outputs(&mut answer.outcome).next().is_none()
            && (last || !link.is_ahead(self.request, windows))
            && let Ok(_sending) = self.sending.try_lock()
        {
            return self.put(answer).or_raise(py);
        }
        let sent = py.detach(|| {
            let _sending = locked(&self.sending);
            if !last {
                link.wait_for_client(self.request, windows);
            }
            self.put(answer)
        });
        sent.or_raise(py)
    }

    /// Ends the request with a response that goes out with `Link.returned`. False if it has ended.
    fn stage(&self, py: Python, response: &Bound<PyAny>) -> PyResult<bool> {
        let mut answer = self.answer(Some(response), true)?;
        self.connection
            .aliases
            .hold_directly(convert::outputs(&mut answer.outcome))
            .or_raise(py)?;
        let end = || !self.ended.swap(true, Relaxed);
        let was_open = match self.sending.try_lock() {
            Ok(_sending) => end(),
            Err(_) => py.detach(|| (locked(&self.sending), end()).1),
        };
        locked(&self.connection.staged).extend(was_open.then_some(answer));
        Ok(was_open)
    }

    /// Asks with `Link.returned` for the request to come back, unless it has ended. It ends instead
    /// if it was in no sequence, or if its client had left before this call.
    fn reschedule(this: &Bound<Self>, is_in_sequence: bool) {
        let Self { connection, request, ended, sending, .. } = this.get();
        let last = !is_in_sequence || !connection.link.may_reschedule(*request);
        let was_open = this.py().detach(|| (locked(sending), !ended.fetch_or(last, Relaxed)).1);
        if was_open {
            locked(&connection.staged).push(Answer { request: *request, outcome: None, last });
            locked(&connection.rescheduled)
                .extend((!last).then(|| (*request, this.clone().unbind())));
        }
    }

    /// Whether the client has left.
    fn is_cancelled(&self) -> bool {
        self.connection.link.is_cancelled(self.request)
    }

    /// Whether a `send` with one window would wait.
    fn is_ahead(&self) -> bool {
        self.connection.link.is_ahead(self.request, 1)
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        // A child that the model forked has copies, which speak for nobody.
        if !*self.ended.get_mut() && !self.connection.is_forked() {
            let failure = Code::Internal.because(
                "the model dropped the request's response sender without sending \
                 TRITONSERVER_RESPONSE_COMPLETE_FINAL",
            );
            let answer = Answer { request: self.request, outcome: Some(Err(failure)), last: true };
            // It fails only if the arena is broken, and then the next `receive` raises.
            let _ = self.connection.link.end(vec![answer], None);
        }
    }
}
