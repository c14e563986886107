//! Messages as Rust values.

use std::sync::Arc;

use tensorferry_core::{Error, HasTensors, Result, Tensor};

use super::{Arena, Connection, Subscription, Topic};
use crate::channel::Queue;
use crate::member::Member;
use crate::message::{MessageBuilder, Reader, Token};
use crate::storage::Flavor;

/// Reading and writing recurse, so nesting has a bound.
const MAX_DEPTH: usize = 128;

/// A message, or a part of one. Each variant is the Python type of the same name.
///
/// Python's NumPy arrays and torch tensors arrive as [`Value::Tensor`]. A message with any other
/// Python object in it is pickled, and `get` in Rust fails on it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Value {
    /// Nothing.
    None,
    /// True or false.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A floating-point number.
    Float(f64),
    /// Text.
    Str(String),
    /// Bytes, which are copied in and out. Put bulk data in a tensor.
    Bytes(Vec<u8>),
    /// A list.
    List(Vec<Value>),
    /// A tuple.
    Tuple(Vec<Value>),
    /// Keys and values, in order.
    Dict(Vec<(Value, Value)>),
    /// A tensor. Python receives a `tensorferry.Tensor`.
    Tensor(Tensor),
    /// A queue of the same arena.
    Queue(Queue),
    /// A topic of the same arena.
    Topic(Topic),
    /// A subscription to such a topic.
    Subscription(Subscription),
    /// The end of a pipe of the same arena. One that Python sends is pickled.
    Connection(Connection),
    /// The arena that the message travels in.
    Arena(Arena),
}

impl Value {
    /// A dict with text for keys.
    pub fn dict<'a>(items: impl IntoIterator<Item = (&'a str, Value)>) -> Self {
        Self::Dict(items.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    /// The value under a text key, if this is a dict that has one.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Self::Dict(items) = self else { return None };
        let found = items.iter().find(|(name, _)| matches!(name, Self::Str(text) if text == key));
        found.map(|(_, value)| value)
    }

    #[inline]
    pub(crate) fn into_message(self, member: &Arc<Member>) -> Result<MessageBuilder<'_>> {
        let mut builder = MessageBuilder::for_member(member);
        self.write(&mut builder, 0)?;
        Ok(builder)
    }

    fn write(self, builder: &mut MessageBuilder, depth: usize) -> Result<()> {
        check_depth(depth)?;
        let mut container = |token, items: Vec<Self>| {
            builder.push(&token);
            items.into_iter().try_for_each(|item| item.write(builder, depth + 1))
        };
        match self {
            Self::List(items) => container(Token::List(items.len()), items)?,
            Self::Tuple(items) => container(Token::Tuple(items.len()), items)?,
            Self::Dict(items) => {
                builder.push(&Token::Dict(items.len()));
                let mut items = items.into_iter().flat_map(<[Self; 2]>::from);
                items.try_for_each(|item| item.write(builder, depth + 1))?;
            }
            Self::None => builder.push(&Token::None),
            Self::Bool(value) => builder.push(&Token::Bool(value)),
            Self::Int(value) => builder.push(&Token::Int(value)),
            Self::Float(value) => builder.push(&Token::Float(value)),
            Self::Str(text) => builder.push(&Token::Str(&text)),
            Self::Bytes(bytes) => builder.push(&Token::Bytes(&bytes)),
            Self::Tensor(tensor) => builder.push_tensor(tensor, Flavor::Native),
            Self::Queue(queue)
            | Self::Topic(Topic(queue))
            | Self::Subscription(Subscription(queue)) => builder.push_queue(queue)?,
            Self::Connection(end) => builder.push_connection(&end)?,
            Self::Arena(arena) => builder.push_arena(&arena)?,
        }
        Ok(())
    }

    pub(crate) fn read(reader: &mut Reader) -> Result<Self> {
        Self::read_at(reader, 0)
    }

    fn read_at(reader: &mut Reader, depth: usize) -> Result<Self> {
        check_depth(depth)?;
        let token = reader.token()?;
        let mut item = || Self::read_at(reader, depth + 1);
        Ok(match token {
            Token::None => Self::None,
            Token::Bool(value) => Self::Bool(value),
            Token::Int(value) => Self::Int(value),
            Token::Float(value) => Self::Float(value),
            Token::Str(text) => Self::Str(text.into()),
            Token::Bytes(bytes) => Self::Bytes(bytes.into()),
            Token::List(len) => Self::List((0..len).map(|_| item()).collect::<Result<_>>()?),
            Token::Tuple(len) => Self::Tuple((0..len).map(|_| item()).collect::<Result<_>>()?),
            Token::Dict(len) => {
                Self::Dict((0..len).map(|_| Ok((item()?, item()?))).collect::<Result<_>>()?)
            }
            Token::Tensor(_) => Self::Tensor(reader.tensor()?),
            Token::Queue => match reader.queue()? {
                queue if queue.is_topic() => Self::Topic(Topic(queue)),
                queue if queue.is_subscription() => Self::Subscription(Subscription(queue)),
                queue => Self::Queue(queue),
            },
            Token::Connection => Self::Connection(reader.connection()?),
            Token::Arena => Self::Arena(reader.arena()),
            Token::Pickle(..) | Token::Record(..) | Token::File => {
                let text = "the message is a Python pickle, which Rust cannot read; send plain \
                            tensors, numbers, strings, bytes, lists, tuples and dicts, each once";
                return Err(Error::Invalid(text.into()));
            }
        })
    }
}

impl HasTensors for Value {
    fn for_each_tensor(&self, visit: &mut dyn FnMut(&Tensor)) {
        match self {
            Self::Tensor(tensor) => visit(tensor),
            Self::List(items) | Self::Tuple(items) => items.for_each_tensor(visit),
            Self::Dict(items) => items.for_each_tensor(visit),
            _ => {}
        }
    }
}

fn check_depth(depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(Error::Invalid(format!("a message is nested more than {MAX_DEPTH} deep")));
    }
    Ok(())
}

macro_rules! conversions {
    ($($type:ty: $variant:ident $name:literal,)*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value)
            }
        }

        impl TryFrom<Value> for $type {
            type Error = Error;

            fn try_from(value: Value) -> Result<Self> {
                match value {
                    Value::$variant(value) => Ok(value),
                    other => Err(Error::Invalid(format!("expected {}, found {other:?}", $name))),
                }
            }
        }
    )*};
}

conversions! {
    bool: Bool "a bool",
    i64: Int "an integer",
    f64: Float "a float",
    String: Str "text",
    Tensor: Tensor "a tensor",
    Queue: Queue "a queue",
    Topic: Topic "a topic",
    Subscription: Subscription "a subscription",
    Connection: Connection "the end of a pipe",
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Str(text.into())
    }
}
