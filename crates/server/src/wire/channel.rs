//! Messages one way between the server and a worker, in order, however full the arena is.
//!
//! Models can fill the arena, so the order of messages is kept in a small *control arena* that they
//! never see. A small message lies there whole. One with tensors, or a large one, is put in the
//! main arena, and the control queue gets only its tag.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::os::fd::AsFd;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tensorferry::{Arena, Copying, Error, Queue, Result, Value};
use tensorferry_core::Wait;
use tensorferry_ipc::{RedeemedTicket, Ticket};
use tensorferry_protocol::Failure;

use super::payload::{self, Payload};
use crate::base::locked;

/// The size of the control arena. Requests and responses may take half of it.
pub const CONTROL_BYTES: u64 = 32 << 20;

/// The largest message that lies in the control arena.
const SMALL_BYTES: usize = 256 << 10;

/// A number that processes make side by side has its maker's pid from this bit on.
pub const PID_SHIFT: u32 = 42;

const RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// Any number of threads and processes may send. One thread at a time receives.
#[derive(Clone, Debug)]
pub struct Channel(Arc<Queues>);

#[derive(Debug)]
struct Queues {
    control: Queue,
    control_arena: Arena,
    data: Queue,
    inbox: Mutex<Inbox>,
}

#[derive(Debug, Default)]
struct Inbox {
    /// A tag, and what came with it, whose message a device is still writing.
    awaited: Option<(i64, Vec<Value>)>,
    /// Messages that were ahead of their tags, since another writer came between.
    early: HashMap<i64, Vec<Value>>,
}

/// What a message has besides its bytes, for each of the two arenas.
#[derive(Default)]
struct Handles {
    data: VecDeque<Value>,
    control: VecDeque<Value>,
}

thread_local! {
    /// The handles of the message being written or read. Serde has no way to pass them along.
    static HANDLES: RefCell<Handles> = RefCell::default();
}

impl Channel {
    /// Senders wait while `maxsize` messages are unread, unless that is zero.
    pub fn new(control: &Arena, data: &Arena, maxsize: usize) -> Result<Self> {
        Ok(Self::over(Queue::new(control, maxsize)?, Queue::new(data, 0)?))
    }

    fn over(control: Queue, data: Queue) -> Self {
        let (control_arena, inbox) = (control.arena(), Mutex::default());
        Self(Arc::new(Queues { control, control_arena, data, inbox }))
    }

    /// Another channel in the same arenas.
    pub fn sibling(&self) -> Result<Self> {
        Self::new(&self.0.control_arena, &self.arena(), 0)
    }

    /// Starts a program that gets this channel, which must be unused, from [`Self::inherited`].
    pub fn spawn(&self, mut command: Command) -> Result<Child> {
        // A queue brings only its own arena along. The ticket to the other goes as standard input.
        let ticket = Ticket::new(&self.0.control_arena)?;
        let numbers = [ticket.number(), ticket.carry_queue(&self.0.control)?];
        self.0.data.put(Value::List(numbers.map(|number| Value::Int(number.into())).into()))?;
        command.stdin(ticket.fd().try_clone_to_owned().map_err(Error::os("pass a ticket"))?);
        self.0.data.spawn(command)
    }

    /// The channel that this program was started with. Its standard input is empty afterwards.
    pub fn inherited() -> Result<Self> {
        let data = Queue::inherited()?;
        let Value::List(numbers) = data.get()? else { return Err(garbled("no ticket")) };
        let [Value::Int(ticket), Value::Int(queue)] = numbers[..] else {
            return Err(garbled(numbers));
        };
        let take_stdin = || -> io::Result<_> {
            let envelope = io::stdin().as_fd().try_clone_to_owned()?;
            rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
            Ok(envelope)
        };
        let envelope = take_stdin().map_err(Error::os("take a ticket"))?;
        Ok(Self::over(RedeemedTicket::new(envelope, ticket as u32)?.queue(queue as u32)?, data))
    }

    /// The main arena.
    pub fn arena(&self) -> Arena {
        self.0.data.arena()
    }

    pub fn len(&self) -> usize {
        self.0.control.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.control.is_empty()
    }

