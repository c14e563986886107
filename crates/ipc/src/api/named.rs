//! Arenas that unrelated programs find by name.

use std::time::Duration;

use tensorferry_core::{Error, Result, Wait};

use super::Arena;
use crate::join::{listen_at, open_named, set_linger};

impl Arena {
    /// Joins the arena that has this name, or creates it with the default limit.
    ///
    /// Any process of the same user and network namespace can join. A name with a slash is the path
    /// of a socket instead, for containers that share a volume. The arena ends with the last
    /// handle, queue and tensor of its last member. But what was queued or stored before a second
    /// program came and read waits ten minutes for one; see [`Self::set_linger`].
    pub fn open(name: &str) -> Result<Self> {
        Self::open_with(name, None, true, Wait::FOREVER)
    }

    /// Like [`Self::open`], with a limit for the case that the arena is created.
    pub fn open_with_limit(name: &str, bytes: u64) -> Result<Self> {
        Self::open_with(name, Some(bytes), true, Wait::FOREVER)
    }

    /// Joins the arena that has this name, or fails with [`Error::NotFound`].
    pub fn join(name: &str) -> Result<Self> {
        Self::open_with(name, None, false, Wait::FOREVER)
    }

    /// Makes a named arena outlast its last member by `time`, however that ends. Zero ends it at
    /// once, even with messages that nobody has read. The last call by any member counts.
    pub fn set_linger(&self, time: Duration) -> Result<()> {
        if self.member.listener.get().is_none() {
            return Err(Error::Invalid("only an arena that has a name can linger".into()));
        }
        set_linger(&self.member, time, Wait::FOREVER)
    }

    #[doc(hidden)]
    pub fn open_with(name: &str, limit: Option<u64>, create: bool, wait: Wait) -> Result<Self> {
        Ok(Self { member: open_named(name, limit, create, wait)? })
    }

    /// Makes the arena joinable by name, unless this process already knows it by one. Returns the
    /// name that it then has. Those who join, and later children, keep the name too.
    #[doc(hidden)]
    pub fn listen(&self, name: &str) -> Result<String> {
        listen_at(&self.member, name)
    }
}
