//! Where the members of a named arena meet: an abstract Unix socket, or one in a directory.
//!
//! Whoever listens there has the name. An abstract name is free again once the last member has
//! closed the socket. A file stays, so it is replaced if nobody listens, under a lock on its
//! directory: two that replaced it at once would each think the name theirs.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, FileType, FlockOperation, flock, statat, unlinkat};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tensorferry_core::{Error, Result};

const PREFIX: &str = "tensorferry/";

/// What a socket's address has room for, beside our prefix or the directory's descriptor.
const MAX_NAME_LEN: usize = 80;

pub struct SocketName<'a> {
    name: &'a str,
    socket: SocketAddrUnix,
    /// For a path: the directory, and the socket's name in it.
    file: Option<(File, &'a str)>,
}

/// The outcome of connecting.
pub enum Connection {
    Connected(OwnedFd),
    /// The listener's backlog is full.
    Busy,
    NoListener,
}

impl<'a> SocketName<'a> {
    pub fn new(name: &'a str) -> Result<Self> {
        let (directory, last) = name.split_at(name.rfind('/').map_or(0, |slash| slash + 1));
        if !(1..=MAX_NAME_LEN).contains(&last.len()) || name.contains(char::is_control) {
            let name = format!("{name:.200}");
            return Err(Error::Invalid(format!(
                "{name:?} cannot name an arena: a name, or a path's last part, has 1 to \
                 {MAX_NAME_LEN} bytes and no control character"
            )));
        }
        let failed = Error::os("address an arena");
        if directory.is_empty() {
            let socket = SocketAddrUnix::new_abstract_name(format!("{PREFIX}{name}").as_bytes());
            return Ok(Self { name, socket: socket.map_err(failed)?, file: None });
        }
        let directory = File::open(directory).map_err(|error| explain(name, error))?;
        // By its descriptor, a directory's path may be of any length.
        let path = format!("/proc/self/fd/{}/{last}", directory.as_raw_fd());
        let socket = SocketAddrUnix::new(path).map_err(failed)?;
        Ok(Self { name, socket, file: Some((directory, last)) })
    }

    pub fn connect(&self) -> Result<Connection> {
        let socket = socket()?;
        match net::connect(&socket, &self.socket) {
            Ok(()) => Ok(Connection::Connected(socket)),
            Err(Errno::AGAIN) => Ok(Connection::Busy),
            Err(Errno::CONNREFUSED | Errno::NOENT) => Ok(Connection::NoListener),
            Err(error) => Err(explain(self.name, error)),
        }
    }

    /// The listening socket, unless somebody else has the name or is just taking it.
    pub fn bind(&self) -> Result<Option<OwnedFd>> {
        let Some((directory, file)) = &self.file else { return self.listen() };
        match flock(directory, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => return Ok(None),
            locked => locked.map_err(|error| explain(self.name, error))?,
        }
        let outcome = self.connect().and_then(|connection| match connection {
            Connection::NoListener => self.remove(directory, file).and_then(|()| self.listen()),
            _ => Ok(None),
        });
        // Should this fail, the lock ends when the directory is closed.
        let _ = flock(directory, FlockOperation::Unlock);
        outcome
    }

    fn remove(&self, directory: &File, file: &str) -> Result<()> {
        let removed = match statat(directory, file, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(()),
            Ok(stat) if FileType::from_raw_mode(stat.st_mode) == FileType::Socket => {
                unlinkat(directory, file, AtFlags::empty())
            }
            Ok(_) => Err(Errno::NOTSOCK),
            Err(error) => Err(error),
        };
        removed.map_err(|error| explain(self.name, error))
    }

    fn listen(&self) -> Result<Option<OwnedFd>> {
        let socket = socket()?;
        match net::bind(&socket, &self.socket).and_then(|()| net::listen(&socket, i32::MAX)) {
            Ok(()) => Ok(Some(socket)),
            Err(Errno::ADDRINUSE) => Ok(None),
            Err(error) => Err(explain(self.name, error)),
        }
    }
}

/// The name at which a socket listens. A path cannot be told: it was bound by its directory.
pub fn name_of(listener: BorrowedFd<'_>) -> Result<String> {
    let address = net::getsockname(listener).and_then(SocketAddrUnix::try_from);
    let address = address.map_err(Error::os("learn an arena's name"))?;
    let name = address.abstract_name().and_then(|name| name.strip_prefix(PREFIX.as_bytes()));
    let name = name.ok_or_else(|| Error::Invalid("the arena has a path already".into()))?;
    Ok(String::from_utf8_lossy(name).into())
}

fn socket() -> Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
        .map_err(Error::os("create an arena's socket"))
}

fn explain(name: &str, error: impl Into<io::Error>) -> Error {
    let error = error.into();
    let text = |reason: &dyn std::fmt::Display| format!("cannot open the arena {name:?}: {reason}");
    match Errno::from_io_error(&error) {
        Some(Errno::NOENT | Errno::NOTDIR) => {
            Error::NotFound(text(&"its directory does not exist"))
        }
        Some(Errno::ACCESS | Errno::PERM) => Error::Denied(text(&error)),
        Some(Errno::NOTSOCK | Errno::PROTOTYPE) => {
            Error::Invalid(text(&"something else is at that path"))
        }
        _ => Error::Arena(text(&error)),
    }
}
