//! The kinds of Python object that a tensor can arrive as.

use serde::{Deserialize, Serialize};

/// What a Python receiver makes of a tensor.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs)]
pub enum Flavor {
    Native,
    NumPy,
    Torch,
    CuPy,
    Buffer,
}

impl Flavor {
    /// Whether pickle would give the receiver a copy of its own. torch shares what it sends.
    pub fn is_by_value(self) -> bool {
        matches!(self, Self::NumPy | Self::Buffer)
    }
}
