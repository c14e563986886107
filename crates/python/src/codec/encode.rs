//! Python objects into messages.
//!
//! Plain containers of plain values become tokens directly, which is fast and which Rust can read.
//! So do records of them, such as dataclasses, though only for Python. Anything else is pickled whole, with its tensors taken out.

use std::collections::HashSet;
use std::mem;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use smallvec::SmallVec;
use tensorferry_core::Tensor;
use tensorferry_ipc::{Arena, Copying, Flavor, MessageBuilder, Queue, Token};

use crate::classes::{PyArena, PyFile, PyQueue, PySubscription, PyTopic};
use crate::codec::record::Record;
use crate::codec::torch_storage;
use crate::interop::buffer;
use crate::interop::framework::{as_tensor, framework_streams, reduce_tensor, reducer_name};
use crate::support::blocking::blocking;
use crate::support::errors::OrRaise;
use crate::support::lazy::{hook, once};

const MAX_DEPTH: usize = 32;

/// Pickle stores a repeated string once. Below this length, that is not worth looking for, and
/// below this many repeated bytes in all, not worth pickling for.
const LONG_TEXT: usize = 32;
const MAX_REPEATED_BYTES: usize = 64 << 10;

/// What the caller allows a message.
#[derive(Clone, Copy)]
pub struct Allowed {
    /// If not, a tensor that only pickle could carry is an error.
    pub copies: bool,
    /// Connections and sockets travel in the arena.
    pub files: bool,
    /// So do the files of torch's shared memory, which is otherwise copied.
    pub torch_sharing: bool,
}

impl Allowed {
    /// For `share`, topics and the store, whose results are the arena's alone.
    pub fn no_files(copying: Copying) -> Self {
        Self { copies: copying != Copying::Never, files: false, torch_sharing: false }
    }

    pub fn for_a_queue(copying: Copying) -> Self {
        let torch_sharing = matches!(copying, Copying::IfNeeded | Copying::Never);
        Self { files: true, torch_sharing, ..Self::no_files(copying) }
    }
}

/// Fills an empty builder.
pub fn encode(
    message: &Bound<PyAny>,
    builder: &mut MessageBuilder,
    allowed: Allowed,
) -> PyResult<()> {
    let py = message.py();
    if !(TokenWriter { builder, seen: Seen::default(), repeated: 0, kept: SmallVec::new() })
        .write(message, 0)?
        || allowed.torch_sharing && torch_storage::has_shared(py, builder)?
    {
        builder.clear();
        pickle(message, builder, allowed)?;
    }
    if allowed.copies {
        torch_storage::include_whole(py, builder)?;
    }
    if builder.devices().next().is_some() {
        builder.streams = framework_streams(message.py(), builder.devices())?;
    }
    Ok(())
}

/// What travels beside the tokens or the pickle.
enum Attachment {
    Tensor(Tensor, Flavor),
    Queue(Queue),
    Arena(Arena),
    /// The next of the extractor's files.
    File,
}

impl Attachment {
    #[inline(always)]
    fn of(object: &Bound<PyAny>) -> PyResult<Option<Self>> {
        let channel = (object.cast_exact::<PyQueue>().map(Bound::get))
            .or_else(|_| object.cast_exact::<PyTopic>().map(|topic| &topic.get().0))
            .or_else(|_| object.cast_exact::<PySubscription>().map(|it| &it.get().0));
        if let Ok(queue) = channel {
            return Ok(Some(Self::Queue(queue.open(object.py())?)));
        }
        if let Ok(arena) = object.cast_exact::<PyArena>() {
            return Ok(Some(Self::Arena(arena.get().0.clone())));
        }
        Ok(as_tensor(object)?.map(|(tensor, flavor)| Self::Tensor(tensor, flavor)))
    }

    fn tensor(&self) -> Option<&Tensor> {
        match self {
            Self::Tensor(tensor, Flavor::Torch) => Some(tensor),
            _ => None,
        }
    }

