//! Joining an arena by its name, or being the one to create it.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use tensorferry_core::{Error, Result, Wait};

use crate::join::keeper::Linger;
use crate::layout::limit::default_limit;
use crate::layout::region::{check_layout, check_limit};
use crate::member::listener::{check_user, poll_readable};
use crate::member::state::Members;
use crate::sys::fd_passing;
use crate::sys::socket_name::{Connection, SocketName, name_of};
use crate::{Arena, RedeemedTicket};

/// How long an arena's members may all be stopped.
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);

/// A member may be stopped between taking a call and answering it. After this long, and then twice
/// as long each time, the others are given a new call.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_millis(250);

const RETRY_INTERVAL: Duration = Duration::from_millis(1);

impl Arena {
    /// Joins the arena that has this name, or creates it with the default limit.
    ///
    /// Any process of the same user and network namespace can join. A name with a slash is the path
    /// of a socket instead, for containers that share a volume. The arena ends with the last handle,
    /// queue and tensor of its last member. But what was queued or stored before a second program
    /// came and read waits ten minutes for one; see [`Self::set_linger`].
    pub fn open(name: &str) -> Result<Self> {
        Self::open_with(name, None, true, Wait::FOREVER)
    }

    /// The same, with a limit for the case that the arena is created.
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
        if self.member.region.listener.get().is_none() {
            return Err(Error::Invalid("only an arena that has a name can linger".into()));
        }
        self.member.set_linger(time, Wait::FOREVER)
    }

    #[doc(hidden)]
    pub fn open_with(name: &str, limit: Option<u64>, create: bool, wait: Wait) -> Result<Self> {
        limit.map(check_limit).transpose()?;
        let (address, wait, mut answer_timeout) =
            (SocketName::new(name)?, wait.capped(JOIN_TIMEOUT), FIRST_ANSWER_TIMEOUT);
        while wait.next_sleep().is_some() {
            let arena = match address.connect()? {
                Connection::Connected(socket) => {
                    let answer = wait.capped(answer_timeout);
                    answer_timeout = JOIN_TIMEOUT.min(answer_timeout * 2);
                    join_through(name, socket, answer)?
                }
                Connection::Busy => None,
                Connection::NoListener if create => create_named(&address, limit)?,
                Connection::NoListener => {
                    return Err(Error::NotFound(format!("no arena is named {name:?}")));
                }
            };
            match arena {
                Some(arena) => return Ok(arena),
                None => wait.sleep(|| thread::sleep(RETRY_INTERVAL))?,
            }
        }
        let text =
            format!("timed out: no member of the arena {name:?} answers; all may be stopped");
        Err(Error::Timeout(text.into()))
    }

    /// Makes the arena joinable by name, unless this process already knows it by one. Returns the
    /// name that it then has. Those who join, and later children, keep the name too.
    #[doc(hidden)]
    pub fn listen(&self, name: &str) -> Result<String> {
        let (address, _members) = (SocketName::new(name)?, Members::lock());
        self.member.id()?;
        if let Some(listener) = self.member.region.listener.get() {
            return name_of(listener.get()?);
        }
        let taken = || Error::Invalid(format!("another arena is named {name:?}"));
        self.member.listen_on(address.bind()?.ok_or_else(taken)?).map(|()| name.into())
    }
}

/// Creates the arena, unless another process is quicker.
fn create_named(address: &SocketName, limit: Option<u64>) -> Result<Option<Arena>> {
    // A child forked meanwhile would keep the name, and not answer to it.
    let mut members = Members::lock();
    let Some(listener) = address.bind()? else { return Ok(None) };
    let member = members.create(limit.unwrap_or_else(default_limit))?;
    member.region.header().read_mostly.stated_limit.set(limit.unwrap_or(0));
    member.change_linger(Linger::Never, Linger::UntilRead);
    member.listen_on(listener)?;
    Ok(Some(Arena { member }))
}

/// Joins with the ticket that a member sends, if one does in time.
fn join_through(name: &str, socket: OwnedFd, wait: Wait) -> Result<Option<Arena>> {
    check_user(socket.as_fd())
        .map_err(|owner| Error::Denied(format!("the arena {name:?} belongs to {owner}")))?;
    loop {
        let Some(timeout) = wait.next_sleep() else { return Ok(None) };
        if wait.sleep(|| poll_readable([socket.as_raw_fd()], timeout))? {
            break;
        }
    }
    // The member may have died with our call, or have been the last and left.
    let Ok(mut answer) = fd_passing::receive(socket, RecvFlags::empty()) else { return Ok(None) };
    let Some(&layout) = answer.numbers.first() else { return Ok(None) };
    check_layout(&format!("the arena {name:?}"), layout)?;
    let &ticket = answer.numbers.get(1).ok_or_else(|| Error::ArenaFull {
        message: format!(
            "the arena {name:?} cannot take another process: its member table is full, or the \
             member that answered has no descriptor left"
        ),
        backlog: false,
    })?;
    let socket = answer.descriptors.pop();
    let socket = socket.ok_or_else(|| Error::os("take a ticket to an arena")(Errno::MFILE))?;
    let known = Members::lock().living();
    let arena = RedeemedTicket::new(socket, ticket as u32)?.arena().clone();
    if !known.iter().any(|member| member.key() == arena.member.key()) {
        arena.member.joined_by_name.store(true, Relaxed);
    }
    arena.member.forget_dead_keeper();
    Ok(Some(arena))
}
