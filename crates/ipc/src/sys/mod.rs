//! Building blocks that know nothing of an arena.

mod cgroup;
mod clock;
mod codec;
mod descriptor;
pub mod fd_passing;
mod file_lock;
mod futex;
mod lock;
mod peer;
mod signal;
mod socket_name;
mod word;

pub use cgroup::MemoryGroup;
pub use clock::{is_due, now};
pub use codec::{Bytes, corrupt, decode, decode_all, encode};
pub use descriptor::Descriptor;
pub use file_lock::{FileDescription, LockAnchor, is_locked};
pub use futex::{Futex, WAKE_ALL};
pub use lock::{Attempt, Lock};
pub use peer::{check_user, poll_readable, yield_to_other_members};
pub use signal::Signal;
pub use socket_name::{Connection, SocketName, name_of};
pub use word::{CachePadded, Shared, Word32, Word64, bits};
