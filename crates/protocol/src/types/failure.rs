//! Errors as clients see them.

use serde::{Deserialize, Serialize};

/// A message may quote a request, and no budget counts one that waits for its client.
const LONGEST_MESSAGE: usize = 256 << 10;

/// A result whose error is a [`Failure`].
pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// Triton's error codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs)]
pub enum Code {
    Unknown,
    Internal,
    NotFound,
    InvalidArgument,
    Unavailable,
    Unsupported,
    AlreadyExists,
    Cancelled,
}

impl Code {
    /// Every code, at the index that is its number in Triton.
    pub const ALL: [Self; 8] = [
        Self::Unknown,
        Self::Internal,
        Self::NotFound,
        Self::InvalidArgument,
        Self::Unavailable,
        Self::Unsupported,
        Self::AlreadyExists,
        Self::Cancelled,
    ];

    /// A failure with this code.
    pub fn because(self, message: impl ToString) -> Failure {
        let mut message = message.to_string();
        if message.len() > LONGEST_MESSAGE {
            message = format!("{}...", &message[..message.floor_char_boundary(LONGEST_MESSAGE)]);
        }
        Failure { code: self, message }
    }

    /// The HTTP status that Triton gives it.
    pub fn http_status(self) -> u16 {
        match self {
            Self::Internal => 500,
            Self::NotFound => 404,
            Self::Unavailable => 503,
            Self::Unsupported => 501,
            Self::Unknown | Self::InvalidArgument | Self::AlreadyExists | Self::Cancelled => 400,
        }
    }
}

/// Why a request, or one response of a stream, failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// What programs match on.
    pub code: Code,
    /// The cause. It may quote the client or the model.
    pub message: String,
}

/// A [`Failure`] for a request that makes no sense, from a format string.
#[macro_export]
macro_rules! invalid {
    ($($format:tt)*) => { $crate::Code::InvalidArgument.because(format_args!($($format)*)) };
}