    /// Sends a request or a response. It fails if it needs room in the main arena and finds none
    /// within `timeout`.
    pub fn send(&self, message: &impl Serialize, timeout: Option<Duration>) -> Result<()> {
        let has_room = self.0.control_arena.host_bytes_used() < CONTROL_BYTES / 2;
        self.put(message, if has_room { SMALL_BYTES } else { 0 }, timeout)
    }

    /// Sends a message that somebody waits for. Unless it is large, it needs no room in the main
    /// arena, and fails only if an arena is broken.
    pub fn send_control(&self, message: &impl Serialize) -> Result<()> {
        self.put(message, SMALL_BYTES, Some(Duration::ZERO))
    }

    /// Sends a control message. If it is large and the main arena is full, sends what `fallback`
    /// makes of that error. Both fail only if an arena is broken, and then the worker ends.
    pub fn send_control_or<T: Serialize>(&self, message: &T, fallback: impl FnOnce(Failure) -> T) {
        if let Err(error) = self.send_control(message) {
            let _ = self.send_control(&fallback(payload::failure(error)));
        }
    }

    /// Sends a control message that only wakes the reader. A full channel does that anyway.
    pub fn send_unless_full(&self, message: &impl Serialize) {
        if let Ok(bytes) = postcard::to_stdvec(message) {
            let _ = self.0.control.put_with(
                Value::Bytes(bytes),
                Copying::IfNeeded,
                Some(Duration::ZERO),
            );
        }
    }

    /// Waits until the unread messages would take little room if each had `len` bytes.
    pub fn wait_for_reader(&self, len: usize) {
        while self.len() * len > 4 * SMALL_BYTES {
            thread::sleep(RETRY_INTERVAL);
        }
    }

    fn put(&self, message: &impl Serialize, small: usize, timeout: Option<Duration>) -> Result<()> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let encode = || postcard::to_extend(message, Vec::with_capacity(256)).map_err(garbled);
        let (bytes, Handles { mut data, mut control }) = (encode(), HANDLES.take());
        let bytes = bytes?;
        if data.is_empty() && bytes.len() <= small {
            let mut first = Some(bytes);
            return self.put_control(|| first.take().map_or_else(encode, Ok).map(Value::Bytes));
        }
        let tag = (u64::from(std::process::id()) << PID_SHIFT) + COUNT.fetch_add(1, Relaxed);
        data.extend([Value::Bytes(bytes), Value::Int(tag as i64)]);
        self.0.data.put_with(Value::List(data.into()), Copying::IfNeeded, timeout)?;
        control.push_back(Value::Int(tag as i64));
        self.put_control(|| Ok(Value::List(control.clone().into())))
    }

    /// The control arena is full only while its readers are far behind, so this waits for them.
    fn put_control(&self, mut value: impl FnMut() -> Result<Value>) -> Result<()> {
        loop {
            match self.0.control.put(value()?) {
                Err(Error::ArenaFull { .. }) => thread::sleep(RETRY_INTERVAL),
                outcome => return outcome,
            }
        }
    }

    /// The next message, or `None` if the time runs out.
    pub fn recv<T: DeserializeOwned>(&self, timeout: Duration) -> Result<Option<T>> {
        let inbox = &mut *locked(&self.0.inbox);
        let (tag, control) = match inbox.awaited.take() {
            Some(awaited) => awaited,
            None => match get(&self.0.control, timeout)? {
                Some(Value::Bytes(bytes)) => {
                    return postcard::from_bytes(&bytes).map_err(garbled).map(Some);
                }
                Some(tagged) => untag(tagged)?,
                None => return Ok(None),
            },
        };
        let mut data = loop {
            if let Some(data) = inbox.early.remove(&tag) {
                break data;
            }
            if self.0.data.is_empty() {
                // Its sender died before a device had written it.
                return Ok(None);
            }
            let Some(tagged) = get(&self.0.data, timeout)? else {
                inbox.awaited = Some((tag, control));
                return Ok(None);
            };
            inbox.early.extend([untag(tagged)?]);
        };
        let Some(Value::Bytes(bytes)) = data.pop() else { return Err(garbled(data)) };
        HANDLES.set(Handles { data: data.into(), control: control.into() });
        let message = postcard::from_bytes(&bytes);
        HANDLES.take();
        message.map(Some).map_err(garbled)
    }
}

