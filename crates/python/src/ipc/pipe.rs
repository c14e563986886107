//! What `_mp/pipe.py` and `_mp/wait.py` are made of. Python owns a pipe's socket, so that closing it
//! takes effect whatever another thread is doing.

use std::io::ErrorKind;
use std::os::fd::{BorrowedFd, RawFd};

use pyo3::exceptions::{PyBrokenPipeError, PyEOFError, PyOSError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tensorferry_core::{Error, Result, Wait};
use tensorferry_ipc::{
    Connection, Copying, HalfPipe, MessageBuilder, Queue, Reader, Source, Token,
};

use crate::classes::{PyArena, PyQueue, PySubscription, connection_object};
use crate::codec::decode::decode;
use crate::codec::encode::{Allowed, encode};
use crate::interop::arguments;
use crate::ipc::queue::was_interrupted;
use crate::support::blocking::{Blocking, blocking};
use crate::support::lazy::hook;

fn borrow(fd: u32) -> BorrowedFd<'static> {
    // SAFETY: the number is not -1. If it is closed, a call on it merely fails.
    unsafe { BorrowedFd::borrow_raw(fd as RawFd & RawFd::MAX) }
}

/// Runs a call on one direction of a pipe. It ends if that is closed meanwhile, after which the
/// socket's number may be any file's.
fn on_pipe<T>(
    py: Python,
    (handle, socket): (&PyQueue, u32),
    timeout: Option<f64>,
    call: impl FnOnce(HalfPipe, Wait) -> Result<T>,
) -> PyResult<T> {
    let open = || handle.handle().clone().ok_or_else(|| PyOSError::new_err("handle is closed"));
    let (queue, still_open) = (open()?, || open().map(drop));
    let (pipe, blocking) =
        (HalfPipe { queue: &queue, socket: borrow(socket) }, Blocking::new(py, &still_open));
    call(pipe, blocking.wait(arguments::timeout(py, timeout)?)).map_err(|error| match &error {
        Error::Os { source, .. } if source.kind() == ErrorKind::BrokenPipe => {
            PyBrokenPipeError::new_err((
                source.raw_os_error(),
                "the other end of the pipe is closed",
            ))
        }
        _ => blocking.raise(error),
    })
}

fn send(
    py: Python,
    pipe: (&PyQueue, u32),
    fill: impl FnOnce(&mut MessageBuilder) -> PyResult<()>,
) -> PyResult<()> {
    let queue = pipe.0.open(py)?;
    let mut builder = queue.builder();
    fill(&mut builder)?;
    HalfPipe::prepare(&mut builder);
    builder.keeps_to_share = true;
    if on_pipe(py, pipe, None, |pipe, wait| pipe.send(&builder, wait))? {
        hook(py, "note_fence")?.call0()?;
    }
    Ok(())
}

/// Both ends of a new pipe that goes both ways.
#[pyfunction]
pub fn pipe_pair<'py>(
    py: Python<'py>,
    arena: Option<&PyArena>,
) -> PyResult<[Bound<'py, PyAny>; 2]> {
    let arena = PyArena::or_default(py, arena)?;
    let (first, second) = blocking(py, None, |wait| Connection::create(&arena, wait))?;
    Ok([connection_object(py, first)?, connection_object(py, second)?])
}

#[pyfunction]
pub fn pipe_send(queue: &PyQueue, socket: u32, obj: &Bound<PyAny>) -> PyResult<()> {
    send(obj.py(), (queue, socket), |builder| {
        encode(obj, builder, Allowed::for_a_queue(Copying::IfNeeded))
    })
}

/// Sends bytes as if they were a pickle, which is what `multiprocessing`'s `recv` takes them for.
#[pyfunction]
pub fn pipe_send_bytes(py: Python, queue: &PyQueue, socket: u32, bytes: &[u8]) -> PyResult<()> {
    send(py, (queue, socket), |builder| {
        builder.push(&Token::Pickle(bytes, 0));
        Ok(())
    })
}

/// With `dumps`, it gives what that makes of the message, or what `pipe_send_bytes` was given.
#[pyfunction]
pub fn pipe_receive<'py>(
    py: Python<'py>,
    queue: &PyQueue,
    socket: u32,
    dumps: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let read = |reader: &mut Reader| match dumps.map(|dumps| (dumps, reader.whole_pickle())) {
        None => decode(py, reader),
        Some((_, Some(bytes))) => Ok(PyBytes::new(py, bytes).into_any()),
        Some((dumps, None)) => dumps.call1((decode(py, reader)?,)),
    };
    let receive =
        |pipe: HalfPipe, wait: Wait| pipe.receive(wait, read, |it| was_interrupted(py, it));
    on_pipe(py, (queue, socket), None, receive)?.unwrap_or_else(|| Err(PyEOFError::new_err(())))
}

/// Whether a message or the end of the stream comes within `timeout`.
#[pyfunction]
pub fn pipe_poll(py: Python, queue: &PyQueue, socket: u32, timeout: Option<f64>) -> PyResult<bool> {
    on_pipe(py, (queue, socket), timeout, |pipe, wait| match pipe.await_message(wait) {
        Err(Error::Timeout(_)) => Ok(false),
        outcome => outcome.map(|_| true),
    })
}

/// Frees what the other end has left unread, if that is closed.
#[pyfunction]
pub fn pipe_discard(py: Python, queue: &PyQueue, socket: u32) {
    let _ = on_pipe(py, (queue, socket), None, |pipe, _| pipe.check_reader());
}

fn handle_of<'a>(object: &'a Bound<PyAny>) -> PyResult<Option<&'a PyQueue>> {
    let queue = object.cast_exact::<PyQueue>().map(Bound::get);
    match queue.or_else(|_| object.cast_exact::<PySubscription>().map(|it| &it.get().0)) {
        Ok(queue) => Ok(Some(queue)),
        Err(_) if object.is_none() => Ok(None),
        Err(_) => Err(PyTypeError::new_err(format!(
            "cannot wait for {object}; give queues, subscriptions, pipes or descriptors"
        ))),
    }
}

/// The indices of those that are ready. Each is a channel, a descriptor, or both for a pipe. It
/// ends with an error if a channel is closed meanwhile.
#[pyfunction]
pub fn select(
    py: Python,
    objects: Vec<(Bound<PyAny>, Option<u32>)>,
    timeout: Option<f64>,
) -> PyResult<Vec<usize>> {
    let handles =
        objects.iter().map(|(object, _)| handle_of(object)).collect::<PyResult<Vec<_>>>()?;
    let open = || {
        handles
            .iter()
            .map(|it| it.map(|it| it.open(py)).transpose())
            .collect::<PyResult<Vec<Option<Queue>>>>()
    };
    let (queues, still_open) = (open()?, || open().map(drop));
    let sources =
        queues.iter().zip(&objects).map(|(queue, (_, fd))| match (queue, fd.map(borrow)) {
            (Some(queue), Some(socket)) => Ok(Source::Pipe(HalfPipe { queue, socket })),
            (Some(queue), None) => Ok(Source::Queue(queue)),
            (None, Some(descriptor)) => Ok(Source::Descriptor(descriptor)),
            (None, None) => Err(PyTypeError::new_err("cannot wait for None")),
        });
    let (sources, blocking) =
        (sources.collect::<PyResult<Vec<_>>>()?, Blocking::new(py, &still_open));
    tensorferry_ipc::select(&sources, blocking.wait(arguments::timeout(py, timeout)?))
        .map_err(|error| blocking.raise(error))
}