    fn push(self, py: Python, builder: &mut MessageBuilder) -> PyResult<()> {
        match self {
            Self::Tensor(tensor, flavor) => builder.push_tensor(tensor, flavor),
            Self::Queue(queue) => builder.push_queue(queue).or_raise(py)?,
            Self::File => builder.push(&Token::File),
            Self::Arena(arena) => builder.push_arena(&arena).or_raise(py)?,
        }
        Ok(())
    }
}

/// Addresses of objects. Most messages have too few to be worth a hash table.
#[derive(Default)]
struct Seen {
    first: SmallVec<[usize; 16]>,
    rest: Option<HashSet<usize>>,
}

impl Seen {
    fn is_new(&mut self, object: &Bound<PyAny>) -> bool {
        let address = object.as_ptr() as usize;
        if self.first.contains(&address) {
            return false;
        }
        if self.first.len() == self.first.inline_size() {
            return self.rest.get_or_insert_default().insert(address);
        }
        self.first.push(address);
        true
    }
}

struct TokenWriter<'a, 'arena> {
    builder: &'a mut MessageBuilder<'arena>,
    seen: Seen,
    repeated: usize,
    kept: SmallVec<[Py<PyAny>; 2]>,
}

impl TokenWriter<'_, '_> {
    /// False if the message needs pickle: for another type, or to keep one object that is in it
    /// twice from arriving as two.
    fn write(&mut self, object: &Bound<PyAny>, depth: usize) -> PyResult<bool> {
        let token = if object.is_none() {
            Some(Token::None)
        } else if let Ok(value) = object.cast_exact::<PyInt>() {
            value.extract().ok().map(Token::Int)
        } else if let Ok(text) = object.cast_exact::<PyString>() {
            let text = text.to_str().ok();
            text.filter(|it| self.admits_text(object, it.len())).map(Token::Str)
        } else if let Ok(value) = object.cast_exact::<PyFloat>() {
            Some(Token::Float(value.value()))
        } else if let Ok(value) = object.cast_exact::<PyBool>() {
            Some(Token::Bool(value.is_true()))
        } else if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            let bytes = Some(bytes.as_bytes());
            bytes.filter(|it| self.admits_text(object, it.len())).map(Token::Bytes)
        } else if object.cast_exact::<PyTuple>().is_ok_and(|tuple| tuple.is_empty()) {
            Some(Token::Tuple(0))
        } else {
            return Ok(depth < MAX_DEPTH
                && self.seen.is_new(object)
                && self.compound(object, depth)?);
        };
        Ok(token.map(|token| self.builder.push(&token)).is_some())
    }

    fn admits_text(&mut self, object: &Bound<PyAny>, len: usize) -> bool {
        if len >= LONG_TEXT && !self.seen.is_new(object) {
            self.repeated += len;
        }
        self.repeated < MAX_REPEATED_BYTES
    }

    fn compound(&mut self, object: &Bound<PyAny>, depth: usize) -> PyResult<bool> {
        // Lists and dicts are copied first: looking at a tensor may let another thread change them.
        if let Ok(tuple) = object.cast_exact::<PyTuple>() {
            self.container(Token::Tuple(tuple.len()), tuple.iter(), depth)
        } else if let Ok(list) = object.cast_exact::<PyList>() {
            let items = list.to_tuple();
            self.container(Token::List(items.len()), items.iter(), depth)
        } else if let Ok(dict) = object.cast_exact::<PyDict>() {
            let dict = dict.copy()?;
            self.container(Token::Dict(dict.len()), dict.iter().flat_map(<[_; 2]>::from), depth)
        } else if let Some(attachment) = Attachment::of(object)? {
            attachment.push(object.py(), self.builder).map(|()| true)
        } else if let Some(Record { module, name, contents }) = Record::of(object)? {
            self.builder.push(&Token::Record(module.to_str()?, name.to_str()?));
            let is_written = self.write(&contents, depth + 1);
            // Or a later object could get its address, and pass for a repetition.
            self.kept.push(contents.unbind());
            is_written
        } else {
            Ok(false)
        }
    }

    fn container<'py>(
        &mut self,
        token: Token,
        items: impl Iterator<Item = Bound<'py, PyAny>>,
        depth: usize,
    ) -> PyResult<bool> {
        self.builder.push(&token);
        for item in items {
            if !self.write(&item, depth + 1)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn pickle(message: &Bound<PyAny>, builder: &mut MessageBuilder, allowed: Allowed) -> PyResult<()> {
    let py = message.py();
    let extractor =
        Bound::new(py, Extractor { attachments: Vec::new(), files: Vec::new(), allowed })?;
    let pickled = hook(py, "dumps").and_then(|it| it.call1((message, &extractor, allowed.files)));
    // Taken even on failure: the traceback keeps the extractor, and must not keep the tensors.
    let attachments = mem::take(&mut extractor.borrow_mut().attachments);
    let files = mem::take(&mut extractor.borrow_mut().files);
    builder.push(&Token::Pickle(pickled?.cast::<PyBytes>()?.as_bytes(), attachments.len()));
    if !files.is_empty() {
        blocking(py, None, |wait| builder.set_files(&files, wait))?;
    }
    attachments.into_iter().try_for_each(|attachment| attachment.push(py, builder))
}

/// The pickler's two hooks. Each attachment is pickled as one out-of-band buffer, and
/// `pickle.loads` puts in its place whatever object it is given for that buffer.
#[pyclass]
struct Extractor {
    attachments: Vec<Attachment>,
    files: Vec<OwnedFd>,
    allowed: Allowed,
}

/// The function and the buffer in every attachment's `__reduce__` value.
fn placeholder(py: Python) -> PyResult<&'static (Py<PyAny>, Py<PyAny>)> {
    static PLACEHOLDER: OnceLock<(Py<PyAny>, Py<PyAny>)> = OnceLock::new();
    once(&PLACEHOLDER, || Ok((hook(py, "attached")?.unbind(), hook(py, "PLACEHOLDER")?.unbind())))
}

#[pymethods]
impl Extractor {
    fn reduce<'py>(
        this: &Bound<'py, Self>,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, allowed) = (this.py(), this.borrow().allowed);
        let attachment = match object.cast_exact::<PyFile>() {
            Ok(file) => {
                let file = file.get().take(py)?;
                this.borrow_mut().files.push(file);
                Some(Attachment::File)
            }
            Err(_) => Attachment::of(object)?,
        };
        if allowed.torch_sharing
            && torch_storage::is_shared(object, attachment.as_ref().and_then(Attachment::tensor))?
        {
            let parts = hook(py, "shared_parts")?.call1((object,))?;
            if !parts.is_none() {
                return Ok(parts);
            }
        }
        let Some(attachment) = attachment else {
            if !allowed.copies && reducer_name(object)?.is_some() {
                hook(py, "refuse_pickled_copy")?.call1((object,))?;
            }
            return reduce_tensor(object);
        };
        this.borrow_mut().attachments.push(attachment);
        let (attached, buffer) = placeholder(this.py())?;
        // A new tuple each time: one that pickle has seen would stand for the earlier attachment.
        (attached, (buffer,)).into_bound_py_any(this.py())
    }

    fn take_buffer(this: &Bound<Self>, buffer: &Bound<PyAny>) -> PyResult<()> {
        let py = this.py();
        if !buffer.is(&placeholder(py)?.1) {
            let bytes = buffer::bytes_of(&buffer.call_method0(intern!(py, "raw"))?)?;
            this.borrow_mut().attachments.push(Attachment::Tensor(bytes, Flavor::Buffer));
        }
        Ok(())
    }
}
