//! The one error type of every crate.

use std::any::Any;
use std::borrow::Cow;
use std::fmt::Display;
use std::io;
use std::sync::Arc;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What failed. The text gives the values involved and, where there is one, the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// An arena has no room for more bytes or more members.
    #[error("{message}")]
    ArenaFull {
        /// The sizes and the largest holders.
        message: String,
        /// The queue has unread messages, so room may come without anybody's help.
        #[doc(hidden)]
        backlog: bool,
    },
    /// The caller forbade a copy and one is needed.
    #[error("{0}")]
    CopyRequired(String),
    /// The time ran out. The call had no effect.
    #[error("{0}")]
    Timeout(Cow<'static, str>),
    /// The wait was abandoned on request. The call had no effect.
    #[doc(hidden)]
    #[error("interrupted")]
    Interrupted,
    /// An arena cannot be joined, or its bookkeeping was overwritten.
    #[error("{0}")]
    Arena(String),
    /// No arena has the name, or nothing is stored under the key.
    #[error("{0}")]
    NotFound(String),
    /// An arena is another user's.
    #[error("{0}")]
    Denied(String),
    /// A device has no memory left.
    #[error("{0}")]
    OutOfMemory(String),
    /// A device or its driver failed, or lacks an ability.
    #[error("{0}")]
    Device(String),
    /// Another process died before it finished something that this one needs.
    #[error("{0}")]
    PeerDied(String),
    /// An error of the program's own, which a [`Future`](crate::Future) carries as it is.
    #[error(transparent)]
    Other(Arc<dyn std::error::Error + Send + Sync>),
    /// A system call failed.
    #[error("cannot {action}: {source}")]
    Os {
        /// What was being done.
        action: &'static str,
        /// The system's answer.
        source: Arc<io::Error>,
    },
}

impl Error {
    /// For `map_err`: names the action that a failed system call was part of.
    #[doc(hidden)]
    pub fn os<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |source| Self::Os { action, source: Arc::new(source.into()) }
    }

    pub(crate) fn from_panic(who: &str, panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
        Self::Other(Arc::new(io::Error::other(format!("{who} panicked: {text}"))))
    }
}

/// A byte count as people read it.
pub fn size(bytes: u64) -> impl Display {
    bytesize::ByteSize(bytes).display().iec()
}

/// A byte count as people write it, such as `4096` or `4GiB`.
pub fn parse_size(text: &str) -> Option<u64> {
    text.trim().parse().ok().map(|bytesize::ByteSize(bytes)| bytes)
}