fn get(queue: &Queue, timeout: Duration) -> Result<Option<Value>> {
    match queue.get_with(Wait::at_most(timeout).idle()) {
        Err(Error::Timeout(_)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Splits a list into its last item, which is a tag, and the rest.
fn untag(value: Value) -> Result<(i64, Vec<Value>)> {
    let Value::List(mut items) = value else { return Err(garbled(value)) };
    match items.pop() {
        Some(Value::Int(tag)) => Ok((tag, items)),
        other => Err(garbled(other)),
    }
}

fn garbled(cause: impl std::fmt::Debug) -> Error {
    Error::Invalid(format!("a message between server and worker is garbled: {cause:?}"))
}

fn next_handle<T: TryFrom<Value>, E: serde::de::Error>(
    side: impl FnOnce(&mut Handles) -> &mut VecDeque<Value>,
) -> Result<T, E> {
    let value = HANDLES.with_borrow_mut(|handles| side(handles).pop_front());
    value.and_then(|value| value.try_into().ok()).ok_or_else(|| E::custom("a handle is missing"))
}

impl Serialize for Payload {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Inline(bytes) => serializer.serialize_some(bytes),
            Self::Tensor(tensor) => {
                HANDLES.with_borrow_mut(|handles| handles.data.push_back(tensor.clone().into()));
                serializer.serialize_none()
            }
        }
    }
}

impl<'de> Deserialize<'de> for Payload {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Option::<Bytes>::deserialize(deserializer)? {
            Some(bytes) => Ok(Self::Inline(bytes)),
            None => next_handle(|handles| &mut handles.data).map(Self::Tensor),
        }
    }
}

impl Serialize for Channel {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        HANDLES.with_borrow_mut(|handles| {
            handles.control.push_back(self.0.control.clone().into());
            handles.data.push_back(self.0.data.clone().into());
        });
        serializer.serialize_unit()
    }
}

impl<'de> Deserialize<'de> for Channel {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <()>::deserialize(deserializer)?;
        let control = next_handle(|handles| &mut handles.control)?;
        Ok(Self::over(control, next_handle(|handles| &mut handles.data)?))
    }
}

#[cfg(test)]
mod tests {
    use tensorferry::{DType, Device};

    use super::*;

    const SOON: Duration = Duration::from_secs(30);

    fn channel() -> Channel {
        let [control, data] = [CONTROL_BYTES, 4 << 20].map(|it| Arena::with_limit(it).unwrap());
        Channel::new(&control, &data, 0).unwrap()
    }

    #[test]
    fn each_writers_messages_keep_their_order_whichever_arena_they_lie_in() {
        let channel = channel();
        let tensor = channel.arena().empty(&[8], DType::UInt8, Device::cpu()).unwrap();
        thread::scope(|scope| {
            for writer in 0..4usize {
                let (channel, tensor) = (&channel, &tensor);
                scope.spawn(move || {
                    for number in 0..1000usize {
                        let payload = (number % 3 > 0).then(|| Payload::Tensor(tensor.clone()));
                        channel.send(&(writer, number, payload), None).unwrap();
                    }
                });
            }
            let mut next = [0; 4];
            for _ in 0..4000 {
                let (writer, number, payload): (usize, usize, Option<Payload>) =
                    channel.recv(SOON).unwrap().unwrap();
                assert_eq!((number, payload.is_some()), (next[writer], number % 3 > 0));
                next[writer] += 1;
            }
        });
    }

    #[test]
    fn a_backlog_that_fills_both_arenas_leaves_room_for_control() {
        let (channel, message) = (channel(), Some(Bytes::from(vec![0; 10_000])));
        let sent = (0..).take_while(|_| channel.send(&message, Some(Duration::ZERO)).is_ok());
        let sent = sent.count();
        channel.send_control(&None::<Bytes>).unwrap();
        let received = (0..).map_while(|_| channel.recv::<Option<Bytes>>(SOON).unwrap().unwrap());
        assert_eq!(received.count(), sent);
    }
}
